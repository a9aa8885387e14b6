"""The `metal` backend: MLX arrays on Apple's GPUs, with our own attention kernels.

`metal-emulated` is the same on MLX's CPU device, with those kernels compiled as C++.
"""

import importlib.util
import os
import platform
import shlex
import shutil
import sys
from typing import Any

from ...backend_api import ArgumentError, Backend, BackendUnavailableError


def create(device: str | None = None) -> Backend[Any]:
    _expect_only_device("metal", device, "gpu")
    if sys.platform != "darwin" or platform.machine() != "arm64":
        raise BackendUnavailableError("it needs macOS on Apple silicon, and an arm64 Python")
    _expect_mlx()
    from . import assembly

    return assembly.on_gpu()


def create_emulated(device: str | None = None) -> Backend[Any]:
    _expect_only_device("metal-emulated", device, "cpu")
    _expect_mlx()
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        install = "xcode-select --install" if sys.platform == "darwin" else "apt install g++"
        raise BackendUnavailableError(f"there is no C++ compiler called {compiler[0]}", install)
    from . import assembly, emulator

    return assembly.emulated(emulator.Emulator(compiler))


def _expect_only_device(name: str, device: str | None, kind: str) -> None:
    if device not in (None, kind, "0"):
        raise ArgumentError(f"device is {device!r}; {name} has only one, so leave it out")


def _expect_mlx() -> None:
    if importlib.util.find_spec("mlx") is None:
        raise BackendUnavailableError("MLX is not installed", 'pip install "anyattn[metal]"')
