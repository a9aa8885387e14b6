"""Checks of the activations."""

from typing import Any

from ..calls import AxisCall, ElementwiseCall, GeluCall, ParametricCall
from ..errors import ArgumentError
from ..primitives import AllPrimitives
from . import Builder, arrays, values


def elementwise(p: AllPrimitives, x: Any) -> Builder[ElementwiseCall]:
    arrays.array(p, "x", x)
    return ElementwiseCall


def parametric(p: AllPrimitives, x: Any, name: str, value: Any) -> Builder[ParametricCall]:
    parameter = values.finite(name, value)
    arrays.array(p, "x", x)
    return lambda x: ParametricCall(x, parameter)


def softplus(p: AllPrimitives, x: Any, beta: Any) -> Builder[ParametricCall]:
    if values.finite("beta", beta) == 0:
        raise ArgumentError("beta is 0; softplus divides by it, so it must not be")
    return parametric(p, x, "beta", beta)


def gelu(p: AllPrimitives, x: Any, approximate: Any) -> Builder[GeluCall]:
    arrays.array(p, "x", x)
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise ArgumentError(f"approximate is {values.describe(approximate)}; use 'none' or 'tanh'")
    return lambda x: GeluCall(x, approximate == "tanh")


def along_axis(p: AllPrimitives, x: Any, axis: Any) -> Builder[AxisCall]:
    shape, _ = arrays.array(p, "x", x)
    axis = values.axis("axis", axis, len(shape))
    return lambda x: AxisCall(x, axis)
