"""The half of `TensorOps` that makes arrays and moves their entries."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backend_api.checks import arrays, tensors, values
from ...backend_api.errors import ArgumentError, ArgumentTypeError
from ...backend_api.primitives import AllPrimitives, Array, Shape
from ...backend_api.protocols import TensorOps
from ...fallback import host
from ...fallback.expr import Expr
from .base import Methods, Work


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


def _permute(p: AllPrimitives, x: Any, axes: Any) -> Work:
    rank = len(arrays.array(p, "x", x, p.dtypes)[0])
    order = values.axes("axes", axes, rank)
    if len(order) != rank:
        raise ArgumentError(f"axes is {order}; it must name all {rank} axes of x")
    return lambda x: p.permute(x, order)


def _transpose(p: AllPrimitives, x: Any, axis0: Any, axis1: Any) -> Work:
    rank = len(arrays.array(p, "x", x, p.dtypes)[0])
    a, b = values.axis("axis0", axis0, rank), values.axis("axis1", axis1, rank)
    return _permute(p, x, [{a: b, b: a}.get(axis, axis) for axis in range(rank)])


def _slice(p: AllPrimitives, x: Any, axis: Any, start: Any, stop: Any, step: Any) -> Work:
    shape, _ = arrays.array(p, "x", x, p.dtypes)
    axis = values.axis("axis", axis, len(shape))
    start = None if start is None else values.integer("start", start)
    stop = None if stop is None else values.integer("stop", stop)
    step = min(values.integer("step", step, 1), shape[axis] + 1)
    start, stop, _ = slice(start, stop).indices(shape[axis])
    return lambda x: p.slice(x, axis, start, max(start, stop), step)


class LayoutMethods(Methods[Array], TensorOps[Array]):
    def asarray(self, x: Any, dtype: object = None) -> Array:
        p = self._p
        name = None if dtype is None else arrays.supported_dtype(p, dtype)
        if p.owns(x) and not isinstance(x, np.ndarray):
            if not isinstance(x, p.array_type):  # Another library's, as CuPy's are on cuda.
                x = p.cast(x, p.dtype_of(x))
            return self.cast(x, name or p.dtype_of(x))
        return self._run_generic("asarray", host.upload, p, x, name)

    def from_numpy(self, x: NDArray[Any]) -> Array:
        if not isinstance(x, np.ndarray | np.generic):
            raise ArgumentTypeError(
                f"x is {values.describe(x)}; give a NumPy array, or use asarray"
            )
        return self.asarray(x)

    def to_numpy(self, x: Array) -> NDArray[Any]:
        self.shape(x)
        return self._run_other("to_numpy", self._p.to_numpy, x)

    def dtype_of(self, x: Array) -> str:
        return arrays.array(self._p, "x", x, self._p.dtypes)[1]

    def shape(self, x: Array) -> Shape:
        return arrays.array(self._p, "x", x, self._p.dtypes)[0]

    def numel(self, x: Array) -> int:
        return math.prod(self.shape(x))

    def strides(self, x: Array) -> Shape:
        self.shape(x)
        return self._p.strides(x)

    def is_contiguous(self, x: Array) -> bool:
        shape = self.shape(x)
        return 0 in shape or all(
            shape[axis] == 1 or stride == math.prod(shape[axis + 1 :])
            for axis, stride in enumerate(self._p.strides(x))
        )

    def contiguous(self, x: Array) -> Array:
        self.shape(x)
        return self._run_generic("contiguous", self._p.contiguous, x)

    def cast(self, x: Array, dtype: object) -> Array:
        self.shape(x)
        name = arrays.supported_dtype(self._p, dtype)
        return self._run_generic("cast", lambda: Expr(self._p, x).cast(name).data)

    def synchronize(self, x: Array) -> None:
        self.shape(x)
        self._run_other("synchronize", self._p.synchronize, x)

    def full(self, shape: int | Sequence[int], value: float, dtype: object = "float32") -> Array:
        sizes = arrays.allocatable(values.integers("shape", shape, 0))
        name = arrays.supported_dtype(self._p, dtype)
        value = values.element("value", value, name)
        return self._run_generic("full", self._p.full, sizes, value, name)

    def arange(self, start: int, stop: int | None = None, step: int = 1) -> Array:
        start, stop = (0, start) if stop is None else (start, stop)
        start, stop, step = (
            values.integer(name, value, -(2**31), 2**31 - 1)
            for name, value in (("start", start), ("stop", stop), ("step", step))
        )
        if step == 0:
            raise ArgumentError("step is 0; it must be positive or negative")
        count = values.integer("the count", len(range(start, stop, step)), high=2**31 - 1)
        p = self._p
        return self._run_generic("arange", lambda: (Expr(p, p.arange(count)) * step + start).data)

    def reshape(self, x: Array, shape: int | Sequence[int]) -> Array:
        return self._call_generic("reshape", _reshape, (x,), (shape,))

    def permute(self, x: Array, axes: Sequence[int]) -> Array:
        return self._call_generic("permute", _permute, (x,), (axes,))

    def transpose(self, x: Array, axis0: int = -2, axis1: int = -1) -> Array:
        return self._call_generic("transpose", _transpose, (x,), (axis0, axis1))

    def expand(self, x: Array, shape: Sequence[int]) -> Array:
        own, wanted = self.shape(x), values.integers("shape", shape, -1)
        added = len(wanted) - len(own)
        sizes = tuple(own[i - added] if n == -1 and i >= added else n for i, n in enumerate(wanted))
        if -1 in sizes:
            raise ArgumentError(f"shape is {wanted}; -1 can only keep a size that x {own} has")
        arrays.expect_broadcast("x", own, sizes)
        return self._run_generic("expand", self._p.expand, x, arrays.allocatable(sizes))

    def slice(
        self, x: Array, axis: int, start: int | None = None, stop: int | None = None, step: int = 1
    ) -> Array:
        return self._call_generic("slice", _slice, (x,), (axis, start, stop, step))

    def concat(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        axis = tensors.concat_axis(self._p, arrays, axis)
        return self._run_generic("concat", self._p.concat, list(arrays), axis)

    def take(self, x: Array, indices: Any, axis: int = 0) -> Array:
        shape = self.shape(x)
        axis = values.axis("axis", axis, len(shape))
        chosen = arrays.indices(self._p, "indices", indices, shape[axis])
        result = (*shape[:axis], *chosen.shape, *shape[axis + 1 :])
        return self._run_generic(
            "take", lambda: Expr(self._p, x).take(chosen.ravel(), axis).reshape(*result).data
        )
