"""The half of `TensorOps` that makes arrays and moves their entries."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backend_api.checks import arrays, tensors, values
from ...backend_api.errors import ArgumentError, ArgumentTypeError
from ...backend_api.primitives import AllPrimitives, Array, Shape
from ...backend_api.protocols import TensorOps
from ...fallback import host
from ...fallback.expr import Expr
from ..binders import Work, generic
from ..stand_ins import peeked, real
from .base import Methods


@generic("reshape")
def _reshape(p: AllPrimitives, x: Any, shape: Any) -> Work:
    own, _ = arrays.array(p, "x", x, p.dtypes)
    count, wanted = math.prod(own), values.integers("shape", shape, -1)
    known = math.prod(size for size in wanted if size != -1)
    sizes = tuple(count // known if size == -1 and known else size for size in wanted)
    if wanted.count(-1) > 1 or -1 in sizes or math.prod(sizes) != count:
        raise ArgumentError(
            f"shape is {wanted}, but x has shape {own}; "
            f"the sizes must multiply to {count}, with at most one left to infer as -1"
        )
    arrays.allocatable(sizes)
    return lambda x: p.reshape(x, sizes)


@generic("permute")
def _permute(p: AllPrimitives, x: Any, axes: Any) -> Work:
    rank = len(arrays.array(p, "x", x, p.dtypes)[0])
    order = values.axes("axes", axes, rank)
    if len(order) != rank:
        raise ArgumentError(f"axes is {order}; it must name all {rank} axes of x")
    return lambda x: p.permute(x, order)


@generic("transpose")
def _transpose(p: AllPrimitives, x: Any, axis0: Any, axis1: Any) -> Work:
    rank = len(arrays.array(p, "x", x, p.dtypes)[0])
    a, b = values.axis("axis0", axis0, rank), values.axis("axis1", axis1, rank)
    return _permute(p, x, [{a: b, b: a}.get(axis, axis) for axis in range(rank)])


@generic("slice")
def _slice(p: AllPrimitives, x: Any, axis: Any, start: Any, stop: Any, step: Any) -> Work:
    shape, _ = arrays.array(p, "x", x, p.dtypes)
    axis = values.axis("axis", axis, len(shape))
    start = None if start is None else values.integer("start", start)
    stop = None if stop is None else values.integer("stop", stop)
    step = min(values.integer("step", step, 1), shape[axis] + 1)
    start, stop, _ = slice(start, stop).indices(shape[axis])
    return lambda x: p.slice(x, axis, start, max(start, stop), step)


@generic("expand")
def _expand(p: AllPrimitives, x: Any, shape: Any) -> Work:
    own, wanted = arrays.array(p, "x", x, p.dtypes)[0], values.integers("shape", shape, -1)
    added = len(wanted) - len(own)
    sizes = tuple(own[i - added] if n == -1 and i >= added else n for i, n in enumerate(wanted))
    if -1 in sizes:
        raise ArgumentError(f"shape is {wanted}; -1 can only keep a size that x {own} has")
    arrays.expect_broadcast("x", own, sizes)
    arrays.allocatable(sizes)
    return lambda x: p.expand(x, sizes)


@generic("concat")
def _concat(p: AllPrimitives, *parts_and_axis: Any) -> Work:
    axis = tensors.concat_axis(p, parts_and_axis[:-1], parts_and_axis[-1])
    return lambda *parts: p.concat([*parts], axis)


@generic("take")
def take(p: AllPrimitives, indices: tuple[Any], x: Any, axis: Any) -> Work:
    """The indices come in a tuple, which keeps them out of the signature."""
    shape, _ = arrays.array(p, "x", x, p.dtypes)
    axis = values.axis("axis", axis, len(shape))
    arrays.indices(p, "indices", indices[0], shape[axis])

    def work(indices: tuple[Any], x: Any) -> Any:
        chosen = arrays.indices(p, "indices", indices[0], shape[axis])
        taken = p.take(x, p.from_numpy(chosen.astype(np.int32).ravel()), axis)
        return p.reshape(taken, (*shape[:axis], *chosen.shape, *shape[axis + 1 :]))

    return work


@generic("cast")
def _cast(p: AllPrimitives, x: Any, dtype: Any) -> Work:
    own, name = arrays.array(p, "x", x, p.dtypes)[1], arrays.supported_dtype(p, dtype)
    return lambda x: x if own == name else p.cast(x, name)


@generic("asarray")
def _asarray(p: AllPrimitives, x: Any, dtype: Any) -> Work:
    name = None if dtype is None else arrays.supported_dtype(p, dtype)

    def work(x: Any) -> Any:
        if not p.owns(x) or isinstance(x, np.ndarray):
            return host.upload(p, x, name)
        own = arrays.array(p, "x", x, p.dtypes)[1]
        # Another library's array, as CuPy's are on cuda, is always converted.
        is_ready = isinstance(x, p.array_type) and name in (None, own)
        return x if is_ready else p.cast(x, name or own)

    return work


@generic("contiguous", "synchronize")
def _any_array(p: AllPrimitives, x: Any, op: str) -> Work:
    arrays.array(p, "x", x, p.dtypes)
    primitive: Work = getattr(p, op)
    return primitive


@generic("full")
def _full(p: AllPrimitives, shape: Any, value: Any, dtype: Any) -> Work:
    sizes = arrays.allocatable(values.integers("shape", shape, 0))
    name = arrays.supported_dtype(p, dtype)
    return partial(p.full, sizes, values.element("value", value, name), name)


@generic("arange")
def _arange(p: AllPrimitives, *bounds: Any) -> Work:
    start, stop, step = (
        values.integer(name, value, -(2**31), 2**31 - 1)
        for name, value in zip(("start", "stop", "step"), bounds, strict=True)
    )
    if step == 0:
        raise ArgumentError("step is 0; it must be positive or negative")
    count = values.integer("the count", len(range(start, stop, step)), high=2**31 - 1)
    return lambda: (Expr(p, p.arange(count)) * step + start).data


class LayoutMethods(Methods[Array], TensorOps[Array]):
    def asarray(self, x: Any, dtype: object = None) -> Array:
        return self._call("asarray", (x,), (dtype,))

    def from_numpy(self, x: NDArray[Any]) -> Array:
        if not isinstance(peeked(x), np.ndarray | np.generic):
            raise ArgumentTypeError(
                f"x is {values.describe(x)}; give a NumPy array, or use asarray"
            )
        return self.asarray(x)

    def to_numpy(self, x: Array) -> NDArray[Any]:
        self.shape(real(x))
        return self._dispatcher.execute("to_numpy", self._p.to_numpy, x)

    def dtype_of(self, x: Array) -> str:
        return arrays.array(self._p, "x", peeked(x), self._p.dtypes)[1]

    def shape(self, x: Array) -> Shape:
        return arrays.array(self._p, "x", peeked(x), self._p.dtypes)[0]

    def numel(self, x: Array) -> int:
        return math.prod(self.shape(x))

    def strides(self, x: Array) -> Shape:
        self.shape(real(x))
        return self._p.strides(x)

    def is_contiguous(self, x: Array) -> bool:
        shape = self.shape(real(x))
        return 0 in shape or all(
            shape[axis] == 1 or stride == math.prod(shape[axis + 1 :])
            for axis, stride in enumerate(self._p.strides(x))
        )

    def contiguous(self, x: Array) -> Array:
        return self._call("contiguous", (x,), ("contiguous",))

    def cast(self, x: Array, dtype: object) -> Array:
        return self._call("cast", (x,), (dtype,))

    def synchronize(self, x: Array) -> None:
        self._call("synchronize", (x,), ("synchronize",))

    def full(self, shape: int | Sequence[int], value: float, dtype: object = "float32") -> Array:
        return self._call("full", (), (shape, value, dtype))

    def arange(self, start: int, stop: int | None = None, step: int = 1) -> Array:
        return self._call("arange", (), (0, start, step) if stop is None else (start, stop, step))

    def reshape(self, x: Array, shape: int | Sequence[int]) -> Array:
        return self._call("reshape", (x,), (shape,))

    def permute(self, x: Array, axes: Sequence[int]) -> Array:
        return self._call("permute", (x,), (axes,))

    def transpose(self, x: Array, axis0: int = -2, axis1: int = -1) -> Array:
        return self._call("transpose", (x,), (axis0, axis1))

    def expand(self, x: Array, shape: Sequence[int]) -> Array:
        return self._call("expand", (x,), (shape,))

    def slice(
        self, x: Array, axis: int, start: int | None = None, stop: int | None = None, step: int = 1
    ) -> Array:
        return self._call("slice", (x,), (axis, start, stop, step))

    def concat(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        if not isinstance(real(arrays), list | tuple):
            raise ArgumentTypeError(
                f"arrays is {values.describe(arrays)}; it must be a list or tuple"
            )
        return self._call("concat", (*arrays,), (axis,))

    def take(self, x: Array, indices: Any, axis: int = 0) -> Array:
        return self._call("take", ((indices,), x), (axis,))
