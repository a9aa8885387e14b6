"""Hands the primitives that work element by element to the SIMD extension."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ....backend_api.dtypes import HALVES, numpy_dtype
from ....fallback.defaults import completed
from ..primitives import QUIET, Array, NumpyPrimitives, name_of
from .calls import Simd, mapped_elements

_NUMPY = completed(NumpyPrimitives())
_DTYPES = HALVES | {"float32"}
_REVERSED = {"sub": "reversed_sub", "div": "reversed_div"}
_FEWEST = {1: 2**63, 2: 2**9, 4: 2**16, 8: 2**63}
"""By item size, the elements from which the extension is quicker than NumPy at arithmetic."""
_SHORTEST_ROW = 16
_BYTES_WORTH_THREADS = 2**19


def _unary(op: str) -> Callable[..., Array]:
    """At any size, so that an element's last bit doesn't depend on how many others there are."""

    def method(self: "SimdPrimitives", x: Array) -> Array:
        if (dtype := name_of(x.dtype)) in _DTYPES:
            return mapped_elements(partial(self.elementwise, op=op, dtype=dtype), x)
        y: Array = getattr(_NUMPY, op)(x)
        return y

    return method


def _binary(op: str, ufunc: np.ufunc) -> Callable[..., Array]:
    """It gives the same bits as NumPy."""

    def method(self: "SimdPrimitives", a: Array, b: Array) -> Array:
        if a.size + b.size < _FEWEST[a.itemsize] or not _suits_extension(a, b):
            y: Array = QUIET.copy().run(ufunc, a, b)
            return y if a.ndim else np.asarray(y)
        y = np.empty(a.shape if a.shape == b.shape else np.broadcast(a, b).shape, a.dtype)
        if y.ndim > 4:
            self.fill(y.reshape(-1), op, a.reshape(-1), b.reshape(-1))
        elif a.size < b.size:  # Only the second operand is quick to broadcast along a row.
            self.fill(y, _REVERSED.get(op, op), b, a)
        else:
            self.fill(y, op, a, b)
        return y

    return method


def _suits_extension(a: Array, b: Array) -> bool:
    """NumPy reorders axes, which serves float32 better where rows are short or strided."""
    if name_of(a.dtype) not in _DTYPES or (max(a.ndim, b.ndim) > 4 and a.shape != b.shape):
        return False
    if a.itemsize == 2:
        return True
    large, small = (b, a) if a.size < b.size else (a, b)
    if large.flags.c_contiguous and small.flags.c_contiguous and small.size in (1, large.size):
        return True
    return large.shape[-1] >= _SHORTEST_ROW and large.strides[-1] == 4 and _has_plain_rows(small)


def _has_plain_rows(x: Array) -> bool:
    return not x.ndim or x.shape[-1] == 1 or x.strides[-1] in (0, x.itemsize)


class SimdPrimitives(NumpyPrimitives):
    def __init__(self, simd: Simd) -> None:
        self.elementwise = simd.bound("elementwise")
        self._take_rows = simd.bound("take_rows")
        self._linear = simd.bound("linear", dtype="float32", is_invariant=True)

    def fill(self, y: Array, op: str, x: Array, other: Array | None = None) -> None:
        self.elementwise(
            op=op, dtype=name_of(x.dtype), y_dtype=name_of(y.dtype), x=x, other=other, y=y
        )

    add = _binary("add", np.add)
    sub = _binary("sub", np.subtract)
    mul = _binary("mul", np.multiply)
    div = _binary("div", np.divide)
    maximum = _binary("maximum", np.maximum)
    exp = _unary("exp")
    expm1 = _unary("expm1")
    log = _unary("log")
    log1p = _unary("log1p")
    sqrt = _unary("sqrt")
    tanh = _unary("tanh")
    erfc = _unary("erfc")

    def with_number(self, op: str, x: Array, number: float, number_first: bool) -> Array:
        op, dtype = _REVERSED.get(op, op) if number_first else op, name_of(x.dtype)
        return mapped_elements(partial(self.elementwise, op=op, dtype=dtype, number=number), x)

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        is_large = axis == 0 and len(indices) * x[:1].nbytes >= _BYTES_WORTH_THREADS
        if not is_large or not x.flags.c_contiguous or x[:1].size < _SHORTEST_ROW:
            return super().take(x, indices, axis)
        y = np.empty((len(indices), *x.shape[1:]), x.dtype)
        source, target = (z.reshape(len(z), -1).view(np.uint8) for z in (x, y))
        self._take_rows(x=source, indices=indices.astype(np.int64), y=target)
        return y

    def rotate(self, x: Array, matrix: Array) -> Array:
        """A row's bits don't depend on the other rows, and BLAS's threads stay asleep."""
        if x.itemsize == 8 or x.ndim > 4:
            turned: Array = _NUMPY.rotate(x, matrix)
            return turned
        y = np.empty(x.shape, np.float32)
        self._linear(x=x, y=y, weight=np.ascontiguousarray(matrix))
        return y

    def cast(self, x: Array, dtype: str) -> Array:
        pair = {name_of(x.dtype), dtype}
        suits = x.size >= _FEWEST[2] and "float32" in pair and pair & HALVES
        if not suits or not (x.flags.c_contiguous or _has_plain_rows(x)):
            return super().cast(x, dtype)
        y = np.empty(x.shape, numpy_dtype(dtype))
        self.fill(y if x.ndim <= 4 else y.reshape(-1), "cast", x if x.ndim <= 4 else x.reshape(-1))
        return y
