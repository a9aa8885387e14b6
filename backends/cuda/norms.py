"""Launches the CUDA C++ norms. torch's overflow on entries whose squares are beyond float32."""

import math
import struct
from collections.abc import Callable
from functools import partial, reduce
from operator import or_

from torch import Tensor

from ...backend_api import Kernel
from ...backend_api.calls import NormCall
from .attention.operands import cdiv
from .device import CPP_THREADS, MOST_CPP_BLOCKS, WARP, Device
from .guard import guarded
from .primitives import name_of

_MOST_WARP_BYTES = 2048
"""A wider row gets a whole block."""


def _bind(device: Device, is_centered: bool, call: NormCall) -> Callable[[NormCall], Tensor] | str:
    if reason := device.lacks_cpp():
        return reason
    shape, dtype = call.x.shape, call.x.dtype
    new_out = device.allocator(shape, dtype)
    if 0 in shape:
        return lambda call: new_out()
    rows, width, size = math.prod(shape[:-1]), shape[-1], dtype.itemsize
    team = WARP if width * size <= _MOST_WARP_BYTES else CPP_THREADS
    blocks = min(cdiv(rows * team, CPP_THREADS), MOST_CPP_BLOCKS)
    launch = device.cpp_launcher(f"norm_{name_of(dtype)}", blocks)
    (eps,) = struct.unpack("q", struct.pack("d", call.eps))

    def run(call: NormCall) -> Tensor:
        """The words spell out the struct `Norm`."""
        x, out = call.x.contiguous(), new_out()
        weight, bias = (y if y is None else y.contiguous() for y in (call.weight, call.bias))
        addresses = [0 if y is None else y.data_ptr() for y in (x, weight, bias, out)]
        is_aligned = reduce(or_, addresses, width * size) % 16 == 0 and not call.invariant
        launch(*addresses, rows, width, team, is_centered, is_aligned, eps)
        return out

    return guarded(run)


def kernels(device: Device) -> list[Kernel]:
    kernel = partial(Kernel, name="cupy", trusted=True)
    layer_norm, rms_norm = (guarded(partial(_bind, device, each)) for each in (True, False))
    return [
        kernel(op="layer_norm", bind=layer_norm, features={"weight", "bias", "invariant"}),
        kernel(op="rms_norm", bind=rms_norm, features={"weight", "invariant"}),
    ]
