"""Convolution, as a sum over the kernel's taps."""

import math
from collections.abc import Iterator
from functools import reduce
from itertools import product
from typing import Any

from ..backend_api.calls import ConvCall
from ..backend_api.primitives import Shape
from .context import Context
from .expr import Expr, padded


def _taps(x: Expr, kernel: Shape, call: ConvCall) -> Iterator[Expr]:
    """For each tap in row-major order, the `[N, C, *out_size]` pixels that it meets."""
    for axis, width in enumerate(call.padding, 2):
        x = padded(x, axis, width, width, 0)
    for tap in product(*map(range, kernel)):
        pixels = x
        for i in (0, 1):
            start, step = tap[i] * call.dilation[i], call.stride[i]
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
        for tap, pixels in enumerate(_taps(x.widened(), tuple(kernel), call))
    )
    y = reduce(Expr.__add__, products).reshape(batch, outputs, *call.out_size)
    if call.bias is not None:
        y = y + x.wrap(call.bias).widened().reshape(outputs, 1, 1)
    return y.cast(x.dtype).data
