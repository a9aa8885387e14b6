"""Replaces a file in one step, by a draft beside it. The next save removes one that was killed."""

import contextlib
import errno
import os
import secrets
import stat
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from ...backend_api.errors import ArgumentError

_PREFIX = ".anyattn-draft-"
_IDLE_SECONDS = 3600

if sys.platform == "win32":

    def _claim(descriptor: int) -> bool:
        return False

else:
    import fcntl

    def _claim(descriptor: int) -> bool:
        """Takes a lock that ends with its process, if that is free and the file system has any."""
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        return True


def regular_file_mode(path: Path) -> int:
    """Opening a pipe would block, and replacing one or a device would destroy it."""
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if not stat.S_ISREG(mode):
        raise ArgumentError(f"path is {path}, a pipe, socket or device; it must be a regular file")
    return stat.S_IMODE(mode)


def _remove_abandoned(folder: Path) -> None:
    for draft in folder.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError, ArgumentError):
            regular_file_mode(draft)
            with draft.open("rb") as file:
                facts = os.fstat(file.fileno())
                # Its writer claims a draft before the first byte, so an empty one may be brand new.
                is_abandoned = facts.st_size > 0 and _claim(file.fileno())
            if is_abandoned or time.time() - facts.st_mtime > _IDLE_SECONDS:
                draft.unlink()


def replace_file(path: Path, write: Callable[[BinaryIO], None]) -> None:
    """An `OSError` names `path`, and never the draft."""
    try:
        mode: int | None = regular_file_mode(path)
    except FileNotFoundError:
        mode = None
    target = Path(os.path.realpath(path))  # Through a link, it is the target that gets replaced.
    draft = target.parent / f"{_PREFIX}{secrets.token_hex(8)}"
    try:
        _remove_abandoned(target.parent)
        with draft.open("xb") as file:
            is_claimed = _claim(file.fileno())
            if mode is not None:
                draft.chmod(mode)
            write(file)
            file.flush()
            os.fsync(file.fileno())
            if not is_claimed:  # A claim must last until the draft has its name.
                file.close()  # Windows renames no open file.
            draft.replace(target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
