"""The door through which every call enters torch."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from ...backend_api import OutOfMemoryError

Work = TypeVar("Work", bound=Callable[..., Any])


_has_met_cupy = False
"""Until a CuPy array has passed the checks, no call need be searched for one."""


def is_cupy(x: object) -> bool:
    global _has_met_cupy
    found = isinstance(x, getattr(sys.modules.get("cupy"), "ndarray", ()))
    _has_met_cupy |= found
    return found


def as_tensors(x: Any) -> Any:
    """`x`, with a view in place of each CuPy array in it or in its fields."""
    if isinstance(x, tuple | list):
        if not any(isinstance(item, tuple | list) or is_cupy(item) for item in x):
            return x
        items = map(as_tensors, x)
        return x._make(items) if hasattr(x, "_make") else type(x)(items)
    if not is_cupy(x):
        return x
    # DLPack orders torch's stream after CuPy's. torch has no negative strides.
    return torch.from_dlpack(x.copy() if min(x.strides, default=0) < 0 else x)


def guarded(work: Work) -> Work:
    """Take CuPy arrays, keep autograd and autocast out, and raise anyattn's OutOfMemoryError."""

    @functools.wraps(work)
    def run(*args: Any) -> Any:
        if _has_met_cupy:
            args = as_tensors(args)
        records = torch.is_grad_enabled()
        try:
            torch._C._set_grad_enabled(False)  # torch's context manager takes ten times as long.
            if not torch._C._is_any_autocast_enabled():
                return work(*args)
            with torch._C._DisableAutocast():
                return work(*args)
        except RuntimeError as error:
            # On the CPU, torch has no type for it.
            if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
                raise OutOfMemoryError(str(error)) from error
            raise
        finally:
            torch._C._set_grad_enabled(records)

    return cast(Work, run)
