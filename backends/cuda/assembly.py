"""Puts a backend together on a device."""

from typing import Any

import torch
import triton

from ...backend_api import Backend
from ...runtime.backend import GenericBackend
from . import attention, copies, library, modules, norms, recurrent
from .device import Device
from .primitives import TorchPrimitives


def assembled(name: str, device: Device) -> Backend[Any]:
    # torch's kernels come first until ours are measured to be faster. They can't be emulated.
    ours = attention.kernels(device)
    theirs = [] if device.emulated else library.kernels(device, ours[0])
    details = {"torch": str(torch.__version__), "triton": triton.__version__}
    if not attention.has_fp8(device):
        details["unusable kernels"] = "flash_attention_fp8/triton"
    return GenericBackend(
        TorchPrimitives(device),
        name=name,
        device=device.description,
        kernels=[
            *theirs,
            *ours,
            *copies.kernels(device),
            *norms.kernels(device),
            *recurrent.kernels(device),
            *modules.KERNELS,
        ],
        emulated=device.emulated,
        details=details,
        invariant_primitives=True,
    )
