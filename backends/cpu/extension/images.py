"""Hands pooling and convolution to the SIMD extension."""

import math
import sys
from functools import partial
from typing import Any, SupportsIndex

import numpy as np

from ....backend_api import Kernel
from ....backend_api.calls import ConvCall, PoolCall
from ..primitives import Array, name_of
from .calls import Caller, declines_float64, on_main_thread

_MAX_EXTENT = 2**20  # `Windows::kMaxExtent` in image_problems.h.
_FEWEST_PIXELS = 16
_SMALL_IMAGE = 1024


def kernels(extension: Any, build: int, threads: SupportsIndex) -> list[Kernel]:
    simd = _Images(extension, build, threads)
    pool = partial(
        Kernel, name="simd", features={"padding", "count_include_pad"}, check=_declines_pool
    )
    return [
        pool(op="max_pool2d", run=partial(simd.pool, True)),
        pool(op="avg_pool2d", run=partial(simd.pool, False)),
        Kernel(
            name="simd",
            op="conv2d",
            run=simd.conv2d,
            features={"bias", "stride", "padding", "dilation", "groups"},
            check=_declines_conv,
        ),
    ]


def _declines_extents(call: PoolCall | ConvCall, *settings: int) -> str | None:
    if max(*call.x.shape[1:], *call.stride, *call.padding, *settings) > _MAX_EXTENT:
        return f"takes sizes and settings of up to {_MAX_EXTENT}"
    return declines_float64(call)


def _declines_pool(call: PoolCall) -> str | None:
    return _declines_extents(call, *call.kernel_size)


def _declines_conv(call: ConvCall) -> str | None:
    _, inputs, *kernel = call.weight.shape
    if inputs == 0:
        return "needs an input channel"
    if inputs > 1 and sys.platform == "darwin":
        return "leaves all but depthwise convolution to Accelerate, which has the matrix units"
    if inputs > 1 and math.prod(call.out_size) < _FEWEST_PIXELS:
        return f"is slower than BLAS where an output has under {_FEWEST_PIXELS} pixels"
    return _declines_extents(call, *kernel, *call.dilation)


def _with_packed_rows(x: Array) -> Array:
    return x if x.strides[3] == x.itemsize else np.ascontiguousarray(x)


class _Images(Caller):
    def pool(self, is_maximum: bool, call: PoolCall) -> Array:
        x, window = _with_packed_rows(call.x), call.kernel_size
        pixels = math.prod(window)
        is_whole = x.shape[2:] == window and call.padding == (0, 0) and x.flags.c_contiguous
        if is_whole and pixels <= _SMALL_IMAGE and x.shape[1] * pixels <= _MAX_EXTENT:
            # A channel's pixels make one window in a row of all the channels' pixels.
            rows, window = x.reshape(len(x), 1, 1, x.shape[1] * pixels), (1, pixels)
            flat = PoolCall(rows, window, window, (1, x.shape[1]))
            return self._pool(is_maximum, rows, flat).reshape(*x.shape[:2], 1, 1)
        return self._pool(is_maximum, x, call)

    def _pool(self, is_maximum: bool, x: Array, call: PoolCall) -> Array:
        y = np.empty((*x.shape[:2], *call.out_size), x.dtype)
        if y.size:
            self._extension.pool(
                build=self._build,
                threads=self._threads,
                interruptible=on_main_thread(),
                dtype=name_of(x.dtype),
                x=x,
                y=y,
                geometry=np.array([call.kernel_size, call.stride, call.padding, (1, 1)], np.int64),
                is_maximum=is_maximum,
                counts_padding=call.count_include_pad,
            )
        return y

    def conv2d(self, call: ConvCall) -> Array:
        x, (outputs, _, *kernel) = _with_packed_rows(call.x), call.weight.shape
        y = np.empty((len(x), outputs, *call.out_size), x.dtype)
        if y.size:
            self._extension.convolve(
                build=self._build,
                threads=self._threads,
                interruptible=on_main_thread(),
                dtype=name_of(x.dtype),
                x=x,
                weight=np.ascontiguousarray(call.weight).reshape(outputs, -1),
                bias=call.bias,
                y=y,
                geometry=np.array([kernel, call.stride, call.padding, call.dilation], np.int64),
                groups=call.groups,
            )
        return y
