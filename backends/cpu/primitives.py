"""The primitives on NumPy."""

import builtins
import contextvars
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backend_api.dtypes import DTYPES, HALVES, numpy_dtype
from ...backend_api.primitives import Shape

Array = NDArray[Any]

quietly = np.errstate(all="ignore")
"""A decorator. Infinities and NaN are ordinary values here, whatever `np.seterr` says."""

QUIET = contextvars.Context()
"""What `quietly` sets up at every call, which takes longer than adding two small arrays."""
QUIET.run(np.seterr, all="ignore")

_ARRAY_TYPES = (np.ndarray, np.memmap)
_ALL: tuple[Any, ...] = (slice(None),)

name_of = functools.cache(str)
"""A dtype's name, which NumPy is slow to make. One that isn't in native byte order has none."""


def widened(x: Array) -> Array:
    """Half precision as float32. NumPy has no BLAS for it, and would sum in it."""
    return x.astype(np.float32) if name_of(x.dtype) in HALVES else x


def _unary(ufunc: np.ufunc) -> Callable[..., Array]:
    # A ufunc turns a 0-d result into a scalar, and `asarray` turns it back.
    return lambda self, x: np.asarray(QUIET.copy().run(ufunc, x))


def _binary(ufunc: np.ufunc) -> Callable[..., Array]:
    return lambda self, a, b: np.asarray(QUIET.copy().run(ufunc, a, b))


class NumpyPrimitives:
    array_type = np.ndarray
    dtypes = DTYPES
    # These need no Python frame, which a small call would notice.
    shape = staticmethod(operator.attrgetter("shape"))
    array_signature = staticmethod(operator.attrgetter("shape", "dtype"))
    reshape: Callable[..., Array] = staticmethod(np.ndarray.reshape)
    permute: Callable[..., Array] = staticmethod(np.ndarray.transpose)

    def owns(self, x: object) -> bool:
        # Other subclasses, such as matrices and masked arrays, change what NumPy's functions mean.
        return type(x) in _ARRAY_TYPES

    def from_numpy(self, x: Array) -> Array:
        return x

    def to_numpy(self, x: Array) -> Array:
        return x

    def dtype_of(self, x: Array) -> str:
        return name_of(x.dtype)

    def strides(self, x: Array) -> Shape:
        return tuple(stride // x.itemsize for stride in x.strides)

    def contiguous(self, x: Array) -> Array:
        return np.asarray(x, order="C")

    def cast(self, x: Array, dtype: str) -> Array:
        return QUIET.copy().run(x.astype, numpy_dtype(dtype))

    def synchronize(self, x: Array) -> None:
        """NumPy is eager."""

    @quietly
    def full(self, shape: Shape, value: float, dtype: str) -> Array:
        if not shape:
            return np.array(value, numpy_dtype(dtype))
        if value == 0 and math.copysign(1, value) > 0:
            return _aligned(
                np.zeros, shape, numpy_dtype(dtype)
            )  # Takes no memory until it is written.
        return np.full(shape, value, numpy_dtype(dtype))

    def arange(self, count: int) -> Array:
        return np.arange(count, dtype=np.int32)

    def expand(self, x: Array, shape: Shape) -> Array:
        return np.broadcast_to(x, shape)

    def slice(self, x: Array, axis: int, start: int, stop: int, step: int) -> Array:
        view: Array = x[_ALL * axis + (builtins.slice(start, stop, step),)]
        return view

    def concat(self, arrays: Sequence[Array], axis: int) -> Array:
        # Left to itself, NumPy lays the result out like its inputs, which may not be row-major.
        shape: list[int] = list(arrays[0].shape)
        shape[axis] = sum(x.shape[axis] for x in arrays)
        joined = _aligned(np.empty, shape, arrays[0].dtype)
        np.concatenate(arrays, axis, out=joined)
        return joined

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        # `take` is the faster, but first copies the whole of an array that isn't row-major.
        return x.take(indices, axis) if x.flags.c_contiguous else x[_ALL * axis + (indices,)]

    def put(self, destination: Array, indices: Array, values: Array, axis: int) -> Array:
        destination[_ALL * axis + (indices,)] = values
        return destination

    add = _binary(np.add)
    sub = _binary(np.subtract)
    mul = _binary(np.multiply)
    div = _binary(np.divide)
    maximum = _binary(np.maximum)
    less = _binary(np.less)
    equal = _binary(np.equal)
    exp = _unary(np.exp)
    expm1 = _unary(np.expm1)
    log = _unary(np.log)
    log1p = _unary(np.log1p)
    sqrt = _unary(np.sqrt)
    tanh = _unary(np.tanh)
    sin = _unary(np.sin)
    cos = _unary(np.cos)

    def encode_fp8(self, x: Array) -> Array:
        import ml_dtypes  # Slow to import.

        # Beyond 464 the cast alone would give NaN.
        return np.asarray(np.clip(x, -448, 448)).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)

    def encode_int8(self, x: Array) -> Array:
        return np.asarray(np.rint(np.clip(x, -127, 127))).astype(np.int8).view(np.uint8)

    def decode_int8(self, codes: Array) -> Array:
        return codes.view(np.int8).astype(np.float32)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)

    @quietly
    def sum(self, x: Array, axis: int) -> Array:
        # NumPy sums pairwise only along the innermost axis. Elsewhere float32 would drift.
        drifts = x.dtype == np.float32 and x.strides[axis] != x.itemsize
        total: Array = np.add.reduce(x, axis, np.float64 if drifts else x.dtype, keepdims=True)
        return total.astype(x.dtype, copy=False)

    @quietly
    def max(self, x: Array, axis: int) -> Array:
        highest: Array = np.maximum.reduce(x, axis, keepdims=True)
        return highest

    @quietly
    def matmul(self, a: Array, b: Array) -> Array:
        product: Array = widened(a) @ widened(b)
        return product.astype(a.dtype, copy=False)


def _aligned(allocate: Callable[..., Array], shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Big arrays, such as a cache's pool, start on a cache line, so no vector straddles two."""
    size = math.prod(shape) * dtype.itemsize
    if size < 2**16:
        return allocate(shape, dtype)
    memory = allocate(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)
