"""The mods' arrays as a program's `load` reads them: one line of floats, and one of int32."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backend_api.dtypes import FLOATS
from ...backend_api.mods.lowering import WIDE_INTEGERS
from ...backend_api.mods.program import TOO_WIDE, Mods
from ...backend_api.mods.tracing import packed_size
from ...backend_api.primitives import AllPrimitives
from ..expr import Expr, concat


def _as_int32(x: Expr) -> Expr:
    narrow = x.cast("int32")
    if x.dtype not in WIDE_INTEGERS:
        return narrow
    if x.dtype != "int64":
        return narrow.where(narrow.maximum(0).cast(x.dtype).equals(x), TOO_WIDE)
    return narrow.where(narrow.cast(x.dtype).equals(x), TOO_WIDE)


def _joined(p: AllPrimitives, pairs: list[tuple[Any, Any]], dtype: str) -> Any:
    """Each pair is an array, and what takes its room. That may be None, for zeros."""
    lines = []
    for like, x in pairs:
        size = packed_size(p.shape(like))
        if x is None or 0 in p.shape(x):
            lines.append(Expr(p, p.full((size,), 0, dtype)))
        else:
            line = Expr(p, x).reshape(size)
            lines.append(_as_int32(line) if dtype == "int32" else line.saturated(dtype))
    return p.contiguous(concat(lines, 0).data) if lines else p.full((1,), 0, dtype)


def packed_floats(
    p: AllPrimitives, arrays: Sequence[Any], dtype: str, tangents: Sequence[Any] | None = None
) -> Any:
    """Of the `arrays`, or else of their `tangents`. It is never empty."""
    pairs = zip(arrays, tangents or arrays, strict=True)
    return _joined(p, [pair for pair in pairs if p.dtype_of(pair[0]) in FLOATS], dtype)


def packed_integers(p: AllPrimitives, arrays: Sequence[Any]) -> Any:
    return _joined(p, [(x, x) for x in arrays if p.dtype_of(x) not in FLOATS], "int32")


def unpacked(p: AllPrimitives, arrays: Sequence[Any], sums: Any) -> tuple[Any, ...]:
    """The gradient of each array, from that of the packed floats."""
    gradients: list[Any] = []
    first = 0
    for x in arrays:
        shape, dtype = p.shape(x), p.dtype_of(x)
        if dtype not in FLOATS:
            gradients.append(None)
            continue
        own = Expr(p, sums).slice(0, range(first, first + math.prod(shape)))
        gradients.append(own.reshape(*shape).cast(dtype).data)
        first += packed_size(shape)
    return tuple(gradients)


HEADER = 3
"""The words of a table before the numbers."""


def table_of(mods: Mods, lines: NDArray[np.int32], floats: int) -> NDArray[np.int32]:
    """For a GPU: where the lines, the floats and the integers start, then the numbers and `lines`.

    Those places are for a buffer in which this many floats, and then the integers, follow it.
    """
    first_line = HEADER + len(mods.numbers)
    size = first_line + lines.size
    return np.concatenate(
        [(first_line, size, size + floats), mods.words(), lines], None, dtype=np.int32
    )
