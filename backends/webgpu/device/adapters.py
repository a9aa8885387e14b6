"""Finds the machine's adapters, and picks one."""

import contextlib
import functools
import os
import sys
import tempfile
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from ....backend_api import ArgumentError, BackendUnavailableError
from .device import FORKED, Device

_BEST_FIRST = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}


def _adapters() -> list[Any]:
    if sys.platform != "linux" or "XDG_RUNTIME_DIR" in os.environ:
        return list(wgpu.gpu.enumerate_adapters_sync())
    # As in a container. Mesa looks there for a display, and complains if it is given no folder.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_RUNTIME_DIR"] = folder
        try:
            return _adapters()
        finally:
            del os.environ["XDG_RUNTIME_DIR"]


@functools.cache
def devices() -> list[Device]:
    """One for each adapter, best first. wgpu's OpenGL is only a partial WebGPU, so is left out."""
    # Merely looking for OpenGL makes Mesa's LLVM global, and Triton, which has its own, then
    # crashes on import. This raises if the program has already set wgpu up its own way.
    with contextlib.suppress(RuntimeError):
        set_instance_extras(backends=["Primary"])
    usable = [each for each in _adapters() if not each.info["backend_type"].startswith("OpenGL")]
    found = [Device(each) for each in sorted(usable, key=_rank)]
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=functools.partial(_abandon, found))
    return found


def _rank(adapter: Any) -> tuple[int, bool]:
    """Direct3D 12's own compiler takes up to 30 s for each attention shader, in every process."""
    return _BEST_FIRST.get(adapter.info["adapter_type"], 2), adapter.info["backend_type"] == "D3D12"


def _abandon(found: list[Device]) -> None:
    for device in found:
        device.abandon()


def chosen_device(choice: str | None) -> Device:
    found = devices()
    if not found:
        raise BackendUnavailableError(
            "wgpu found no Vulkan, Metal or Direct3D 12 adapter",
            "apt install mesa-vulkan-drivers" if sys.platform == "linux" else None,
        )
    if found[0].failure == FORKED:
        raise BackendUnavailableError(FORKED)
    wanted = str(0 if choice is None else choice).lower()
    for index, device in enumerate(found):
        if wanted == str(index) or (not wanted.isdecimal() and wanted in device.name.lower()):
            return device
    listed = "; ".join(f"{index}: {device.name}" for index, device in enumerate(found))
    raise ArgumentError(
        f"device is {choice!r}; give an adapter's number or a part of its name ({listed})"
    )
