"""Matrix products: a register-tiled kernel, and a matrix-vector one where a side is thin."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ....backend_api.calls import LinearCall
from ....backend_api.primitives import Shape
from ..device.array import Array
from ..dispatch.layout import ITEM_BYTES, Layout, merged, packed
from ..dispatch.pieces import MEMORY_WORK, Limits, Piece, Sizes, ceil_div, leading_axes, pieces
from ..dispatch.programs import Dispatch, Program, dispatch, program_of
from .elementwise import contiguous, reshape
from .rows import row_dispatch

TILE = 64
THIN = 4
"""Up to this many rows or columns, the other side is read once for each rather than tiled."""
DEEPEST = 2**14
"""A longer sum takes several passes, which bounds the loops of one invocation."""


def tiled_dispatch(
    limits: Limits,
    name: str,
    piece: Piece,
    shape: Shape,
    depth: int,
    runs_along_k: tuple[bool, bool],
    **params: object,
) -> Dispatch:
    """A dispatch for `shaders/tiled_product.wgsl`. `shape` is (batch, batch, rows, columns)."""
    *batch, rows, columns = shape
    tiles = (*batch, ceil_div(rows, TILE), ceil_div(columns, TILE))
    params.update(tiles=tiles, rows=rows, columns=columns, depth=depth)
    params.update(left_runs_along_k=runs_along_k[0], right_runs_along_k=runs_along_k[1])
    groups = math.prod(tiles)
    work = groups * TILE * TILE * (depth + MEMORY_WORK)
    return dispatch(limits, name, piece.operands, groups, work, None, **params)


def _thin_dispatch(limits: Limits, piece: Piece) -> Dispatch:
    a, b = piece.operands["a"], piece.operands["b"]
    *batch, rows, columns, depth = a.shape
    quads = ceil_div(columns, 4)
    neighbours = quads * rows if b.strides[3] < b.strides[4] else 1
    constants = {"ALIGNED": a.has_aligned_quads and b.has_aligned_quads}
    shape, work = (*batch, quads, rows), 4 * MEMORY_WORK
    return row_dispatch(
        limits, "matvec", piece, shape, depth, neighbours, constants, work, columns=columns
    )


@lru_cache(maxsize=4096)
def _program(
    limits: Limits, a: Layout, b: Layout, addend: Layout | None, y: Layout, is_thin: bool
) -> Program:
    """y = a @ b.T + addend."""
    if not y.size:
        return ()
    *batch, rows, columns = y.shape
    rank, depth = len(y.shape), a.shape[-1]
    given = {
        "a": a.expanded((*batch, rows, depth)).inserted(rank - 1, columns),
        "b": b.expanded((*batch, columns, depth)).inserted(rank - 2, rows),
        "y": y.inserted(rank, depth),
    }
    if addend is not None:
        given["addend"] = addend.expanded(y.shape).inserted(rank, depth)
    simple = merged(list(given.values()), keep=3, rank=2)
    axes = leading_axes(len(simple[0].shape) - 3)
    operands = {name: (x, axes + "mnk") for name, x in zip(given, simple, strict=True)}

    def is_light(sizes: Sizes) -> bool:
        side, cost = (1, MEMORY_WORK) if is_thin else (TILE, 1)
        area = math.prod(ceil_div(sizes[axis], side) * side for axis in "mn")
        work = math.prod(sizes[axis] for axis in axes) * area * (depth + MEMORY_WORK) * cost
        return work <= limits.work

    def is_short(sizes: Sizes) -> bool:  # Tall pieces are cut down to squares before across.
        return is_light(sizes) or sizes["m"] <= min(16 * TILE, max(sizes["n"], TILE))

    dispatches = []
    budgets = [(axes, is_light), ("m", is_short), ("nm", is_light)]
    for piece in pieces(limits, operands, "k", budgets):
        left, right = piece.operands["a"], piece.operands["b"]
        along_k = left.strides[4] <= left.strides[2], right.strides[4] <= right.strides[3]
        dispatches.append(
            _thin_dispatch(limits, piece)
            if is_thin
            else tiled_dispatch(limits, "matmul", piece, left.shape[:4], depth, along_k)
        )
    return program_of(limits, dispatches)


def _swapped(x: Layout) -> Layout:
    return x.with_last(len(x.shape) - 2)


def _multiply_into(
    y: Array, place: Layout, a: Array, b: Array, addend: Array | None, as_thin: bool = False
) -> None:
    """`place`, a view of `y`, becomes a @ b.T + addend. `as_thin` sums any rows as it does one."""
    device, depth = a.device, a.layout.shape[-1]
    if place.shape[-1] <= THIN < place.shape[-2] and not as_thin:
        if addend is not None:
            addend = addend.view(_swapped(addend.layout.expanded(place.shape)))
        a, b, place = b, a, _swapped(place)
    left, right = a.layout, b.layout
    stride_bytes = max(left.strides[-1], right.strides[-1], 1) * ITEM_BYTES[left.dtype]
    each = max(1, min(DEEPEST, device.limits.binding // 2 // stride_bytes))
    for start in range(0, depth or 1, each):
        if depth > each:
            span, last = range(start, min(start + each, depth)), len(a.shape) - 1
            left, right = a.layout.sliced(last, span), b.layout.sliced(last, span)
        is_last = start + each >= depth
        total = y if is_last else device.empty(place.shape, "float32")
        program = _program(
            device.limits,
            left,
            right,
            None if addend is None else addend.layout,
            place if is_last else total.layout,
            as_thin or place.shape[-2] <= THIN,
        )
        device.run(program, {"a": a, "b": b, "addend": addend, "y": total})
        addend = total


def matmul(a: Array, b: Array) -> Array:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    y = a.device.empty((*batch, a.shape[-2], b.shape[-1]), a.dtype)
    _multiply_into(y, y.layout, a, b.view(_swapped(b.layout)), None)
    return y


def bind_linear(call: LinearCall) -> Callable[[LinearCall], Array]:
    device, dtype, outputs = call.x.device, call.x.dtype, call.weight.shape[0]
    *leading, depth = call.x.shape
    shape, rows = (*leading, outputs), (math.prod(leading), depth)
    place = packed((rows[0], outputs), dtype)

    def run(call: LinearCall) -> Array:
        y: Array = device.empty(shape, dtype)
        x, weight = reshape(call.x, rows), call.weight
        if call.invariant:  # Strides decide how threads share a sum.
            x, weight = contiguous(x), contiguous(weight)
        _multiply_into(y, place, x, weight, call.bias, call.invariant)
        return y

    return run
