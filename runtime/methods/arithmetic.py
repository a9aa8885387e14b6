"""The half of `TensorOps` that computes."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from ...backend_api.checks import arrays, tensors, values
from ...backend_api.dtypes import DTYPES, FLOATS, HALVES, NUMBERS
from ...backend_api.errors import ArgumentError
from ...backend_api.primitives import AllPrimitives, Array
from ...backend_api.protocols import TensorOps
from ...backend_api.protocols.tensor import Axes
from ...fallback.expr import Expr
from .base import Methods, Work


def _as_arrays(p: AllPrimitives, operands: list[Any], dtype: str) -> list[Any]:
    return [p.full((), x, dtype) if isinstance(x, int | float) else x for x in operands]


def _unary(p: AllPrimitives, x: Any, op: str) -> Work:
    arrays.array(p, "x", x)
    primitive: Work = getattr(p, op)
    return primitive


def _binary(op: str, dtypes: Collection[str], p: AllPrimitives, a: Any, b: Any) -> Work:
    sides, shapes, dtype = tensors.operands(p, set(dtypes) & set(p.dtypes), a=a, b=b)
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


_BINARY = {
    op: partial(_binary, op, dtypes)
    for op, dtypes in {
        **dict.fromkeys(("add", "sub", "mul", "maximum", "less"), NUMBERS),
        "div": FLOATS,
        "equal": DTYPES,
    }.items()
}


def _matmul(p: AllPrimitives, a: Any, b: Any) -> Work:
    left, right, result = tensors.matmul(p, a, b)
    return lambda a, b: p.reshape(p.matmul(p.reshape(a, left), p.reshape(b, right)), result)


class ArithmeticMethods(Methods[Array], TensorOps[Array]):
    def add(self, a: Array | float, b: Array | float) -> Array:
        return self._call_generic("add", _BINARY["add"], (a, b))

    def sub(self, a: Array | float, b: Array | float) -> Array:
        return self._call_generic("sub", _BINARY["sub"], (a, b))

    def mul(self, a: Array | float, b: Array | float) -> Array:
        return self._call_generic("mul", _BINARY["mul"], (a, b))

    def div(self, a: Array | float, b: Array | float) -> Array:
        return self._call_generic("div", _BINARY["div"], (a, b))

    def maximum(self, a: Array | float, b: Array | float) -> Array:
        return self._call_generic("maximum", _BINARY["maximum"], (a, b))

    def less(self, a: Array | float, b: Array | float) -> Array:
        return self._call_generic("less", _BINARY["less"], (a, b))

    def equal(self, a: Array | float, b: Array | float) -> Array:
        return self._call_generic("equal", _BINARY["equal"], (a, b))

    def where(self, condition: Array, a: Array | float, b: Array | float) -> Array:
        shape, _ = arrays.array(self._p, "condition", condition, ("bool",))
        sides, shapes, dtype = tensors.operands(self._p, self._p.dtypes, a=a, b=b)
        arrays.broadcast(condition=shape, **shapes)
        return self._run_generic(
            "where", self._p.where, condition, *_as_arrays(self._p, sides, dtype)
        )

    def mask_fill(self, x: Array, mask: Array, value: float) -> Array:
        p = self._p
        shape, dtype = arrays.array(p, "x", x, p.dtypes)
        arrays.expect_broadcast("mask", arrays.array(p, "mask", mask, ("bool",))[0], shape)
        filler = p.full((), values.element("value", value, dtype), dtype)
        return self._run_generic("mask_fill", p.where, mask, filler, x)

    def clamp(self, x: Array, min: float | None = None, max: float | None = None) -> Array:
        _, dtype = arrays.array(self._p, "x", x, NUMBERS)
        if min is None and max is None:
            raise ArgumentError("min and max are both None; give at least one")
        low = None if min is None else values.element("min", min, dtype)
        high = None if max is None else values.element("max", max, dtype)
        if high is not None and math.isnan(high):
            low = high  # As in torch, a NaN bound gives NaN, and only `maximum` passes one on.

        def clamped() -> Any:
            y = Expr(self._p, x) if low is None else Expr(self._p, x).maximum(low)
            return y.data if high is None else y.fill(y > high, high).data

        return self._run_generic("clamp", clamped)

    def exp(self, x: Array) -> Array:
        return self._call_generic("exp", _unary, (x,), ("exp",))

    def expm1(self, x: Array) -> Array:
        return self._call_generic("expm1", _unary, (x,), ("expm1",))

    def log(self, x: Array) -> Array:
        return self._call_generic("log", _unary, (x,), ("log",))

    def log1p(self, x: Array) -> Array:
        return self._call_generic("log1p", _unary, (x,), ("log1p",))

    def sqrt(self, x: Array) -> Array:
        return self._call_generic("sqrt", _unary, (x,), ("sqrt",))

    def tanh(self, x: Array) -> Array:
        return self._call_generic("tanh", _unary, (x,), ("tanh",))

    def sin(self, x: Array) -> Array:
        return self._call_generic("sin", _unary, (x,), ("sin",))

    def cos(self, x: Array) -> Array:
        return self._call_generic("cos", _unary, (x,), ("cos",))

    def erfc(self, x: Array) -> Array:
        return self._call_generic("erfc", _unary, (x,), ("erfc",))

    def sum(self, x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
        return self._reduction("sum", x, axis, keepdims, self._p.dtypes, Expr.sum)

    def mean(self, x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
        return self._reduction("mean", x, axis, keepdims, FLOATS, Expr.mean)

    def max(self, x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
        return self._reduction("max", x, axis, keepdims, NUMBERS, Expr.max)

    def argmax(self, x: Array, axis: int | None = None, keepdims: bool = False) -> Array:
        p = self._p
        shape, _ = arrays.array(p, "x", x, NUMBERS)
        axis = None if axis is None else values.axis("axis", axis, len(shape))
        _, result = tensors.reduction("argmax", shape, axis, keepdims)
        found = self._call("argmax", (x,), (axis,))
        indices: Array = p.reshape(found, result)
        return indices

    def topk(self, x: Array, k: int, axis: int = -1) -> tuple[Array, Array]:
        call = self._record("topk", (x,), (k, axis))
        largest, indices = self._dispatcher.run("topk", call)
        return largest, indices

    def matmul(self, a: Array, b: Array) -> Array:
        return self._call_generic("matmul", _matmul, (a, b))

    def bmm(self, a: Array, b: Array) -> Array:
        tensors.bmm(self._p, a, b, "NMK", "NKP")
        return self._run_generic("bmm", self._p.matmul, a, b)

    def bmm_nt(self, a: Array, b: Array) -> Array:
        tensors.bmm(self._p, a, b, "NMK", "NPK")
        return self._run_generic("bmm_nt", self._p.matmul, a, self._p.permute(b, (0, 2, 1)))

    def bmm_tn(self, a: Array, b: Array) -> Array:
        tensors.bmm(self._p, a, b, "NKM", "NKP")
        return self._run_generic("bmm_tn", self._p.matmul, self._p.permute(a, (0, 2, 1)), b)

    def _reduction(
        self,
        op: str,
        x: Array,
        axis: Axes,
        keepdims: bool,
        dtypes: Collection[str],
        reduce: Callable[[Expr, int], Expr],
    ) -> Array:
        shape, dtype = arrays.array(self._p, "x", x, dtypes)
        axes, result = tensors.reduction(op, shape, axis, keepdims)
        if op == "sum" and dtype not in FLOATS:
            dtype = "int64" if "int64" in self._p.dtypes else "int32"

        def reduced() -> Any:
            y = Expr(self._p, x).cast(dtype).widened()
            for each in sorted(axes, reverse=True):
                y = reduce(y, each)
            return y.reshape(*result).cast(dtype).data

        return self._run_generic(op, reduced)
