"""The half of `TensorOps` that computes."""

import math
from functools import partial
from typing import Any

from ...backend_api.checks import arrays, tensors, values
from ...backend_api.dtypes import DTYPES, FLOATS, HALVES, NUMBERS
from ...backend_api.errors import ArgumentError
from ...backend_api.primitives import AllPrimitives, Array
from ...backend_api.protocols import TensorOps
from ...backend_api.protocols.tensor import Axes
from ...fallback.expr import Expr
from ..binders import Work, generic
from ..stand_ins import peeked, real
from .base import Methods

_OPERAND_DTYPES = {
    **dict.fromkeys(("add", "sub", "mul", "maximum", "less"), NUMBERS),
    "div": FLOATS,
    "equal": DTYPES,
}
_REDUCTIONS = {"sum": (DTYPES, Expr.sum), "mean": (FLOATS, Expr.mean), "max": (NUMBERS, Expr.max)}


def _unary(op: str, p: AllPrimitives, x: Any) -> Work:
    arrays.array(p, "x", x)
    primitive: Work = getattr(p, op)
    return primitive


def _binary(op: str, p: AllPrimitives, a: Any, b: Any) -> Work:
    sides, shapes, dtype = tensors.operands(p, set(_OPERAND_DTYPES[op]) & set(p.dtypes), a=a, b=b)
    arrays.broadcast(**shapes)
    primitive: Work = getattr(p, op)
    if len(shapes) == 2:
        return primitive
    number_is_first = "a" not in shapes
    number = sides[0 if number_is_first else 1]
    # In float16, a number such as 1e-8 would be 0, and 1e5 infinite.
    if dtype in HALVES and op not in ("less", "equal"):
        return lambda a, b: p.with_number(op, b if number_is_first else a, number, number_is_first)

    def with_number(a: Any, b: Any) -> Any:
        scalar = p.full((), number, dtype)
        return primitive(scalar, b) if number_is_first else primitive(a, scalar)

    return with_number


def _reduction(op: str, p: AllPrimitives, x: Any, axis: Any, keepdims: Any) -> Work:
    dtypes, reduce = _REDUCTIONS[op]
    shape, dtype = arrays.array(p, "x", x, set(dtypes) & set(p.dtypes))
    axes, result = tensors.reduction(op, shape, axis, keepdims)
    if op == "sum" and dtype not in FLOATS:
        dtype = "int64" if "int64" in p.dtypes else "int32"

    def work(x: Any) -> Any:
        y = Expr(p, x).cast(dtype).widened()
        for each in sorted(axes, reverse=True):
            y = reduce(y, each)
        return y.reshape(*result).cast(dtype).data

    return work


for _ops, _check in (
    (("exp", "expm1", "log", "log1p", "sqrt", "tanh", "sin", "cos", "erfc"), _unary),
    (_OPERAND_DTYPES, _binary),
    (_REDUCTIONS, _reduction),
):
    for _op in _ops:
        generic(_op)(partial(_check, _op))


@generic("where")
def _where(p: AllPrimitives, condition: Any, a: Any, b: Any) -> Work:
    shape, _ = arrays.array(p, "condition", condition, ("bool",))
    sides, shapes, dtype = tensors.operands(p, p.dtypes, a=a, b=b)
    arrays.broadcast(condition=shape, **shapes)
    first, second = (None if name in shapes else x for name, x in zip("ab", sides, strict=True))
    return lambda condition, a, b: p.where(
        condition,
        a if first is None else p.full((), first, dtype),
        b if second is None else p.full((), second, dtype),
    )


@generic("mask_fill")
def _mask_fill(p: AllPrimitives, x: Any, mask: Any, value: Any) -> Work:
    shape, dtype = arrays.array(p, "x", x, p.dtypes)
    arrays.expect_broadcast("mask", arrays.array(p, "mask", mask, ("bool",))[0], shape)
    value = values.element("value", value, dtype)
    return lambda x, mask: p.where(mask, p.full((), value, dtype), x)


@generic("clamp")
def _clamp(p: AllPrimitives, x: Any, low: Any, high: Any) -> Work:
    _, dtype = arrays.array(p, "x", x, NUMBERS)
    if low is None and high is None:
        raise ArgumentError("min and max are both None; give at least one")
    low = None if low is None else values.element("min", low, dtype)
    high = None if high is None else values.element("max", high, dtype)
    if high is not None and math.isnan(high):
        low = high  # As in torch, a NaN bound gives NaN, and only `maximum` passes one on.

    def work(x: Any) -> Any:
        y = Expr(p, x) if low is None else Expr(p, x).maximum(low)
        return y.data if high is None else y.fill(y > high, high).data

    return work


@generic("matmul")
def _matmul(p: AllPrimitives, a: Any, b: Any) -> Work:
    left, right, result = tensors.matmul(p, a, b)
    return lambda a, b: p.reshape(p.matmul(p.reshape(a, left), p.reshape(b, right)), result)


@generic("bmm", "bmm_nt", "bmm_tn")
def _bmm(p: AllPrimitives, a: Any, b: Any, a_layout: str, b_layout: str) -> Work:
    tensors.bmm(p, a, b, a_layout, b_layout)
    return lambda a, b: p.matmul(
        a if a_layout == "NMK" else p.permute(a, (0, 2, 1)),
        b if b_layout == "NKP" else p.permute(b, (0, 2, 1)),
    )


class ArithmeticMethods(Methods[Array], TensorOps[Array]):
    def add(self, a: Array | float, b: Array | float) -> Array:
        return self._call("add", (a, b))

    def sub(self, a: Array | float, b: Array | float) -> Array:
        return self._call("sub", (a, b))

    def mul(self, a: Array | float, b: Array | float) -> Array:
        return self._call("mul", (a, b))

    def div(self, a: Array | float, b: Array | float) -> Array:
        return self._call("div", (a, b))

    def maximum(self, a: Array | float, b: Array | float) -> Array:
        return self._call("maximum", (a, b))

    def less(self, a: Array | float, b: Array | float) -> Array:
        return self._call("less", (a, b))

    def equal(self, a: Array | float, b: Array | float) -> Array:
        return self._call("equal", (a, b))

    def where(self, condition: Array, a: Array | float, b: Array | float) -> Array:
        return self._call("where", (condition, a, b))

    def mask_fill(self, x: Array, mask: Array, value: float) -> Array:
        return self._call("mask_fill", (x, mask), (value,))

    def clamp(self, x: Array, min: float | None = None, max: float | None = None) -> Array:
        return self._call("clamp", (x,), (min, max))

    def exp(self, x: Array) -> Array:
        return self._call("exp", (x,))

    def expm1(self, x: Array) -> Array:
        return self._call("expm1", (x,))

    def log(self, x: Array) -> Array:
        return self._call("log", (x,))

    def log1p(self, x: Array) -> Array:
        return self._call("log1p", (x,))

    def sqrt(self, x: Array) -> Array:
        return self._call("sqrt", (x,))

    def tanh(self, x: Array) -> Array:
        return self._call("tanh", (x,))

    def sin(self, x: Array) -> Array:
        return self._call("sin", (x,))

    def cos(self, x: Array) -> Array:
        return self._call("cos", (x,))

    def erfc(self, x: Array) -> Array:
        return self._call("erfc", (x,))

    def sum(self, x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
        return self._call("sum", (x,), (axis, keepdims))

    def mean(self, x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
        return self._call("mean", (x,), (axis, keepdims))

    def max(self, x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
        return self._call("max", (x,), (axis, keepdims))

    def argmax(self, x: Array, axis: int | None = None, keepdims: bool = False) -> Array:
        shape, _ = arrays.array(self._p, "x", peeked(x), NUMBERS)
        axis = None if axis is None else values.axis("axis", real(axis), len(shape))
        _, result = tensors.reduction("argmax", shape, axis, real(keepdims))
        return self._call("reshape", (self._call("argmax", (x,), (axis,)),), (result,))

    def topk(self, x: Array, k: int, axis: int = -1) -> tuple[Array, Array]:
        largest, indices = self._dispatcher.call("topk", (x,), (k, axis))
        return largest, indices

    def matmul(self, a: Array, b: Array) -> Array:
        return self._call("matmul", (a, b))

    def bmm(self, a: Array, b: Array) -> Array:
        return self._call("bmm", (a, b), ("NMK", "NKP"))

    def bmm_nt(self, a: Array, b: Array) -> Array:
        return self._call("bmm_nt", (a, b), ("NMK", "NPK"))

    def bmm_tn(self, a: Array, b: Array) -> Array:
        return self._call("bmm_tn", (a, b), ("NKM", "NKP"))
