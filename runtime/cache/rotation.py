"""Turns vectors into the axes that int4 stores them in, and back."""

from collections.abc import Callable
from typing import Any

from ...backend_api.calls import LinearCall
from ...backend_api.codes import INT4, CodecName, rotation, sides_of
from ...backend_api.dtypes import numpy_dtype
from ...backend_api.layers import LatentLayer, Layer
from ...backend_api.primitives import AllPrimitives
from ..dispatch import Dispatcher
from .form import head_sizes

Rotate = Callable[[Any, Any], Any]
"""Like the primitive `rotate`."""


def rotate_on(dispatcher: Dispatcher) -> Rotate:
    if dispatcher.invariant is None:
        return dispatcher.primitives.rotate
    return lambda x, matrix: dispatcher.run("linear", LinearCall(x, matrix))


class Rotations:
    """Those of one kind of layer. Side 0 is K and q, and side 1 is V and the output."""

    def __init__(self, p: AllPrimitives, record: Layer, codec: CodecName) -> None:
        self._p, (dim, value_dim) = p, head_sizes(record)[1]
        of_keys = (value_dim, dim - value_dim) if isinstance(record, LatentLayer) else (dim,)
        pairs = zip((of_keys, (value_dim,)), sides_of(codec), strict=True)
        self._widths = [widths if own == INT4 else None for widths, own in pairs]
        self._matrices: dict[tuple[int, str, bool], Any] = {}

    def turned(self, side: int, x: Any, back: bool = False, rotate: Rotate | None = None) -> Any:
        """`x` is float32 or float64. A side that has 8 bits is stored as it is."""
        if (widths := self._widths[side]) is None:
            return x
        key = side, self._p.dtype_of(x), back
        if (matrix := self._matrices.get(key)) is None:
            on_host = rotation(*widths).T if back else rotation(*widths)
            matrix = self._p.from_numpy(on_host.astype(numpy_dtype(key[1]), order="C"))
            self._p.synchronize(matrix)
            self._matrices[key] = matrix
        return (rotate or self._p.rotate)(x, matrix)


def rotations_of(p: AllPrimitives, record: Layer, codec: CodecName | None) -> Rotations | None:
    return Rotations(p, record, codec) if codec and INT4 in sides_of(codec) else None
