"""The functions that a `score_mod` or a `mask_mod` may call.

They also take Python numbers and NumPy arrays, so a mod can be tried out on its own.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

__all__ = [
    "clamp", "erf", "exp", "exp2", "log", "maximum", "minimum", "sigmoid", "sqrt", "tanh", "where",
]  # fmt: skip


def _apply(name: str, plainly: Callable[..., Any], *operands: Any) -> Any:
    for x in operands:
        if hasattr(type(x), "__mod_function__"):
            return x.__mod_function__(name, *operands)
    return np.asarray(plainly(*operands))[()]


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where `condition` holds, and `b` elsewhere. The other side may be NaN or out of range."""
    return _apply("where", np.where, condition, a, b)


def clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    """`x`, raised to `low` and then lowered to `high`. None is no bound."""
    return _apply("clamp", np.clip, x, low, high)


def minimum(a: Any, b: Any) -> Any:
    """The lesser, or NaN if either is. Equal floats share the gradient."""
    return _apply("minimum", np.minimum, a, b)


def maximum(a: Any, b: Any) -> Any:
    """The greater, or NaN if either is. Equal floats share the gradient."""
    return _apply("maximum", np.maximum, a, b)


def exp(x: Any) -> Any:
    """e to the power of `x`."""
    return _apply("exp", np.exp, x)


def exp2(x: Any) -> Any:
    """2 to the power of `x`."""
    return _apply("exp2", np.exp2, x)


def log(x: Any) -> Any:
    """The natural logarithm."""
    return _apply("log", np.log, x)


def sqrt(x: Any) -> Any:
    """The square root."""
    return _apply("sqrt", np.sqrt, x)


def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return _apply("tanh", np.tanh, x)


def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`."""
    return _apply("sigmoid", lambda x: np.exp(-np.logaddexp(0, -x)), x)


def erf(x: Any) -> Any:
    """The error function."""
    return _apply("erf", np.vectorize(math.erf, [float]), x)
