"""The primitives on MLX. They build a graph, and compute nothing until a result is asked for."""

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ...backend_api import ArgumentError, OutOfMemoryError
from ...backend_api.dropout import MIX_FACTORS
from ...backend_api.dtypes import DTYPES, numpy_dtype
from ...backend_api.primitives import Shape
from ...fallback.defaults import host_memory
from .lazy import Scheduler, compute

Function = TypeVar("Function", bound=Callable[..., Any])

MLX_DTYPES: dict[str, mx.Dtype] = {
    name: mx.bool_ if name == "bool" else getattr(mx, name) for name in DTYPES - {"float64"}
}
_NAMES = {dtype: name for name, dtype in MLX_DTYPES.items()}
_BFLOAT16 = numpy_dtype("bfloat16")
_LONGEST_AXIS = 2**31 - 1


def _allocating(op: Callable[..., mx.array]) -> Callable[..., mx.array]:
    def apply(self: "MlxPrimitives", *operands: Any) -> mx.array:
        return self.fitting(op(*operands, stream=self.device))

    return apply


def _holdable(shape: Shape) -> Shape:
    if shape and max(shape) > _LONGEST_AXIS:
        raise ArgumentError(f"shape would be {shape}; in MLX an axis has under 2**31 entries")
    return shape


def from_host(x: NDArray[Any]) -> mx.array:
    """A copy of `x`. Given NumPy's own array, MLX would swallow a Ctrl-C that came meanwhile."""
    is_bfloat16 = x.dtype == _BFLOAT16  # It has no buffer, and takes a safe path of its own.
    return mx.array(x if is_bfloat16 else x.data)  # type: ignore[arg-type]


def on_host(x: mx.array) -> NDArray[Any]:
    """A view of `x`, with its strides, once it is computed."""
    is_bfloat16 = x.dtype == mx.bfloat16  # The buffer protocol lacks it.
    bits = mx.view(x, mx.uint16, stream=mx.cpu) if is_bfloat16 else x
    compute(mx.eval, bits)  # Within the buffer protocol, an error would end the process.
    host = np.asarray(bits)
    return host.view(_BFLOAT16) if is_bfloat16 else host


def _stays(row_words: mx.array, key_words: mx.array, threshold: mx.array) -> mx.array:
    x = row_words + key_words
    x = (x ^ x >> 16) * mx.array(MIX_FACTORS[0], mx.uint32)
    x = (x ^ x >> 13) * mx.array(MIX_FACTORS[1], mx.uint32)
    return (x ^ x >> 16) >> 8 >= threshold


class MlxPrimitives:
    """Every op names its device, so MLX's default device is neither used nor changed."""

    array_type = mx.array
    dtypes = frozenset(MLX_DTYPES)
    shape = staticmethod(operator.attrgetter("shape"))
    total_memory = staticmethod(host_memory)  # Apple's GPUs share the host's.

    def __init__(self, device: mx.DeviceType, largest_bytes: int) -> None:
        self.device = mx.Device(device)
        self._largest_bytes = largest_bytes
        self.scheduler = Scheduler(self.device)
        self.schedule, self.replaying = self.scheduler.schedule, self.scheduler.replaying
        self._stays = self.fused(_stays)

    def fused(self, steps: Function) -> Function:
        """Elementwise steps as one kernel. On the CPU, MLX would run a C++ compiler for that."""
        return steps if self.device == mx.cpu else cast(Function, mx.compile(steps, shapeless=True))

    def fitting(self, x: mx.array) -> mx.array:
        """Refuses now what could never be computed. On its CPU device MLX would crash."""
        self.expect_room(x.shape, x.dtype)
        return x

    def expect_room(self, shape: Shape, dtype: mx.Dtype) -> None:
        if math.prod(shape) * dtype.size > self._largest_bytes:
            raise OutOfMemoryError(
                f"an array of shape {shape} and dtype {dtype} can't be allocated; "
                f"the device holds at most {self._largest_bytes} bytes in one"
            )

    def owns(self, x: object) -> bool:
        return isinstance(x, mx.array) and x.dtype in _NAMES

    def array_signature(self, x: mx.array) -> object:
        return x.shape, _NAMES.get(x.dtype)

    def from_numpy(self, x: NDArray[Any]) -> mx.array:
        self.expect_room(x.shape, MLX_DTYPES[x.dtype.name])
        _holdable(x.shape)
        host = np.require(x, requirements=("C_CONTIGUOUS", "ALIGNED"))
        # NumPy lets a contiguous array have any stride on an axis of size 1, and MLX doesn't.
        return from_host(host.copy() if min(host.strides, default=0) < 0 else host)

    def to_numpy(self, x: mx.array) -> NDArray[Any]:
        return on_host(x)

    def dtype_of(self, x: mx.array) -> str:
        return _NAMES[x.dtype]

    def contiguous(self, x: mx.array) -> mx.array:
        return self.fitting(mx.contiguous(x, stream=self.device))

    def cast(self, x: mx.array, dtype: str) -> mx.array:
        return self.fitting(x.astype(MLX_DTYPES[dtype], stream=self.device))

    def synchronize(self, x: mx.array) -> None:
        compute(mx.eval, x)

    def full(self, shape: Shape, value: float, dtype: str) -> mx.array:
        self.expect_room(shape, MLX_DTYPES[dtype])
        if 0 in _holdable(shape):  # Not lazy, so that a new cache can go to any thread.
            return from_host(np.empty(shape, numpy_dtype(dtype)))
        with np.errstate(over="ignore"):
            element = from_host(np.array(value, numpy_dtype(dtype)))
        return mx.full(shape, element, stream=self.device) if shape else element

    def arange(self, count: int) -> mx.array:
        return self.fitting(mx.arange(0, count, dtype=mx.int32, stream=self.device))

    def reshape(self, x: mx.array, shape: Shape) -> mx.array:
        return self.fitting(mx.reshape(x, _holdable(shape), stream=self.device))

    def permute(self, x: mx.array, axes: Shape) -> mx.array:
        return mx.transpose(x, axes, stream=self.device)

    def expand(self, x: mx.array, shape: Shape) -> mx.array:
        return mx.broadcast_to(x, _holdable(shape), stream=self.device)

    def slice(self, x: mx.array, axis: int, start: int, stop: int, step: int) -> mx.array:
        # Indexing takes no device, but a view has nothing to compute.
        span = builtins.slice(start, stop, min(step, stop - start + 1))  # MLX's have 32 bits.
        return x[(builtins.slice(None),) * axis + (span,)]

    def concat(self, arrays: Sequence[mx.array], axis: int) -> mx.array:
        first = arrays[0].shape
        _holdable((*first[:axis], sum(x.shape[axis] for x in arrays), *first[axis + 1 :]))
        return self.fitting(mx.concatenate(list(arrays), axis, stream=self.device))

    def take(self, x: mx.array, indices: mx.array, axis: int) -> mx.array:
        if x.size == 0 or indices.size == 0:  # MLX refuses some of these.
            shape = *x.shape[:axis], indices.size, *x.shape[axis + 1 :]
            return self.full(shape, 0, _NAMES[x.dtype])
        return self.fitting(mx.take(x, indices, axis, stream=self.device))

    def put(
        self, destination: mx.array, indices: mx.array, values: mx.array, axis: int
    ) -> mx.array:
        if values.size == 0:
            return destination
        along = self.reshape(indices, tuple(-1 if i == axis else 1 for i in range(values.ndim)))
        if self.scheduler.is_plane(destination):
            self.scheduler.before_write([destination])
        # `destination` takes the result's place, or it would keep MLX from writing in place.
        destination[...] = mx.put_along_axis(destination, along, values, axis, stream=self.device)
        return destination

    add = _allocating(mx.add)
    sub = _allocating(mx.subtract)
    mul = _allocating(mx.multiply)
    div = _allocating(mx.divide)
    maximum = _allocating(mx.maximum)
    less = _allocating(mx.less)
    equal = _allocating(mx.equal)
    where = _allocating(mx.where)
    exp = _allocating(mx.exp)
    expm1 = _allocating(mx.expm1)
    log = _allocating(mx.log)
    log1p = _allocating(mx.log1p)
    sqrt = _allocating(mx.sqrt)
    tanh = _allocating(mx.tanh)
    sin = _allocating(mx.sin)
    cos = _allocating(mx.cos)
    sigmoid = _allocating(mx.sigmoid)
    matmul = _allocating(mx.matmul)

    def sum(self, x: mx.array, axis: int) -> mx.array:
        return mx.sum(x, axis, keepdims=True, stream=self.device)

    def max(self, x: mx.array, axis: int) -> mx.array:
        if x.size == 0:  # MLX refuses, though the axis itself isn't empty.
            return self.slice(x, axis, 0, 1, 1)
        return mx.max(x, axis, keepdims=True, stream=self.device)

    def dropout_mask(self, row_words: mx.array, key_words: mx.array, threshold: int) -> mx.array:
        with mx.stream(self.device):
            rows, keys = row_words.view(mx.uint32), key_words.view(mx.uint32)
            return self.fitting(self._stays(rows, keys, mx.array(threshold, mx.uint32)))

    def encode_int8(self, x: mx.array) -> mx.array:
        whole = mx.round(mx.clip(x, -127, 127, stream=self.device), stream=self.device)
        return mx.view(self.cast(whole, "int8"), mx.uint8, stream=self.device)

    def decode_int8(self, codes: mx.array) -> mx.array:
        return self.cast(mx.view(codes, mx.int8, stream=self.device), "float32")


class CpuPrimitives(MlxPrimitives):
    """On its CPU device, MLX's exp is off by up to 60 roundings, and its sums drift."""

    def exp(self, x: mx.array) -> mx.array:
        e = mx.array(math.e, mx.float64)
        return mx.power(e, self._doubled(x), stream=self.device).astype(x.dtype, stream=self.device)

    def sigmoid(self, x: mx.array) -> mx.array:
        return self.div(1, self.add(self.exp(self.mul(x, -1)), 1))

    def sum(self, x: mx.array, axis: int) -> mx.array:
        if x.dtype != mx.float32:
            return super().sum(x, axis)
        return self.cast(super().sum(self._doubled(x), axis), "float32")

    def matmul(self, a: mx.array, b: mx.array) -> mx.array:
        product = super().matmul(self._doubled(a), self._doubled(b))
        return product.astype(a.dtype, stream=self.device)

    def _doubled(self, x: mx.array) -> mx.array:
        return self.fitting(x.astype(mx.float64, stream=self.device))
