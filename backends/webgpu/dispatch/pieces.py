"""Cuts an op into pieces that fit a device.

Each axis of an op has a letter, and an operand names its own axes, as in `einsum`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from ....backend_api import OutOfMemoryError
from .layout import Layout, merged

ALIGNMENT = 256
"""Of a binding's start: the most that WebGPU lets a device ask for."""
MAX_ITERATIONS = 30_000
"""For one invocation. Mesa 22 silently ends one after 65,535, summed over all its loops."""
MEMORY_WORK = 32
"""Moving one element takes about as long as this many multiply-adds."""


class Limits(NamedTuple):
    buffer: int  # bytes in one buffer
    binding: int  # bytes in one binding
    work: int  # multiply-adds in one dispatch, and about that in one submission
    workgroup_bytes: int
    workgroups: int  # enough to keep the device busy

    def binds(self, reach: int) -> bool:
        """Whether one binding covers this many bytes, wherever they start."""
        return reach + ALIGNMENT <= self.binding


Sizes = Mapping[str, int]
Operands = Mapping[str, tuple[Layout | None, str]]
Budget = tuple[str, Callable[[Sizes], bool]]
"""Axes to cut, the first first, until a piece's sizes pass the test."""


class Piece(NamedTuple):
    sizes: dict[str, int]
    starts: dict[str, int]
    operands: dict[str, Layout]

    def of(self, axes: str) -> tuple[int, ...]:
        return tuple(self.sizes[axis] for axis in axes)

    def count(self, axes: str) -> int:
        return math.prod(self.of(axes))


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def leading_axes(rank: int) -> str:
    """Letters for axes that need no names of their own. None is lower case."""
    return "".join(chr(0x100 + axis) for axis in range(rank))


def in_five_axes(layouts: Mapping[str, Layout]) -> tuple[Operands, str]:
    """Operands that differ in shape only on their last axis, `z`, and the letters of the rest.

    Those are merged into four, if their strides allow.
    """
    simple = merged(list(layouts.values()), keep=1, rank=4)
    *sizes, _ = simple[0].shape
    # `pieces` takes the surplus one index at a time, so let it be the shortest.
    surplus = sorted(range(len(sizes)), key=sizes.__getitem__)[:-4]
    order = [*surplus, *(axis for axis in range(len(sizes) + 1) if axis not in surplus)]
    axes = leading_axes(len(sizes))
    named = zip(layouts, simple, strict=True)
    return {name: (x.permuted(order), axes + "z") for name, x in named}, axes


def at_most(axes: str, most: int) -> Budget:
    return axes, lambda sizes: math.prod(sizes[axis] for axis in axes) <= most


def pieces(
    limits: Limits, operands: Operands, whole: str = "", budgets: Sequence[Budget] = ()
) -> Iterator[Piece]:
    """Pieces in which every operand fits one binding, in row-major order of the axes as first met.

    Axes in `whole` aren't cut, and may differ in size between operands. An operand of more than
    five axes has its first ones taken one index at a time, since a shader sees five.
    """
    given = {name: (x, axes) for name, (x, axes) in operands.items() if x is not None}
    full = {
        a: n for x, axes in reversed(given.values()) for a, n in zip(axes, x.shape, strict=True)
    }
    order = list(dict.fromkeys(axis for _, axes in given.values() for axis in axes))
    most = {**full, **{axis: 1 for _, axes in given.values() for axis in axes[:-5]}}

    for name, (x, axes) in given.items():
        while True:
            shape = [n if a in whole else most[a] for a, n in zip(axes, x.shape, strict=True)]
            if limits.binds(x._replace(shape=tuple(shape)).reach):
                break
            spans = zip(axes, shape, x.strides, strict=True)
            reach, axis = max(((n - 1) * apart * (a not in whole), a) for a, n, apart in spans)
            if reach <= 0:
                raise OutOfMemoryError(
                    f"one row of {name} spans more than a binding's {limits.binding} bytes"
                )
            most[axis] = ceil_div(most[axis], 2)
    for axes, passes in budgets:
        for axis in axes:
            while most[axis] > 1 and not passes(most):
                most[axis] = ceil_div(most[axis], 2)

    for corner in product(*(range(0, full[axis] or 1, most[axis] or 1) for axis in order)):
        starts = dict(zip(order, corner, strict=True))
        sizes = {axis: min(most[axis], full[axis] - starts[axis]) for axis in order}
        parts = {}
        for name, (x, axes) in given.items():
            for index, axis in enumerate(axes):
                if sizes[axis] != full[axis]:
                    x = x.sliced(index, range(starts[axis], starts[axis] + sizes[axis]))
            parts[name] = Layout(x.shape[-5:], x.strides[-5:], x.offset, x.dtype)
        yield Piece(sizes, starts, parts)
