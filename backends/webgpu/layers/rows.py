"""Ops that reduce along one axis: sum, max, softmax and the norms."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ....backend_api.calls import AxisCall, MaskedSoftmaxCall, NormCall
from ....backend_api.dtypes import FLOATS
from ..device.array import Array
from ..dispatch.layout import Layout
from ..dispatch.pieces import (
    MAX_ITERATIONS,
    MEMORY_WORK,
    Limits,
    Piece,
    at_most,
    ceil_div,
    in_five_axes,
    pieces,
)
from ..dispatch.programs import THREADS, Dispatch, Program, dispatch, program_of
from ..dispatch.wgsl import Constant
from .elementwise import contiguous, with_rows_in_reach

PASSES = 3
"""The most that a kernel makes over a row."""
LONGEST_ROW = 2**21
_LEAST_SHARE = 16
"""Elements that a thread has to itself, before the threads of a row must meet."""
_CHUNK = 4096
"""A longer sum or maximum is taken in chunks, and then over the chunks."""

Settings = tuple[tuple[str, Any], ...]


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def row_dispatch(
    limits: Limits,
    name: str,
    piece: Piece,
    shape: tuple[int, ...],
    length: int,
    neighbours: int = 1,
    constants: Mapping[str, Constant] | None = None,
    work_each: int = PASSES * MEMORY_WORK,
    **params: Any,
) -> Dispatch:
    """A dispatch for `shaders/rows.wgsl`.

    `neighbours` rows lie side by side in memory, where it isn't a row's own elements that do.
    """
    rows, gap = math.prod(shape), min(_power_of_two(neighbours), 32)
    lanes = min(_power_of_two(length // _LEAST_SHARE), THREADS // gap)
    lanes = max(lanes, _power_of_two(ceil_div(PASSES * length, MAX_ITERATIONS)))
    params.update(shape=shape, rows=rows, length=length, lanes=lanes)
    params.update(lane_gap=min(gap, THREADS // lanes))
    groups, work = ceil_div(rows * lanes, THREADS), rows * length * work_each
    return dispatch(limits, name, piece.operands, groups, work, constants, **params)


@lru_cache(maxsize=4096)
def _program(
    limits: Limits,
    name: str,
    layouts: tuple[tuple[str, Layout], ...],
    constants: Settings,
    params: Settings,
) -> Program:
    x = dict(layouts)["x"]
    if not x.size:
        return ()
    operands, axes = in_five_axes({key: each.expanded(x.shape) for key, each in layouts})
    length, dispatches = x.shape[-1], []
    budget = at_most(axes, limits.work // (PASSES * MEMORY_WORK * length))
    for piece in pieces(limits, operands, "z", [budget]):
        part = piece.operands["x"]
        neighbours = part.shape[3] if part.strides[3] < part.strides[4] else 1
        settings = dict(constants)
        dispatches.append(
            row_dispatch(
                limits, name, piece, part.shape[:4], length, neighbours, settings, **dict(params)
            )
        )
    return program_of(limits, dispatches)


def over_rows(
    name: str, constants: Settings, params: Settings, arrays: Mapping[str, Array | None]
) -> None:
    """Runs a shader over the last axis of `x`, to whose shape the other arrays broadcast."""
    x = arrays["x"]
    assert x is not None
    layouts = tuple([(key, each.layout) for key, each in arrays.items() if each is not None])
    x.device.run(_program(x.device.limits, name, layouts, constants, params), arrays)


def too_long(x: Array, length: int) -> str | None:
    most = min(LONGEST_ROW, x.device.limits.binding // 8)
    return f"takes rows of up to {most} elements, not {length}" if length > most else None


def _along(x: Array, axis: int) -> Array:
    return x if axis == len(x.shape) - 1 else x.view(x.layout.with_last(axis))


def _reduce_into(y: Array, x: Array, op: str) -> None:
    """`y` is like `x`, with a last axis of size 1."""
    length, last = x.shape[-1], len(x.shape) - 1
    if length > _CHUNK:
        whole, rest = divmod(length, _CHUNK)
        parts = x.device.empty((*x.shape[:-1], whole + bool(rest)), x.dtype)
        chunks = x.layout.sliced(last, range(length - rest)).divided(last, whole)
        results = parts.layout.sliced(last, range(whole)).inserted(last + 1, 1)
        _reduce_into(parts.view(results), x.view(chunks), op)
        if rest:
            tail = x.view(x.layout.sliced(last, range(length - rest, length)))
            _reduce_into(parts.view(parts.layout.sliced(last, range(whole, whole + 1))), tail, op)
        return _reduce_into(y, parts, op)
    is_float = x.dtype in FLOATS
    start = 0 if op == "add" else 0xFF800000 if is_float else 0x80000000  # -inf; the least int32
    function = f"{op}_{'floats' if is_float else 'integers'}"
    arrays = {"x": with_rows_in_reach(x), "y": y}
    over_rows("reduce", (("function", function),), (("start", start),), arrays)


def reduce(x: Array, axis: int, op: str) -> Array:
    """`op` is "add" or "maximum". The axis isn't empty, and is kept."""
    y = x.device.empty((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)
    _reduce_into(_along(y, axis), _along(x, axis), op)
    return y


def _as_rows(x: Array, is_invariant: bool) -> Array:
    """Threads share out strided rows by how many of them lie side by side."""
    return contiguous(x) if is_invariant else with_rows_in_reach(x)


def softmax(is_log: bool, call: AxisCall) -> Array:
    x, axis = _as_rows(_along(call.x, call.axis), call.invariant), call.axis
    y = x.device.empty(call.x.shape, x.dtype)
    rows, limits = _along(y, axis), x.device.limits
    if not limits.binds(4 * rows.shape[-1] * rows.strides[-1]):
        rows, last = x.device.empty(x.shape, x.dtype), len(x.shape) - 1
        y = rows.view(rows.layout.permuted([*range(axis), last, *range(axis, last)]))
    constants = ("LOG", is_log), ("MASKED", False)
    over_rows("softmax", constants, (("scale", 1.0),), {"x": x, "y": rows})
    return y


def _in_reach(x: Array | None) -> Array | None:
    return x if x is None or not x.shape else with_rows_in_reach(x)


def softmax_scaled_masked(call: MaskedSoftmaxCall) -> Array:
    x, mask, bias = map(_in_reach, (call.scores, call.mask, call.bias))
    y: Array = call.scores.device.empty(call.scores.shape, call.scores.dtype)
    constants, params = (("LOG", False), ("MASKED", True)), (("scale", float(call.scale)),)
    over_rows("softmax", constants, params, {"x": x, "mask": mask, "bias": bias, "y": y})
    return y


def norm(is_centred: bool, call: NormCall) -> Array:
    x = _as_rows(call.x, call.invariant)
    y = x.device.empty(x.layout.shape, x.layout.dtype)
    arrays = {"x": x, "weight": _in_reach(call.weight), "bias": _in_reach(call.bias), "y": y}
    over_rows("norm", (("CENTRED", is_centred),), (("eps", float(call.eps)),), arrays)
    return y
