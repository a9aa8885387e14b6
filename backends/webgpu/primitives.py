"""The primitives on WGSL. Reshaping, permuting, slicing and expanding make views."""

import operator
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ...backend_api.dtypes import FLOATS, HALVES, REQUIRED, numpy_dtype
from ...backend_api.primitives import Shape
from ...fallback.defaults import host_memory
from .device.array import Array
from .device.device import Device
from .dispatch.layout import packed
from .layers import elementwise, products, rows
from .layers.elementwise import apply

_MOST_KEPT_INTEGERS = 2**20


def _function(name: str) -> Callable[..., Array]:
    def run(self: object, x: Array) -> Array:
        return apply(f"{name}_of", x.dtype, x)

    return run


def _operator(name: str, dtype: str | None = None) -> Callable[..., Array]:
    on_floats, on_integers = f"{name}_floats", f"{name}_integers"

    def run(self: object, a: Array, b: Array) -> Array:
        own = a.layout.dtype
        return apply(on_floats if own in FLOATS else on_integers, dtype or own, a, b)

    return run


def _retyped(x: Array, dtype: str) -> Array:
    return x.view(x.layout._replace(dtype=dtype))


class WebGpuPrimitives:
    array_type = Array
    dtypes = REQUIRED | HALVES
    # No Python frames: every check calls these.
    shape = staticmethod(operator.attrgetter("layout.shape"))
    dtype_of = staticmethod(operator.attrgetter("layout.dtype"))
    array_signature = staticmethod(operator.attrgetter("layout.shape", "layout.dtype", "device"))
    strides = staticmethod(operator.attrgetter("layout.strides"))

    def __init__(self, device: Device) -> None:
        self.device = device
        self._read_integers: WeakKeyDictionary[Array, NDArray[Any]] = WeakKeyDictionary()
        """Every layer may be given the same lengths, and each read-back waits for the device."""

    def owns(self, x: object) -> bool:
        return type(x) is Array and x.device is self.device

    def total_memory(self) -> int | None:
        """WebGPU doesn't tell, but all adapters except a discrete GPU use the host's."""
        is_discrete = self.device.adapter.info["adapter_type"] == "DiscreteGPU"
        return None if is_discrete else host_memory()

    def from_numpy(self, x: NDArray[Any]) -> Array:
        return self.device.upload(x, x.dtype.name)

    def to_numpy(self, x: Array) -> NDArray[Any]:
        if x.dtype != "int32" or x.layout.size > _MOST_KEPT_INTEGERS:
            return self.device.read(elementwise.contiguous(x))
        if x not in self._read_integers:
            self._read_integers[x] = self.device.read(elementwise.contiguous(x))
        return self._read_integers[x].copy()

    def synchronize(self, x: Array) -> None:
        self.device.synchronize()

    def cast(self, x: Array, dtype: str) -> Array:
        function = "copy"
        if x.dtype in FLOATS and dtype not in FLOATS:
            function = "float_to_bool" if dtype == "bool" else "float_to_integer"
        elif dtype in FLOATS and x.dtype not in FLOATS:
            function = "integer_to_float"
        return apply(function, dtype, x)

    def full(self, shape: Shape, value: float, dtype: str) -> Array:
        with np.errstate(over="ignore"):
            constant = self.device.constant(np.array(value, numpy_dtype(dtype)).tobytes(), dtype)
        return elementwise.copy(constant, shape) if shape else constant.view(constant.layout)

    def arange(self, count: int) -> Array:
        return elementwise.generate(self.device.empty((count,), "int32"))

    def uniform(self, shape: Shape, seed: int | None) -> Array:
        # Mixed first, so that neighbouring seeds have nothing in common. None draws a new one.
        mixed = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        return elementwise.generate(self.device.empty(shape, "float32"), mixed)

    def contiguous(self, x: Array) -> Array:
        y = elementwise.contiguous(x)
        return y.view(packed(y.shape, y.dtype)._replace(offset=y.layout.offset))

    def permute(self, x: Array, axes: Shape) -> Array:
        return x.view(x.layout.permuted(axes))

    def expand(self, x: Array, shape: Shape) -> Array:
        return x.view(x.layout.expanded(shape))

    def slice(self, x: Array, axis: int, start: int, stop: int, step: int) -> Array:
        part = x.layout.sliced(axis, range(start, stop, step))
        return x.view(part if part.size else packed(part.shape, part.dtype))

    def concat(self, arrays: Sequence[Array], axis: int) -> Array:
        shape = list(arrays[0].shape)
        shape[axis] = sum(x.shape[axis] for x in arrays)
        y, start = self.device.empty(tuple(shape), arrays[0].dtype), 0
        for x in arrays:
            elementwise.copy_into(y, y.layout.sliced(axis, range(start, start + x.shape[axis])), x)
            start += x.shape[axis]
        return y

    reshape = staticmethod(elementwise.reshape)
    take = staticmethod(elementwise.take)

    def put(self, destination: Array, indices: Array, values: Array, axis: int) -> Array:
        self._read_integers.clear()  # This is the only op that changes an array.
        return elementwise.put(destination, indices, values, axis)

    matmul = staticmethod(products.matmul)

    add = _operator("add")
    sub = _operator("sub")
    mul = _operator("mul")
    div = _operator("div")
    maximum = _operator("maximum")
    less = _operator("less", "bool")
    equal = _operator("equal", "bool")
    exp = _function("exp")
    expm1 = _function("expm1")
    log = _function("log")
    log1p = _function("log1p")
    sqrt = _function("sqrt")
    tanh = _function("tanh")
    sin = _function("sin")
    cos = _function("cos")
    erfc = _function("erfc")

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return apply("choose", a.dtype, condition, a, b)

    def dropout_mask(self, row_words: Array, key_words: Array, threshold: int) -> Array:
        least = self.full((), threshold, "int32")
        return apply("dropout_stays", "bool", row_words, key_words, least)

    def encode_fp8(self, x: Array) -> Array:
        return _retyped(apply("copy", "fp8", x), "uint8")

    def encode_int8(self, x: Array) -> Array:
        return _retyped(apply("copy", "int8", x), "uint8")

    def decode_fp8(self, codes: Array) -> Array:
        return apply("copy", "float32", _retyped(codes, "fp8"))

    def decode_int8(self, codes: Array) -> Array:
        return apply("copy", "float32", _retyped(codes, "int8"))

    def sum(self, x: Array, axis: int) -> Array:
        if not x.shape[axis]:
            return self.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), 0, x.dtype)
        return rows.reduce(x, axis, "add")

    def max(self, x: Array, axis: int) -> Array:
        return rows.reduce(x, axis, "maximum")
