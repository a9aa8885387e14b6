"""The `cuda` backend on torch tensors, and `cuda-emulated`, which runs its kernels on the CPU."""

import ctypes
import sys
from importlib.util import find_spec
from typing import Any

from ...backend_api import ArgumentError, Backend, BackendUnavailableError

INSTALL = 'pip install "anyattn[cuda]"'


def _require_packages() -> None:
    if missing := [name for name in ("torch", "triton") if find_spec(name) is None]:
        raise BackendUnavailableError(f"it needs {' and '.join(missing)}", INSTALL)


def create(device: str | None = None) -> Backend[Any]:
    """`device` is a GPU's index. By default it is the one that is current in torch now."""
    index = None if device is None else device.removeprefix("cuda:")
    if index is not None and not index.isdecimal():
        raise ArgumentError(f"device is {device!r}; it must be a GPU's index, such as 0")
    # Selection asks on every machine, and importing torch to find out would take seconds.
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        has_packages = find_spec("torch") and find_spec("triton")
        raise BackendUnavailableError(
            "there is no NVIDIA driver", None if has_packages else INSTALL
        ) from None
    _require_packages()
    from .assembly import assembled
    from .gpu import Gpu

    return assembled("cuda", Gpu(None if index is None else int(index)))


def create_emulated(device: str | None = None) -> Backend[Any]:
    """`device` is the GPU to stand in for, which decides tiles and loads: sm_90 by default."""
    _require_packages()
    from .assembly import assembled
    from .emulator import Emulator

    return assembled("cuda-emulated", Emulator(device or "sm_90"))
