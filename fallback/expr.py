"""Operators over the primitives, so that the fallback's formulas read as formulas."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..backend_api.dtypes import FLOAT32_MAX, HALVES
from ..backend_api.primitives import AllPrimitives, Shape

Operand: TypeAlias = "Expr | float"


class Expr:
    """A backend's array. Each operator is one primitive; a number takes the array's dtype."""

    __slots__ = ("data", "p")

    def __init__(self, p: AllPrimitives, data: Any) -> None:
        self.p = p
        self.data = data

    @property
    def shape(self) -> Shape:
        return self.p.shape(self.data)

    @property
    def dtype(self) -> str:
        return self.p.dtype_of(self.data)

    def wrap(self, data: Any) -> "Expr":
        return Expr(self.p, data)

    def full(self, shape: Shape, value: float) -> "Expr":
        """A constant of this dtype."""
        return Expr(self.p, self.p.full(shape, value, self.dtype))

    def arange(self, count: int) -> "Expr":
        return Expr(self.p, self.p.arange(count))

    def operand(self, other: Operand) -> Any:
        return other.data if isinstance(other, Expr) else self.p.full((), other, self.dtype)

    def __add__(self, other: Operand) -> "Expr":
        return Expr(self.p, self.p.add(self.data, self.operand(other)))

    def __sub__(self, other: Operand) -> "Expr":
        return Expr(self.p, self.p.sub(self.data, self.operand(other)))

    def __rsub__(self, other: float) -> "Expr":
        return Expr(self.p, self.p.sub(self.operand(other), self.data))

    def __mul__(self, other: Operand) -> "Expr":
        return Expr(self.p, self.p.mul(self.data, self.operand(other)))

    def __truediv__(self, other: Operand) -> "Expr":
        return Expr(self.p, self.p.div(self.data, self.operand(other)))

    def __matmul__(self, other: "Expr") -> "Expr":
        return Expr(self.p, self.p.matmul(self.data, other.data))

    def __lt__(self, other: Operand) -> "Expr":
        return Expr(self.p, self.p.less(self.data, self.operand(other)))

    def __gt__(self, other: Operand) -> "Expr":
        return Expr(self.p, self.p.less(self.operand(other), self.data))

    def __neg__(self) -> "Expr":
        return self * -1

    def __abs__(self) -> "Expr":
        return self.maximum(-self)

    def equals(self, other: Operand) -> "Expr":
        return Expr(self.p, self.p.equal(self.data, self.operand(other)))

    def maximum(self, other: Operand) -> "Expr":
        return Expr(self.p, self.p.maximum(self.data, self.operand(other)))

    def where(self, condition: "Expr", otherwise: Operand) -> "Expr":
        """This where `condition` holds, and `otherwise` elsewhere."""
        return Expr(self.p, self.p.where(condition.data, self.data, self.operand(otherwise)))

    def fill(self, condition: "Expr", value: Operand) -> "Expr":
        """`value` where `condition` holds, and this elsewhere."""
        return Expr(self.p, self.p.where(condition.data, self.operand(value), self.data))

    def exp(self) -> "Expr":
        return Expr(self.p, self.p.exp(self.data))

    def expm1(self) -> "Expr":
        return Expr(self.p, self.p.expm1(self.data))

    def log(self) -> "Expr":
        return Expr(self.p, self.p.log(self.data))

    def log1p(self) -> "Expr":
        return Expr(self.p, self.p.log1p(self.data))

    def sqrt(self) -> "Expr":
        return Expr(self.p, self.p.sqrt(self.data))

    def tanh(self) -> "Expr":
        return Expr(self.p, self.p.tanh(self.data))

    def sum(self, axis: int) -> "Expr":
        return Expr(self.p, self.p.sum(self.data, self._axis(axis)))

    def mean(self, axis: int) -> "Expr":
        return self.sum(axis) / self.shape[axis]

    def max(self, axis: int) -> "Expr":
        return Expr(self.p, self.p.max(self.data, self._axis(axis)))

    def cast(self, dtype: str) -> "Expr":
        return self if self.dtype == dtype else Expr(self.p, self.p.cast(self.data, dtype))

    def widened(self) -> "Expr":
        """Half precision as float32; anything else as it is."""
        return self.cast("float32") if self.dtype in HALVES else self

    def saturated(self, dtype: str) -> "Expr":
        """Cast to a working dtype. Finite values stay finite: -inf would hide a key."""
        if self.dtype != "float64" or dtype == "float64":
            return self.cast(dtype)
        bounded = self.maximum(-FLOAT32_MAX).fill(self > FLOAT32_MAX, FLOAT32_MAX)
        return bounded.where(abs(self) < np.inf, self).cast(dtype)

    def reshape(self, *shape: int) -> "Expr":
        return Expr(self.p, self.p.reshape(self.data, shape))

    def permute(self, *axes: int) -> "Expr":
        return Expr(self.p, self.p.permute(self.data, axes))

    def swap(self, axis0: int = -2, axis1: int = -1) -> "Expr":
        order = list(range(len(self.shape)))
        order[axis0], order[axis1] = order[axis1], order[axis0]
        return self.permute(*order)

    def slice(self, axis: int, span: range) -> "Expr":
        axis = self._axis(axis)
        if len(span) == self.shape[axis]:
            return self
        return Expr(self.p, self.p.slice(self.data, axis, span.start, span.stop, span.step))

    def take(self, indices: NDArray[Any], axis: int) -> "Expr":
        """`indices` is on the host, and 1-d."""
        return Expr(self.p, self.p.take(self.data, self._upload(indices), axis))

    def put(self, indices: NDArray[Any], values: "Expr", axis: int) -> "Expr":
        """Consumes this array."""
        return Expr(self.p, self.p.put(self.data, self._upload(indices), values.data, axis))

    def _upload(self, indices: NDArray[Any]) -> Any:
        return self.p.from_numpy(indices.astype(np.int32, copy=False))

    def _axis(self, axis: int) -> int:
        return axis if axis >= 0 else axis + len(self.shape)


def concat(parts: Sequence[Expr], axis: int) -> Expr:
    first = parts[0]
    return first if len(parts) == 1 else first.wrap(first.p.concat([x.data for x in parts], axis))


def padded(x: Expr, axis: int, before: int, after: int, fill: float) -> Expr:
    def border(width: int) -> list[Expr]:
        return [x.full((*x.shape[:axis], width, *x.shape[axis + 1 :]), fill)] if width else []

    return concat([*border(before), x, *border(after)], axis)
