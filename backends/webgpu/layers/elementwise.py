"""Ops that compute or move each element on its own."""

from functools import lru_cache

import numpy as np

from ....backend_api.primitives import Shape
from ..device.array import Array, layout_of
from ..dispatch.layout import ITEM_BYTES, Layout, as_bits, as_words, merged, packed, reshaped
from ..dispatch.pieces import MEMORY_WORK, Limits, at_most, ceil_div, in_five_axes, pieces
from ..dispatch.programs import THREADS, Program, dispatch, dispatch_per_element, program_of


def _program(
    limits: Limits,
    function: str,
    inputs: tuple[Layout, ...],
    y: Layout,
    parameter: float = 0.0,
    end: int = -1,
) -> Program:
    """`end` is the element at which y's array ends, so that the rest of its word is free."""
    if not y.size:
        return ()
    given = {**dict(zip("abc", inputs, strict=False)), "y": y}
    rank, per_word = len(y.shape), 4 // ITEM_BYTES[y.dtype]
    operands, axes = in_five_axes(
        {name: x.expanded(y.shape).inserted(rank, 1) for name, x in given.items()}
    )
    on_floats = function.endswith("_of")
    dispatches = []
    for piece in pieces(limits, operands, budgets=[at_most(axes, limits.work // MEMORY_WORK)]):
        part, count = piece.operands["y"], piece.count(axes)
        stop = part.offset + count
        whole_words = (
            per_word > 1
            and part.is_packed
            and part.offset % per_word == 0
            and (stop % per_word == 0 or stop == end)
        )
        per_thread = per_word if whole_words else 1
        constants: dict[str, bool | int | str] = {
            "function": function,
            "ON_FLOATS": on_floats,
            "UNARY": len(inputs) == 1 and not on_floats,
            "BINARY": len(inputs) == 2,
            "TERNARY": len(inputs) == 3,
            "FLAT": count == part.shape[3],
            "WHOLE_WORDS": whole_words,
            "PER_THREAD": per_thread,
        }
        groups, work = ceil_div(count, THREADS * per_thread), count * MEMORY_WORK
        params = {"shape": part.shape[:4], "count": count, "parameter": parameter}
        dispatches.append(
            dispatch(limits, "elementwise", piece.operands, groups, work, constants, **params)
        )
    return program_of(limits, dispatches)


@lru_cache(maxsize=4096)
def _applied(
    limits: Limits, function: str, dtype: str, parameter: float, *inputs: Layout
) -> tuple[Shape, Program]:
    y = packed(np.broadcast_shapes(*(x.shape for x in inputs)), dtype)
    if y.nbytes > limits.buffer:
        return y.shape, ()  # It will be refused, and cutting it up could take for ever.
    if function == "choose":
        inputs, y = tuple(map(as_bits, inputs)), as_bits(y)
    return y.shape, _program(limits, function, inputs, y, parameter, y.size)


def apply(function: str, dtype: str, *inputs: Array, parameter: float = 0.0) -> Array:
    """`function` is in `shaders/operators.wgsl`, or else is of one float and ends in `_of`."""
    device = inputs[0].device
    shape, program = _applied(device.limits, function, dtype, parameter, *map(layout_of, inputs))
    y = device.empty(shape, dtype)
    device.run(program, dict(zip("yabc", (y, *inputs), strict=False)))
    return y


@lru_cache(maxsize=4096)
def _copied(limits: Limits, x: Layout, y: Layout, end: int) -> Program:
    x, y = as_words(merged([x.expanded(y.shape), y]))
    return _program(limits, "copy", (x,), y, end=end)


def copy_into(y: Array, place: Layout, x: Array) -> None:
    """Broadcasts `x` into `place`, a view of the new array `y`."""
    y.device.run(_copied(y.device.limits, x.layout, place, y.layout.size), {"a": x, "y": y})


def copy(x: Array, shape: Shape | None = None) -> Array:
    """A new packed array, broadcast to `shape`."""
    y = x.device.empty(x.shape if shape is None else shape, x.dtype)
    copy_into(y, y.layout, x)
    return y


def contiguous(x: Array) -> Array:
    return x if x.layout.is_packed else copy(x)


def reshape(x: Array, shape: Shape) -> Array:
    layout = reshaped(x.layout, shape)
    return copy(x).view(packed(shape, x.dtype)) if layout is None else x.view(layout)


def with_rows_in_reach(x: Array) -> Array:
    """`x`, packed if the strides of its last axis would take a row past one binding."""
    shape, strides, _, dtype = x.layout
    if strides[-1] == 1 or x.device.limits.binds(shape[-1] * strides[-1] * ITEM_BYTES[dtype]):
        return x
    return contiguous(x)


@lru_cache(maxsize=1024)
def _indexed(
    limits: Limits, whole: Layout, indices: Layout, part: Layout, axis: int, is_put: bool
) -> Program:
    if not part.size:
        return ()
    rank = len(part.shape)
    whole, part = as_words([whole, part]) if axis < rank - 1 else map(as_bits, (whole, part))
    entries = whole.shape[axis]
    whole = whole.with_last(axis).inserted(axis, part.shape[axis])
    strides = tuple(indices.strides[0] * (i == axis) for i in range(rank + 1))
    indices = indices._replace(shape=whole.shape, strides=strides)
    part = part.inserted(rank, entries)
    x, y = (part, whole) if is_put else (whole, part)
    operands, axes = in_five_axes({"x": x, "indices": indices, "y": y})
    dispatches = (
        dispatch_per_element(
            limits,
            "indexed",
            piece,
            piece.of(axes[-4:]),
            first=piece.starts["z"],
            entries=piece.sizes["z"],
        )
        for piece in pieces(limits, operands, budgets=[at_most(axes, limits.work // MEMORY_WORK)])
    )
    return program_of(limits, dispatches)


def take(x: Array, indices: Array, axis: int) -> Array:
    device = x.device
    y = device.empty((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    program = _indexed(device.limits, x.layout, indices.layout, y.layout, axis, False)
    device.run(program, {"x": x, "indices": indices, "y": y})
    return y


def put(y: Array, indices: Array, values: Array, axis: int) -> Array:
    # A constant or a broadcast shares its elements, and a dispatch can't read what it writes.
    if y.layout.size == 1 or not y.layout.is_packed or y.memory in (values.memory, indices.memory):
        y = copy(y)
    program = _indexed(y.device.limits, y.layout, indices.layout, values.layout, axis, True)
    y.device.run(program, {"x": values, "indices": indices, "y": y})
    return y


def generate(y: Array, seed: int | None = None) -> Array:
    """Fills the new array `y` with each element's index, or with the noise of a 64-bit seed."""
    limits, size = y.device.limits, y.layout.size
    flat = {"y": (packed((size,), y.dtype), "n")}
    dispatches = (
        dispatch_per_element(
            limits,
            "generate",
            piece,
            piece.of("n"),
            constants={"NOISE": seed is not None},
            seed=divmod(seed or 0, 2**32)[::-1],
            first=divmod(piece.starts["n"], 2**32)[::-1],
        )
        for piece in pieces(limits, flat, budgets=[at_most("n", limits.work // MEMORY_WORK)])
        if size
    )
    program = program_of(limits, dispatches)
    y.device.run(program, {"y": y})
    return y
