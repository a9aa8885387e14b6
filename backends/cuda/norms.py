"""Launches the CUDA C++ norms. torch's overflow on entries whose squares are beyond float32."""

import struct
from functools import partial

from torch import Tensor

from ...backend_api import Kernel
from ...backend_api.calls import NormCall
from .attention.operands import cdiv
from .device import CPP_THREADS, MOST_CPP_BLOCKS, WARP, Device
from .guard import guarded
from .primitives import name_of

_MOST_WARP_BYTES = 2048
"""A wider row gets a whole block."""


def _norm(device: Device, is_centered: bool, call: NormCall) -> Tensor:
    """The words spell out the struct `Norm`."""
    out, width = device.empty(call.x.shape, call.x.dtype), call.x.shape[-1]
    if not out.numel():
        return out
    x = call.x.reshape(-1, width)
    x = x if x.stride(1) == 1 else x.contiguous()
    arrays = x, *(y if y is None else y.contiguous() for y in (call.weight, call.bias)), out
    addresses = [0 if y is None else y.data_ptr() for y in arrays]
    rows, stride, row_bytes = len(x), x.stride(0), width * x.itemsize
    is_aligned = not any(n % 16 for n in (*addresses, stride * x.itemsize, row_bytes))
    team = WARP if row_bytes <= _MOST_WARP_BYTES else CPP_THREADS
    (eps,) = struct.unpack("q", struct.pack("d", call.eps))
    words = *addresses, rows, width, stride, team, is_centered, is_aligned, eps
    blocks = min(cdiv(rows * team, CPP_THREADS), MOST_CPP_BLOCKS)
    device.run_cpp(f"norm_{name_of(x.dtype)}", blocks, CPP_THREADS, words)
    return out


def kernels(device: Device) -> list[Kernel]:
    kernel = partial(Kernel, name="cupy", check=lambda call: device.lacks_cpp())
    layer_norm, rms_norm = (guarded(partial(_norm, device, each)) for each in (True, False))
    return [
        kernel(op="layer_norm", run=layer_norm, features={"weight", "bias"}),
        kernel(op="rms_norm", run=rms_norm, features={"weight"}),
    ]
