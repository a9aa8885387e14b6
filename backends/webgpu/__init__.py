"""The `webgpu` backend: WGSL kernels on wgpu-py, for any GPU with Vulkan, Metal or Direct3D 12."""

from importlib.util import find_spec
from typing import Any

from ...backend_api import Backend, BackendUnavailableError


def create(device: str | None = None) -> Backend[Any]:
    """`device` is an adapter's number, or a part of its description. By default, the best one."""
    if find_spec("wgpu") is None:
        raise BackendUnavailableError("wgpu is not installed", 'pip install "anyattn[webgpu]"')
    from .backend import backend_on
    from .device.adapters import chosen_device

    return backend_on(chosen_device(device))
