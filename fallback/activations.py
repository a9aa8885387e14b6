"""Activations, in forms that neither overflow nor cancel in their tails."""

import math
from collections.abc import Callable
from typing import Any

from ..backend_api.calls import AxisCall, ElementwiseCall, GeluCall, ParametricCall
from .context import Context, Fallback
from .expr import Expr


def _in_working_dtype(formula: Callable[[Expr, Any], Expr]) -> Fallback:
    def run(context: Context, call: Any) -> Any:
        x = Expr(context.primitives, call.x)
        return x.data if 0 in x.shape else formula(x.widened(), call).cast(x.dtype).data

    return run


def _logistic(x: Expr) -> Expr:
    small = (-abs(x)).exp()
    return small.where(x < 0, 1) / (small + 1)


def _softplus(x: Expr, beta: float) -> Expr:
    z = x * beta
    return x.where(z > 0, 0) + (-abs(z)).exp().log1p() / beta


def relu(context: Context, call: ElementwiseCall) -> Any:
    return Expr(context.primitives, call.x).maximum(0).data


@_in_working_dtype
def leaky_relu(x: Expr, call: ParametricCall) -> Expr:
    return x.fill(x < 0, x * call.parameter)


@_in_working_dtype
def sigmoid(x: Expr, call: ElementwiseCall) -> Expr:
    return _logistic(x)


@_in_working_dtype
def gelu(x: Expr, call: GeluCall) -> Expr:
    if call.approximate:  # (1 + tanh(u)) / 2 is logistic(2u).
        return x * _logistic(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    return x * 0.5 * x.wrap(x.p.erfc((x * -math.sqrt(0.5)).data))


@_in_working_dtype
def silu(x: Expr, call: ElementwiseCall) -> Expr:
    return x * _logistic(x)


@_in_working_dtype
def mish(x: Expr, call: ElementwiseCall) -> Expr:
    return x * _softplus(x, 1).tanh()


@_in_working_dtype
def softplus(x: Expr, call: ParametricCall) -> Expr:
    return _softplus(x, call.parameter)


@_in_working_dtype
def elu(x: Expr, call: ParametricCall) -> Expr:
    return x.where(x > 0, x.expm1() * call.parameter)


@_in_working_dtype
def softmax(x: Expr, call: AxisCall) -> Expr:
    weights = (x - x.max(call.axis)).exp()
    return weights / weights.sum(call.axis)


@_in_working_dtype
def log_softmax(x: Expr, call: AxisCall) -> Expr:
    shifted = x - x.max(call.axis)
    # Leaving the maximum's own 1 out of the sum keeps a result such as -1e-13 accurate.
    at_highest = shifted.equals(0)
    ties = at_highest.cast(x.dtype).sum(call.axis) - 1
    return shifted - (shifted.exp().fill(at_highest, 0).sum(call.axis) + ties).log1p()
