"""`TensorOps`."""

import builtins
import math
from typing import Any

import numpy as np

from ...backend_api.dtypes import numpy_dtype

EXACT = frozenset(
    [
        "asarray",
        "from_numpy",
        "to_numpy",
        "dtype_of",
        "shape",
        "numel",
        "contiguous",
        "cast",
        "synchronize",
        "full",
        "arange",
        "reshape",
        "permute",
        "transpose",
        "expand",
        "slice",
        "concat",
        "take",
    ]
)
"""Ops that compute nothing, so they keep their dtypes even in the exact oracle."""

from_numpy = to_numpy = contiguous = np.asarray
shape, numel = np.shape, np.size
reshape, permute, concat, where = np.reshape, np.transpose, np.concatenate, np.where
add, sub, mul, div, maximum = np.add, np.subtract, np.multiply, np.divide, np.maximum
less, equal = np.less, np.equal
exp, expm1, log, log1p, sqrt = np.exp, np.expm1, np.log, np.log1p, np.sqrt
tanh, sin, cos = np.tanh, np.sin, np.cos
matmul = bmm = np.matmul


def asarray(x: Any, dtype: str | None = None) -> Any:
    return np.asarray(x) if dtype is None else cast(np.asarray(x), dtype)


def dtype_of(x: Any) -> str:
    return str(x.dtype)


def cast(x: Any, dtype: str) -> Any:
    return x.astype(numpy_dtype(dtype))


def synchronize(x: Any) -> None:
    """NumPy is eager."""


def full(shape: Any, value: float, dtype: str = "float32") -> Any:
    return np.full(shape, value, numpy_dtype(dtype))


def arange(*bounds: int) -> Any:
    return np.array(range(*bounds), np.int32)


def transpose(x: Any, axis0: int = -2, axis1: int = -1) -> Any:
    return x.swapaxes(axis0, axis1)


def expand(x: Any, shape: Any) -> Any:
    return np.broadcast_to(
        x, [x.shape[i - len(shape)] if n == -1 else n for i, n in enumerate(shape)]
    )


def slice(x: Any, axis: int, start: Any = None, stop: Any = None, step: int = 1) -> Any:
    return np.moveaxis(np.moveaxis(x, axis, 0)[builtins.slice(start, stop, step)], 0, axis)


def take(x: Any, indices: Any, axis: int = 0) -> Any:
    return np.take(x, np.asarray(indices, np.int64), axis)


def mask_fill(x: Any, mask: Any, value: float) -> Any:
    return np.where(mask, value, x)


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    return np.clip(x, min, max)


def erfc(x: Any) -> Any:
    return np.array([math.erfc(item) for item in x.flat], x.dtype).reshape(x.shape)


def sum(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return x.sum(axis, keepdims=keepdims)


def mean(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return sum(x, axis, keepdims) / sum(np.ones_like(x), axis, keepdims)


def max(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return x.max(axis, keepdims=keepdims)


def argmax(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return x.argmax(axis, keepdims=keepdims).astype(np.int32)


def topk(x: Any, k: int, axis: int = -1) -> Any:
    order = np.lexsort((-x.astype(np.float64), x == x), axis).take(range(k), axis)
    return np.take_along_axis(x, order, axis), order.astype(np.int32)


def bmm_nt(a: Any, b: Any) -> Any:
    return a @ b.mT


def bmm_tn(a: Any, b: Any) -> Any:
    return a.mT @ b
