"""Where an array's elements lie in its buffer. All of this is host arithmetic."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ....backend_api.primitives import Shape

ITEM_BYTES = {
    "float32": 4,
    "int32": 4,
    "float16": 2,
    "bfloat16": 2,
    "uint8": 1,
    "bool": 1,
    "uint16": 2,  # How a copy sees half precision.
    "fp8": 1,  # These are how a kernel sees the uint8 codes of a quantised cache.
    "int8": 1,
    "int4": 1,  # An element is a byte, with two codes.
}


class Layout(NamedTuple):
    """Strides and the offset count elements, and are never negative."""

    shape: Shape
    strides: Shape
    offset: int
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype]

    @property
    def reach(self) -> int:
        """The bytes from the first element to the end of the last."""
        furthest = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return (max(furthest, 0) + 1) * ITEM_BYTES[self.dtype]

    @property
    def is_packed(self) -> bool:
        axes = zip(self.shape, self.strides, packed(self.shape, self.dtype).strides, strict=True)
        return 0 in self.shape or all(n == 1 or own == wanted for n, own, wanted in axes)

    @property
    def has_aligned_quads(self) -> bool:
        """Whether the last axis can be read four elements at a time."""
        *leading, last = zip(self.shape, self.strides, strict=True)
        starts = [self.offset, last[0], *(stride for n, stride in leading if n > 1)]
        return last[1] == 1 and not any(start % 4 for start in starts)

    def permuted(self, axes: Sequence[int]) -> "Layout":
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return Layout(shape, strides, self.offset, self.dtype)

    def with_last(self, axis: int) -> "Layout":
        return self.permuted([*(i for i in range(len(self.shape)) if i != axis), axis])

    def sliced(self, axis: int, span: range) -> "Layout":
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + span.start * strides[axis]
        shape[axis], strides[axis] = len(span), strides[axis] * span.step
        return Layout(tuple(shape), tuple(strides), offset, self.dtype)

    def expanded(self, shape: Shape) -> "Layout":
        own = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return Layout(shape, (0,) * (len(shape) - len(self.shape)) + (*own,), *self[2:])

    def inserted(self, axis: int, size: int) -> "Layout":
        """With a new axis, along which it is broadcast."""
        shape = (*self.shape[:axis], size, *self.shape[axis:])
        return Layout(shape, (*self.strides[:axis], 0, *self.strides[axis:]), *self[2:])

    def divided(self, axis: int, outer: int) -> "Layout":
        """With `axis` as two, the first of size `outer`."""
        inner, stride = self.shape[axis] // outer, self.strides[axis]
        shape = (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :])
        strides = (*self.strides[:axis], stride * inner, stride, *self.strides[axis + 1 :])
        return Layout(shape, strides, self.offset, self.dtype)


@lru_cache(maxsize=4096)
def packed(shape: Shape, dtype: str) -> Layout:
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Layout(shape, strides, 0, dtype)


@lru_cache(maxsize=4096)
def reshaped(x: Layout, shape: Shape) -> Layout | None:
    """The same elements in another shape, if strides can say that."""
    if x.is_packed:
        return packed(shape, x.dtype)._replace(offset=x.offset)
    (runs,) = merged([x])
    left, strides = list(zip(runs.shape, runs.strides, strict=True)), []
    size, stride = 1, 1
    for n in reversed(shape):
        if size == 1 and left:
            size, stride = left.pop()
        if size % n:
            return None
        strides.append(stride)
        size, stride = size // n, stride * n
    return Layout(shape, tuple(reversed(strides)), x.offset, x.dtype)


def merged(layouts: Sequence[Layout], keep: int = 0, rank: int = 0) -> list[Layout]:
    """Layouts of one shape with as few axes as will do, but at least `rank` before those kept.

    The last `keep` axes stay as they are, and may differ in size.
    """
    shape = layouts[0].shape
    leading = len(shape) - keep
    sizes: list[int] = []
    columns: list[Shape] = []
    for axis, n in enumerate(shape[:leading]):
        strides = tuple(x.strides[axis] for x in layouts)
        if columns and columns[-1] == tuple(stride * n for stride in strides):
            sizes[-1], columns[-1] = sizes[-1] * n, strides
        elif n != 1:
            sizes.append(n)
            columns.append(strides)
    added = max(0, rank - len(sizes))
    return [
        Layout(
            (1,) * added + (*sizes, *x.shape[leading:]),
            (0,) * added + (*(column[i] for column in columns), *x.strides[leading:]),
            x.offset,
            x.dtype,
        )
        for i, x in enumerate(layouts)
    ]


def as_bits(x: Layout) -> Layout:
    """As integers of the same width, so that one shader moves several dtypes."""
    return x._replace(dtype={1: "uint8", 2: "uint16", 4: "int32"}[ITEM_BYTES[x.dtype]])


def as_words(layouts: Sequence[Layout]) -> list[Layout]:
    """Layouts of one dtype as int32, if their last axes are whole words, or else `as_bits`."""
    per_word = 4 // ITEM_BYTES[layouts[0].dtype]
    for x in layouts:
        starts = x.offset, *x.shape[-1:], *x.strides[:-1]
        if x.strides[-1:] != (1,) or any(start % per_word for start in starts):
            return [as_bits(each) for each in layouts]
    return [
        Layout(
            (*x.shape[:-1], x.shape[-1] // per_word),
            (*(stride // per_word for stride in x.strides[:-1]), 1),
            x.offset // per_word,
            "int32",
        )
        for x in layouts
    ]
