"""How many threads the kernels of the cpu backend use, and on which cores."""

import ctypes
import functools
import math
import operator
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import SupportsIndex

from ..backend_api.checks import values
from ..backend_api.errors import BackendUnavailableError

MAX_THREADS = 1024
_PINNING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
_FORKED = 0x40  # Linux's PF_FORKNOEXEC

framework_threads: ContextVar[int | None] = ContextVar("framework_threads", default=None)
"""A bridge sets this around a call, to its framework's own count."""

_chosen: int | None = None


def set_num_threads(count: int | None) -> None:
    """Make the cpu backend's kernels use `count` threads from now on, in the whole process.

    None brings back the default. BLAS, which runs `matmul`, has its own setting.

    Raises:
        ArgumentTypeError: `count` isn't an integer.
        ArgumentError: `count` isn't from 1 to 1024.
    """
    global _chosen
    _chosen = None if count is None else values.integer("count", count, 1, MAX_THREADS)
    _count.cache_clear()


def get_num_threads() -> int:
    """How many threads the cpu backend's kernels may use."""
    return operator.index(thread_count())


def thread_count() -> SupportsIndex:
    """An integer that follows `set_num_threads` and `framework_threads`."""
    setting = _setting()
    most = setting or min(_usable_cpus(), MAX_THREADS)
    # torchrun and job schedulers set OpenMP's variable to share the cores between processes.
    shared = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    default = setting or (min(int(shared), MAX_THREADS) if shared.isdecimal() else 0) or most
    counts = map(functools.partial(_count, default, most), iter(framework_threads.get, -1))

    class Count:
        # The extension reads it in every call, and this takes no Python frame.
        __index__ = staticmethod(counts.__next__)

    return Count()


@functools.cache
def _count(default: int, most: int, asked: int | None) -> int:
    return min(asked, _chosen or most) if asked else _chosen or default


def _setting() -> int | None:
    setting = os.environ.get("ANYATTN_NUM_THREADS")
    if not setting:
        return None
    if not setting.strip().isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
        raise BackendUnavailableError(
            f"ANYATTN_NUM_THREADS is {setting!r}; it must be a whole number from 1 to {MAX_THREADS}"
        )
    return int(setting)


def _usable_cpus() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([len(cores_before_pinning()) or cores or 1, *cpu_quotas(Path("/"))])


def cores_before_pinning() -> set[int]:
    """The cores that the process was given, or none if OpenMP isn't told to pin threads.

    OpenMP pins the main thread to the first of its places, and new threads inherit that. It makes
    the places from the cores that the process had. A forked child, such as a DataLoader's worker,
    is left with what it inherited.
    """
    if sys.platform != "linux" or not _asks_for_pinning() or _is_forked():
        return set()
    from threadpoolctl import ThreadpoolController  # Slow to import.

    own = os.sched_getaffinity(0)
    for library in ThreadpoolController().select(user_api="openmp").lib_controllers:
        places = _places(library.dynlib)
        if places and places[0] == own:
            return own.union(*places)
    return own


def _asks_for_pinning() -> bool:
    settings = {os.environ.get(name, "").strip().lower() for name in _PINNING_VARIABLES}
    return not settings <= {"", "false", "none", "disabled"}


def _is_forked() -> bool:
    with suppress(OSError):
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(after_name[6]) & _FORKED)
    return False


def _places(openmp: ctypes.CDLL) -> list[set[int]]:
    if not hasattr(openmp, "omp_get_num_places"):  # It came with OpenMP 4.5.
        return []
    places = []
    for place in range(openmp.omp_get_num_places()):
        cores = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, cores)
        places.append(set(cores))
    return places


def cpu_quotas(root: Path) -> Iterator[int]:
    """The limits of this process's control groups and of those above them, in whole CPUs."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:  # version 2
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            # A container mounts only its own group, and one with no limit says "max" or -1.
            with suppress(OSError, ValueError):
                text = " ".join((root / mount / folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)
