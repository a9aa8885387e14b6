"""Lets mlx-lm's attention function read the pages in place.

mlx-lm's models fetch K and V from a cache, and then pass them to that function. It is wrapped, and
once a layer has been seen to pass them on unchanged, the cache gives it stand-ins.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ..backend_api import ArgumentError


class Fetch:
    """Notes whether some K and V reach the attention function unchanged."""

    def __init__(self, keys: mx.array, values: mx.array) -> None:
        self.was_passed_on = False
        self.arrays = weakref.ref(keys), weakref.ref(values)
        _fetches[id(keys)] = self


_fetches = weakref.WeakValueDictionary[int, Fetch]()
"""By the id of the keys."""


class StandIn:
    """For a layer's K (side 0) or V (side 1). A model that looks into it gets a gathered copy."""

    def __init__(self, layer: Any, side: int, shape: tuple[Any, ...], dtype: mx.Dtype) -> None:
        self.layer, self._side, self._version = layer, side, layer.version
        self.shape, self.dtype, self.ndim = shape, dtype, 4

    def pairs_with(self, values: "StandIn") -> bool:
        is_current = self._version == values._version == self.layer.version
        return is_current and self.layer is values.layer and (self._side, values._side) == (0, 1)

    def __mlx_array__(self) -> mx.array:
        if self._version != self.layer.version:
            raise ArgumentError("the cache has changed since these keys were fetched; fetch again")
        gathered: mx.array = self.layer.gathered()[self._side]
        return gathered

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__mlx_array__(), name)

    def __getitem__(self, index: Any) -> mx.array:
        return self.__mlx_array__()[index]


def reading_pages(original: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """It passes on every call that has nothing of ours."""

    @functools.wraps(original)
    def attend(
        queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Any,
        sinks: mx.array | None = None,
    ) -> Any:  # fmt: skip
        if isinstance(keys, StandIn) and isinstance(values, StandIn) and keys.pairs_with(values):
            if queries.dtype != keys.dtype:
                queries = queries.astype(mx.result_type(queries, keys.dtype))
            return keys.layer.attention(queries, scale, mask, sinks)
        fetch = _fetches.get(id(keys))
        if fetch and fetch.arrays[0]() is keys and fetch.arrays[1]() is values:
            fetch.was_passed_on = True
        keys, values = (x.__mlx_array__() if isinstance(x, StandIn) else x for x in (keys, values))
        return original(queries, keys, values, cache, scale, mask, sinks)

    return attend
