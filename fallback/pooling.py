"""Pooling, one axis at a time, in a number of passes that hardly grows with the window."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from ..backend_api.calls import PoolCall
from .context import Context
from .expr import Expr, padded

_FEW_TAPS = 8


class _Reduction(NamedTuple):
    of_two: Callable[[Expr, Expr], Expr]
    along: Callable[[Expr, int], Expr]
    identity: float


_SUM = _Reduction(Expr.__add__, Expr.sum, 0)
_MAXIMUM = _Reduction(Expr.maximum, Expr.max, -math.inf)


def _sliding(x: Expr, size: int, count: int, how: _Reduction) -> list[Expr]:
    """Parts that make up the first `count` windows of `size` along axis 1, at a stride of 1.

    There is one for each binary digit of `size`. A running sum would be shorter, but it cancels,
    and carries a NaN into later windows.
    """
    parts, start = [], 0
    for width in (1 << digit for digit in range(size.bit_length())):
        if width > 1:
            half, length = width // 2, x.shape[1]
            x = how.of_two(x.slice(1, range(length - half)), x.slice(1, range(half, length)))
        if size & width:
            parts.append(x.slice(1, range(start, start + count)))
            start += width
    return parts


def _along_axis(x: Expr, axis: int, call: PoolCall, how: _Reduction) -> Expr:
    size, stride, padding, count = (
        pair[axis - 2] for pair in (call.kernel_size, call.stride, call.padding, call.out_size)
    )
    if size <= _FEW_TAPS:
        x, span = padded(x, axis, padding, padding, how.identity), (count - 1) * stride + 1
        taps = (x.slice(axis, range(tap, tap + span, stride)) for tap in range(size))
        return reduce(how.of_two, taps)

    # The axis is cut into blocks of one stride. A window is some whole ones and the start of one.
    stride = size if count == 1 else stride
    whole, rest = divmod(size, stride)
    blocks = count + whole - (rest == 0)
    before, length, after = x.shape[:axis], blocks * stride, x.shape[axis + 1 :]
    x = padded(x, axis, padding, max(0, length - padding - x.shape[axis]), how.identity)
    x = x.slice(axis, range(length)).reshape(math.prod(before), blocks, stride, math.prod(after))
    parts = _sliding(x if stride == 1 else how.along(x, 2), whole, count, how) if whole else []
    if rest:
        parts.append(how.along(x.slice(1, range(whole, blocks)).slice(2, range(rest)), 2))
    return reduce(how.of_two, parts).reshape(*before, count, *after)


def _pooled(x: Expr, call: PoolCall, how: _Reduction) -> Expr:
    # Reductions are quickest along a row, and taps where they keep rows whole.
    for axis in (2, 3) if call.kernel_size[1] <= _FEW_TAPS else (3, 2):
        x = _along_axis(x, axis, call, how)
    return x


def max_pool2d(context: Context, call: PoolCall) -> Any:
    x = Expr(context.primitives, call.x)
    # The last maximum gives even a window of one pixel a new array, and not a view of x.
    return _pooled(x.widened(), call, _MAXIMUM).maximum(-math.inf).cast(x.dtype).data


def avg_pool2d(context: Context, call: PoolCall) -> Any:
    x = Expr(context.primitives, call.x)
    sums = _pooled(x.widened(), call, _SUM)
    if call.count_include_pad or call.padding == (0, 0):
        return (sums / math.prod(call.kernel_size)).cast(x.dtype).data
    return (sums / _pooled(sums.full((1, 1, *x.shape[2:]), 1), call, _SUM)).cast(x.dtype).data
