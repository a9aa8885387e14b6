"""Convolution and pooling, as sums and maxima over the kernel's taps."""

import math
from collections.abc import Iterator
from functools import reduce
from itertools import product
from typing import Any

from ..backend_api.calls import ConvCall, Pair, PoolCall
from ..backend_api.primitives import Shape
from .context import Context
from .expr import Expr, concat


def _taps(
    x: Expr, fill: float, kernel: Shape, call: ConvCall | PoolCall, dilation: Pair = (1, 1)
) -> Iterator[Expr]:
    """For each tap in row-major order, the `[N, C, *out_size]` pixels that it meets."""
    for axis, width in enumerate(call.padding, 2):
        if width:
            border = x.full((*x.shape[:axis], width, *x.shape[axis + 1 :]), fill)
            x = concat([border, x, border], axis)
    for tap in product(*map(range, kernel)):
        pixels = x
        for i in (0, 1):
            start, step = tap[i] * dilation[i], call.stride[i]
            pixels = pixels.slice(
                2 + i, range(start, start + (call.out_size[i] - 1) * step + 1, step)
            )
        yield pixels


def conv2d(context: Context, call: ConvCall) -> Any:
    x, weight = Expr(context.primitives, call.x), Expr(context.primitives, call.weight).widened()
    batch, groups, area = x.shape[0], call.groups, math.prod(call.out_size)
    outputs, inputs, *kernel = weight.shape
    by_tap = weight.reshape(groups, outputs // groups, inputs, math.prod(kernel)).permute(
        3, 0, 1, 2
    )
    products = (
        by_tap.slice(0, range(tap, tap + 1)) @ pixels.reshape(batch, groups, inputs, area)
        for tap, pixels in enumerate(_taps(x.widened(), 0, tuple(kernel), call, call.dilation))
    )
    y = reduce(Expr.__add__, products).reshape(batch, outputs, *call.out_size)
    if call.bias is not None:
        y = y + x.wrap(call.bias).widened().reshape(outputs, 1, 1)
    return y.cast(x.dtype).data


def max_pool2d(context: Context, call: PoolCall) -> Any:
    x = Expr(context.primitives, call.x)
    # Starting from -inf gives even a window of one pixel a new array, and not a view of x.
    taps = _taps(x, -math.inf, call.kernel_size, call)
    return reduce(Expr.maximum, taps, x.full((), -math.inf)).data


def avg_pool2d(context: Context, call: PoolCall) -> Any:
    def window_sums(image: Expr) -> Expr:
        return reduce(Expr.__add__, _taps(image, 0, call.kernel_size, call))

    x = Expr(context.primitives, call.x)
    sums = window_sums(x.widened())
    if call.count_include_pad:
        return (sums / math.prod(call.kernel_size)).cast(x.dtype).data
    return (sums / window_sums(sums.full((1, 1, *x.shape[2:]), 1))).cast(x.dtype).data
