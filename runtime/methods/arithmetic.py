"""The half of `TensorOps` that computes."""

import math
from collections.abc import Callable, Collection
from typing import Any

from ...backend_api.calls import AxisCall, TopkCall
from ...backend_api.checks import arrays, tensors, values
from ...backend_api.dtypes import FLOATS, HALVES, NUMBERS
from ...backend_api.errors import ArgumentError
from ...backend_api.primitives import Array
from ...backend_api.protocols.tensor import Axes
from ...fallback.expr import Expr
from .base import Ops


class ArithmeticMethods(Ops[Array]):
    def add(self, a: Array | float, b: Array | float) -> Array:
        return self._arithmetic("add", a, b, NUMBERS)

    def sub(self, a: Array | float, b: Array | float) -> Array:
        return self._arithmetic("sub", a, b, NUMBERS)

    def mul(self, a: Array | float, b: Array | float) -> Array:
        return self._arithmetic("mul", a, b, NUMBERS)

    def div(self, a: Array | float, b: Array | float) -> Array:
        return self._arithmetic("div", a, b, FLOATS)

    def maximum(self, a: Array | float, b: Array | float) -> Array:
        return self._arithmetic("maximum", a, b, NUMBERS)

    def less(self, a: Array | float, b: Array | float) -> Array:
        return self._comparison("less", a, b, NUMBERS)

    def equal(self, a: Array | float, b: Array | float) -> Array:
        return self._comparison("equal", a, b, self._p.dtypes)

    def where(self, condition: Array, a: Array | float, b: Array | float) -> Array:
        shape, _ = arrays.array(self._p, "condition", condition, ("bool",))
        sides, shapes, dtype = tensors.operands(self._p, self._p.dtypes, a=a, b=b)
        arrays.broadcast(condition=shape, **shapes)
        return self._run_generic("where", self._p.where, condition, *self._arrays(sides, dtype))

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
        return self._unary("exp", x)

    def expm1(self, x: Array) -> Array:
        return self._unary("expm1", x)

    def log(self, x: Array) -> Array:
        return self._unary("log", x)

    def log1p(self, x: Array) -> Array:
        return self._unary("log1p", x)

    def sqrt(self, x: Array) -> Array:
        return self._unary("sqrt", x)

    def tanh(self, x: Array) -> Array:
        return self._unary("tanh", x)

    def sin(self, x: Array) -> Array:
        return self._unary("sin", x)

    def cos(self, x: Array) -> Array:
        return self._unary("cos", x)

    def erfc(self, x: Array) -> Array:
        return self._unary("erfc", x)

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
        call = AxisCall(p.reshape(x, (math.prod(shape),)), 0) if axis is None else AxisCall(x, axis)
        indices: Array = p.reshape(self._run("argmax", call), result)
        return indices

    def topk(self, x: Array, k: int, axis: int = -1) -> tuple[Array, Array]:
        shape, _ = arrays.array(self._p, "x", x, NUMBERS)
        axis = values.axis("axis", axis, len(shape))
        call = TopkCall(x, values.integer("k", k, 0, shape[axis]), axis)
        largest, indices = self._dispatcher.run("topk", call)
        return largest, indices

    def matmul(self, a: Array, b: Array) -> Array:
        p = self._p
        left, right, result = tensors.matmul(p, a, b)
        return self._run_generic(
            "matmul", lambda: p.reshape(p.matmul(p.reshape(a, left), p.reshape(b, right)), result)
        )

    def bmm(self, a: Array, b: Array) -> Array:
        tensors.bmm(self._p, a, b, "NMK", "NKP")
        return self._run_generic("bmm", self._p.matmul, a, b)

    def bmm_nt(self, a: Array, b: Array) -> Array:
        tensors.bmm(self._p, a, b, "NMK", "NPK")
        return self._run_generic("bmm_nt", self._p.matmul, a, self._p.permute(b, (0, 2, 1)))

    def bmm_tn(self, a: Array, b: Array) -> Array:
        tensors.bmm(self._p, a, b, "NKM", "NKP")
        return self._run_generic("bmm_tn", self._p.matmul, self._p.permute(a, (0, 2, 1)), b)

    def _arrays(self, operands: list[Any], dtype: str) -> list[Any]:
        return [self._p.full((), x, dtype) if isinstance(x, int | float) else x for x in operands]

    def _unary(self, op: str, x: Array) -> Array:
        arrays.array(self._p, "x", x)
        return self._run_generic(op, getattr(self._p, op), x)

    def _arithmetic(self, op: str, a: Any, b: Any, dtypes: Collection[str]) -> Array:
        p = self._p
        if type(a) is type(b) is p.array_type:  # Sorting out numbers costs more than a small op.
            shape, dtype = arrays.array(p, "a", a, dtypes)
            arrays.broadcast(a=shape, b=arrays.matching(p, "b", b, dtype, "a"))
            return self._run_generic(op, getattr(p, op), a, b)
        sides, shapes, dtype = tensors.operands(p, dtypes, a=a, b=b)
        arrays.broadcast(**shapes)
        if dtype not in HALVES or len(shapes) == 2:
            return self._run_generic(op, getattr(p, op), *self._arrays(sides, dtype))

        def with_unrounded_number() -> Any:  # In float16, 1e-8 would be 0 and 1e5 infinite.
            wide = [p.cast(x, "float32") if p.owns(x) else x for x in sides]
            return p.cast(getattr(p, op)(*self._arrays(wide, "float32")), dtype)

        return self._run_generic(op, with_unrounded_number)

    def _comparison(self, op: str, a: Any, b: Any, dtypes: Collection[str]) -> Array:
        sides, shapes, dtype = tensors.operands(self._p, dtypes, a=a, b=b)
        arrays.broadcast(**shapes)
        return self._run_generic(op, getattr(self._p, op), *self._arrays(sides, dtype))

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
