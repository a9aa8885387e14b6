"""A whole backend from the primitives alone. NumPy stands in for your device's library."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anyattn

Shape = tuple[int, ...]
quietly = np.errstate(all="ignore")  # Infinities and NaN are ordinary values, not warnings.


class Box:
    """An opaque array: no operators, no shape, no indexing. anyattn needs none of them."""

    def __init__(self, data: Any) -> None:
        self._data: NDArray[Any] = np.asarray(data)


def elementwise(function: Callable[..., Any]) -> Callable[..., Box]:
    return quietly(lambda self, *boxes: Box(function(*(box._data for box in boxes))))


class BoxedPrimitives:
    array_type = Box
    dtypes = ("float32", "int32", "bool", "uint8")

    # The boundary.

    def from_numpy(self, x: NDArray[Any]) -> Box:
        return Box(x)

    def to_numpy(self, x: Box) -> NDArray[Any]:
        return x._data

    def dtype_of(self, x: Box) -> str:
        return x._data.dtype.name

    def shape(self, x: Box) -> Shape:
        return x._data.shape

    @quietly
    def cast(self, x: Box, dtype: str) -> Box:
        return Box(x._data.astype(dtype))

    def synchronize(self, x: Box) -> None:
        """A device that queues its work would wait for it here."""

    # Making and moving.

    @quietly
    def full(self, shape: Shape, value: float, dtype: str) -> Box:
        return Box(np.full(shape, value, dtype))

    def arange(self, count: int) -> Box:
        return Box(np.arange(count, dtype="int32"))

    def reshape(self, x: Box, shape: Shape) -> Box:
        return Box(x._data.reshape(shape))

    def permute(self, x: Box, axes: Shape) -> Box:
        return Box(x._data.transpose(axes))

    def slice(self, x: Box, axis: int, start: int, stop: int, step: int) -> Box:
        return Box(x._data.swapaxes(0, axis)[start:stop:step].swapaxes(0, axis))

    def concat(self, arrays: Sequence[Box], axis: int) -> Box:
        return Box(np.concatenate([x._data for x in arrays], axis))

    def take(self, x: Box, indices: Box, axis: int) -> Box:
        return Box(x._data.take(indices._data, axis))

    def put(self, destination: Box, indices: Box, values: Box, axis: int) -> Box:
        destination._data.swapaxes(0, axis)[indices._data] = values._data.swapaxes(0, axis)
        return destination

    # Arithmetic.

    add = elementwise(np.add)
    sub = elementwise(np.subtract)
    mul = elementwise(np.multiply)
    div = elementwise(np.divide)
    maximum = elementwise(np.maximum)
    less = elementwise(np.less)
    where = elementwise(np.where)
    exp = elementwise(np.exp)
    log = elementwise(np.log)
    sqrt = elementwise(np.sqrt)
    tanh = elementwise(np.tanh)
    sin = elementwise(np.sin)
    cos = elementwise(np.cos)

    @quietly
    def sum(self, x: Box, axis: int) -> Box:
        return Box(x._data.sum(axis, x._data.dtype, keepdims=True))

    def max(self, x: Box, axis: int) -> Box:
        return Box(x._data.max(axis, keepdims=True))

    @quietly
    def matmul(self, a: Box, b: Box) -> Box:
        return Box(a._data @ b._data)


def create() -> anyattn.Backend[Box]:
    return anyattn.GenericBackend(BoxedPrimitives(), name="boxed")
