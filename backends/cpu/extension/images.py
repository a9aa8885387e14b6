"""Hands pooling and convolution to the SIMD extension."""

import math
import sys
from collections.abc import Callable
from functools import partial
from threading import get_ident

import numpy as np

from ....backend_api import Kernel
from ....backend_api.calls import ConvCall, PoolCall
from ..primitives import Array, name_of
from .calls import NO_FLOAT64, Run, Simd, main_thread

_MAX_EXTENT = 2**20  # `Windows::kMaxExtent` in image_problems.h.
_FEWEST_PIXELS = 16
_SMALL_IMAGE = 1024


def kernels(simd: Simd) -> list[Kernel]:
    return [
        simd.kernel("max_pool2d", partial(_pool, True), {"padding", "count_include_pad"}),
        simd.kernel("avg_pool2d", partial(_pool, False), {"padding", "count_include_pad"}),
        simd.kernel("conv2d", _conv2d, {"bias", "stride", "padding", "dilation", "groups"}),
    ]


def _declines_extents(call: PoolCall | ConvCall, *settings: int) -> str | None:
    if max(*call.x.shape[1:], *call.stride, *call.padding, *settings) > _MAX_EXTENT:
        return f"takes sizes and settings of up to {_MAX_EXTENT}"
    return NO_FLOAT64 if call.x.itemsize == 8 else None


def _with_packed_rows(x: Array) -> Array:
    return x if x.strides[3] == x.itemsize else np.ascontiguousarray(x)


def _pool(is_maximum: bool, simd: Simd, call: PoolCall) -> Run | str:
    if reason := _declines_extents(call, *call.kernel_size):
        return reason
    batch, channels, *image = call.x.shape
    shape, dtype, window = (batch, channels, *call.out_size), call.x.dtype, call.kernel_size

    def bound(*geometry: tuple[int, int]) -> Callable[..., None]:
        return simd.bound(
            "pool",
            dtype=name_of(dtype),
            geometry=np.array([*geometry, (1, 1)], np.int64),
            is_maximum=is_maximum,
            counts_padding=call.count_include_pad,
        )

    # Where the window is a small image, it can be a part of one row of all the channels' pixels.
    pixels, is_whole = math.prod(window), (*image,) == window and call.padding == (0, 0)
    fits_a_row = is_whole and pixels <= _SMALL_IMAGE and channels * pixels <= _MAX_EXTENT
    pool, pool_row = (
        bound(window, call.stride, call.padding),
        bound((1, pixels), (1, pixels), (0, 0)),
    )

    def run(call: PoolCall) -> Array:
        x, y = _with_packed_rows(call.x), np.empty(shape, dtype)
        if y.size and fits_a_row and x.flags.c_contiguous:
            pool_row(x=x.reshape(batch, 1, 1, -1), y=y.reshape(batch, 1, 1, channels))
        elif y.size:
            pool(x=x, y=y, interruptible=get_ident() == main_thread.ident)
        return y

    return run


def _conv2d(simd: Simd, call: ConvCall) -> Run | str:
    outputs, inputs, *kernel = call.weight.shape
    if inputs == 0:
        return "needs an input channel"
    if inputs > 1 and sys.platform == "darwin":
        return "leaves all but depthwise convolution to Accelerate, which has the matrix units"
    if inputs > 1 and math.prod(call.out_size) < _FEWEST_PIXELS:
        return f"is slower than BLAS where an output has under {_FEWEST_PIXELS} pixels"
    if reason := _declines_extents(call, *kernel, *call.dilation):
        return reason
    shape, dtype = (len(call.x), outputs, *call.out_size), call.x.dtype
    geometry = np.array([kernel, call.stride, call.padding, call.dilation], np.int64)
    convolve = simd.bound("convolve", dtype=name_of(dtype), geometry=geometry, groups=call.groups)

    def run(call: ConvCall) -> Array:
        y = np.empty(shape, dtype)
        if y.size:
            convolve(
                x=_with_packed_rows(call.x),
                weight=np.ascontiguousarray(call.weight).reshape(outputs, -1),
                bias=call.bias,
                y=y,
                interruptible=get_ident() == main_thread.ident,
            )
        return y

    return run
