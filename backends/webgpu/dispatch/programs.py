"""An op's program: its dispatches, each with a shader and that shader's parameters.

A program depends only on layouts and options, never on buffers, so it is made once and run often.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from .layout import ITEM_BYTES, Layout
from .pieces import ALIGNMENT, MEMORY_WORK, Limits, Piece, ceil_div
from .wgsl import Constant, Shader, shader

GRID_SIDE = 65_535
THREADS = 256
"""In a workgroup, unless a kernel says otherwise."""
STAGE_DISPATCHES = 64

_LOOSE_DTYPES = {
    "float32": 1,
    "float16": 2,
    "bfloat16": 3,
    "fp8": 4,
    "int8": 5,
    "bool": 6,
    "int4": 7,
}
"""As in `shaders/common.wgsl`."""
_ABSENT = Layout((), (), 0, "float32")


class Dispatch(NamedTuple):
    shader: Shader
    params: bytes  # padded to `ALIGNMENT`
    windows: tuple[tuple[str | None, int], ...]  # each binding's operand, if any, and first byte
    grid: tuple[int, int]
    work: int


class Stage:
    """Dispatches that go into one batch together. Most programs have one stage."""

    __slots__ = ("bindings", "dispatches", "operands_of", "tables", "work")

    def __init__(self, dispatches: Sequence[Dispatch]) -> None:
        self.dispatches = tuple(dispatches)
        self.work = sum(each.work for each in dispatches)
        kinds = {
            name: kind
            for each in dispatches
            for (name, _), kind in zip(each.windows, each.shader.kinds, strict=True)
            if name
        }
        # The first is repeated, since a getter of one item gives no tuple.
        self.operands_of = itemgetter(*kinds, next(iter(kinds)))
        self.tables = tuple(name for name, kind in kinds.items() if kind == "table")
        self.bindings = repr([(each.shader.kinds, each.windows) for each in dispatches])
        """Equal for stages that can share bind groups. A string keeps its hash."""


Program = tuple[Stage, ...]


def program_of(limits: Limits, dispatches: Iterable[Dispatch]) -> Program:
    stages: list[list[Dispatch]] = []
    work = 0
    for each in dispatches:
        if not stages or len(stages[-1]) == STAGE_DISPATCHES or work + each.work > limits.work:
            stages.append([])
            work = 0
        stages[-1].append(each)
        work += each.work
    return tuple(map(Stage, stages))


def dispatch(
    limits: Limits,
    name: str,
    operands: Mapping[str, Layout],
    groups: int,
    work: int,
    constants: Mapping[str, Constant] | None = None,
    **params: Any,
) -> Dispatch:
    """A dispatch of `groups` workgroups of the shader `name`. Each operand must fit a binding."""
    dtypes = tuple((operand, x.dtype) for operand, x in operands.items())
    chosen = shader(name, dtypes, tuple({"THREADS": THREADS, **(constants or {})}.items()))
    params.update(groups=groups, zero=0)
    starts = []
    for operand in chosen.operands:
        x = operands.get(operand, _ABSENT)
        first = x.offset * ITEM_BYTES[x.dtype]
        # From the buffer's start where that reaches, so that all its views share a bind group.
        start = 0 if first + x.reach <= limits.binding else first - first % ALIGNMENT
        strides = [stride * (n > 1) for n, stride in zip(x.shape, x.strides, strict=True)] + [0] * 5
        starts.append(start)
        params[f"{operand}_offset"] = (first - start) // ITEM_BYTES[x.dtype]
        params[f"{operand}_strides"] = tuple(strides[:4])
        params[f"{operand}_last_stride"] = strides[4]
        params[f"{operand}_dtype"] = _LOOSE_DTYPES.get(x.dtype, 0) if operand in operands else 0
    values = [n for field in chosen.params for n in _numbers(params[field])]
    data = chosen.packer.pack(*values)
    rows = ceil_div(groups, GRID_SIDE)
    grid = ceil_div(groups, rows), rows
    windows = zip(chosen.operands, starts, strict=True)
    bound = tuple((operand if operand in operands else None, start) for operand, start in windows)
    return Dispatch(chosen, data + bytes(-len(data) % ALIGNMENT), bound, grid, work)


def dispatch_per_element(
    limits: Limits,
    name: str,
    piece: Piece,
    shape: Sequence[int],
    work_each: int = MEMORY_WORK,
    constants: Mapping[str, Constant] | None = None,
    **params: Any,
) -> Dispatch:
    """A dispatch with one thread for each index of `shape`."""
    count = math.prod(shape)
    groups, work = ceil_div(count, THREADS), count * work_each
    params.update(shape=tuple(shape), count=count)
    return dispatch(limits, name, piece.operands, groups, work, constants, **params)


def _numbers(value: Any) -> tuple[Any, ...]:
    if isinstance(value, float):
        with np.errstate(over="ignore"):  # `struct` would refuse what rounds to infinity.
            return (np.float32(value),)
    return value if isinstance(value, tuple) else (value,)
