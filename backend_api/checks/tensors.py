"""Checks of the tensor ops that take several arrays."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from ..calls import AxisCall, TopkCall
from ..dtypes import FLOATS, NUMBERS
from ..errors import ArgumentError, ArgumentTypeError
from ..primitives import AllPrimitives, Shape
from . import Builder, arrays, values


def operands(
    p: AllPrimitives, dtypes: Collection[str], **given: Any
) -> tuple[list[Any], dict[str, Shape], str]:
    """Arrays of one dtype, or numbers beside at least one: their values, shapes and dtype."""
    numbers = {name for name, x in given.items() if isinstance(x, int | float | np.generic)}
    leader = next((name for name in given if name not in numbers), None)
    if leader is None:
        raise ArgumentTypeError(f"{' and '.join(given)} are numbers; one must be an array")
    _, dtype = arrays.array(p, leader, given[leader], dtypes)
    shapes = {
        name: arrays.matching(p, name, x, dtype, leader)
        for name, x in given.items()
        if name not in numbers
    }
    checked = [
        values.element(name, x, dtype) if name in numbers else x for name, x in given.items()
    ]
    return checked, shapes, dtype


def concat_axis(p: AllPrimitives, parts: Any, axis: Any) -> int:
    if not parts:
        raise ArgumentError("arrays is empty; it must hold at least one array")
    first, dtype = arrays.array(p, "arrays[0]", parts[0], p.dtypes)
    index = values.axis("axis", axis, len(first))
    for i, part in enumerate(parts):
        shape = arrays.matching(p, f"arrays[{i}]", part, dtype, "arrays[0]")
        expected = (*first[:index], *(shape[index : index + 1] or (1,)), *first[index + 1 :])
        arrays.expect_shape(f"arrays[{i}]", shape, expected, f"like arrays[0] but on axis {index}")
    return index


def matmul(p: AllPrimitives, a: Any, b: Any) -> tuple[Shape, Shape, Shape]:
    """The shapes of `a` and `b` as matrices of one rank, and that of the result."""
    left, dtype = arrays.array(p, "a", a)
    right = arrays.matching(p, "b", b, dtype, "a")
    arrays.expect_axes("a", left, 1)
    arrays.expect_axes("b", right, 1)
    columns = right[-1:] if len(right) > 1 else ()
    matrix = right if columns else (*right, 1)
    if left[-1] != matrix[-2]:
        raise ArgumentError(
            f"a has shape {left} and b {right}; they must be [..., M, K], [..., K, N]"
        )
    batch = arrays.broadcast(**{"a's batch": left[:-2], "b's batch": matrix[:-2]})
    rank = len(batch) + 2
    result = arrays.allocatable((*batch, *left[-2:-1], *columns))
    return (1,) * (rank - len(left)) + left, (1,) * (rank - len(matrix)) + matrix, result


def bmm(p: AllPrimitives, a: Any, b: Any, a_layout: str, b_layout: str) -> None:
    """Each layout has a letter an axis, and axes with the same letter must agree."""
    left, dtype = arrays.array(p, "a", a, FLOATS, tuple(a_layout))
    right = arrays.matching(p, "b", b, dtype, "a", tuple(b_layout))
    if any(left[a_layout.index(axis)] != right[b_layout.index(axis)] for axis in "NK"):
        raise ArgumentError(
            f"a has shape {left} and b {right}; "
            f"they must be [{', '.join(a_layout)}] and [{', '.join(b_layout)}]"
        )


def reduction(op: str, shape: Shape, axis: Any, keepdims: Any) -> tuple[Shape, Shape]:
    """The axes to reduce, and the shape of the result."""
    axes = tuple(range(len(shape))) if axis is None else values.axes("axis", axis, len(shape))
    if op in ("max", "argmax") and any(shape[each] == 0 for each in axes):
        raise ArgumentError(f"x has shape {shape}; {op} needs at least one entry on axes {axes}")
    if values.flag("keepdims", keepdims):
        return axes, tuple(1 if i in axes else size for i, size in enumerate(shape))
    return axes, tuple(size for i, size in enumerate(shape) if i not in axes)


def argmax(p: AllPrimitives, x: Any, axis: Any) -> Builder[AxisCall]:
    """With no axis, the record has `x` flattened."""
    shape, _ = arrays.array(p, "x", x, NUMBERS)
    if axis is None:
        return lambda x: AxisCall(p.reshape(x, (math.prod(shape),)), 0)
    axis = values.axis("axis", axis, len(shape))
    return lambda x: AxisCall(x, axis)


def topk(p: AllPrimitives, x: Any, k: Any, axis: Any) -> Builder[TopkCall]:
    shape, _ = arrays.array(p, "x", x, NUMBERS)
    axis = values.axis("axis", axis, len(shape))
    k = values.integer("k", k, 0, shape[axis])
    return lambda x: TopkCall(x, k, axis)
