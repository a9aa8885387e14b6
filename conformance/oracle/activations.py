"""`ActivationOps`, in forms that are accurate in their tails."""

import math
from typing import Any

import numpy as np

from .tensors import erfc


def relu(x: Any) -> Any:
    return np.maximum(x, 0)


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Any:
    return np.where(x >= 0, x, x * negative_slope)


def sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x / 2 * erfc(-x / math.sqrt(2))


def silu(x: Any) -> Any:
    return x * sigmoid(x)


def mish(x: Any) -> Any:
    return x * np.tanh(softplus(x))


def softplus(x: Any, beta: float = 1.0) -> Any:
    return np.where(beta * x > 50, x, np.logaddexp(0, beta * x) / beta)


def elu(x: Any, alpha: float = 1.0) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(x))


def softmax(x: Any, axis: int = -1) -> Any:
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def log_softmax(x: Any, axis: int = -1) -> Any:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
