"""A prompt cache for mlx-lm, on our pages.

mlx-lm's models fetch K and V from a cache, and then pass them to its attention function. That
function is wrapped, and once a layer has been seen to pass them on unchanged, the cache gives it
stand-ins, for which the wrapper reads the pages in place.
"""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any, Self

import mlx.core as mx

from ..backend_api import ArgumentError, ArgumentTypeError, KVCache
from ..backend_api.checks import cache as cache_checks
from ..backend_api.checks import values as value_checks
from .drop_in import options_for
from .functional import backend_named
from .layers import Fetch, FirstTokens, Layers
from .pages import Pages


class PagedCache(list[Any]):
    """A `prompt_cache` for mlx-lm's generation. `codec` is "fp8" or "int8".

    Layers with full attention share one of our caches, and all others keep mlx-lm's own.
    `copy.deepcopy` gives a cache that shares the pages until it writes to them.
    """

    def __init__(self, model: Any, *, codec: str | None = None, backend: str = "metal") -> None:
        from mlx_lm.models import base, cache

        if not hasattr(model, "layers") or not hasattr(model, "modules"):
            raise ArgumentTypeError(
                f"model is {value_checks.describe(model)}; give one that mlx_lm.load returns"
            )
        layers = Layers(backend_named(backend), cache_checks.codec(codec))
        super().__init__(
            PagedLayer(layers, index) if type(layer) is cache.KVCache else layer
            for index, layer in enumerate(cache.make_prompt_cache(model))
        )
        if not any(isinstance(layer, PagedLayer) for layer in self):
            raise ArgumentError("model has no layer with a plain KV cache; use mlx-lm's own cache")
        function, original = "scaled_dot_product_attention", base.scaled_dot_product_attention
        for name in {type(module).__module__ for module in model.modules()}:
            names = vars(sys.modules[name])
            if names.get(function) is original:
                names[function] = _reading_pages(base.scaled_dot_product_attention)


def _reading_pages(original: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """It passes on every call that has nothing of ours."""

    @functools.wraps(original)
    def attend(
        queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Any,
        sinks: mx.array | None = None,
    ) -> mx.array:  # fmt: skip
        if isinstance(keys, _StandIn) and isinstance(values, _StandIn) and keys.pairs_with(values):
            return keys.layer.attention(queries, scale, mask, sinks)
        Fetch.notice(keys, values)
        keys, values = (x.__mlx_array__() if isinstance(x, _StandIn) else x for x in (keys, values))
        return original(queries, keys, values, cache, scale, mask, sinks)

    return attend


class _StandIn:
    """For a layer's K (side 0) or V (side 1). A model that looks into it gets a gathered copy."""

    def __init__(self, layer: "PagedLayer", side: int, pages: Pages) -> None:
        self.layer, self._side, self._version = layer, side, layer.version
        self.shape = *pages.form[:2], self._version[0], pages.form[2 + side]
        self.dtype, self.ndim = pages.dtype, 4

    def pairs_with(self, values: "_StandIn") -> bool:
        is_current = self._version == values._version == self.layer.version
        return is_current and self.layer is values.layer and (self._side, values._side) == (0, 1)

    def __mlx_array__(self) -> mx.array:
        if self._version != self.layer.version:
            raise ArgumentError("the cache has changed since these keys were fetched; fetch again")
        return self.layer.gathered()[self._side]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__mlx_array__(), name)

    def __getitem__(self, index: Any) -> mx.array:
        return self.__mlx_array__()[index]


class PagedLayer:
    """Stands for mlx-lm's `KVCache`."""

    def __init__(self, layers: Layers, index: int) -> None:
        self._layers, self._index, self._updates = layers, index, 0
        self._fetch: Fetch | None = None

    @property
    def pages(self) -> KVCache | None:
        """The cache that has this layer, and perhaps others. None until the first tokens come."""
        place = self._layers.place(self._index)
        return place[0].cache if place else None

    @property
    def offset(self) -> int:
        if place := self._layers.places.get(self._index):
            return place[0].offsets[place[1]]
        first = self._layers.first.get(self._index)
        return first.k.shape[2] if first else 0

    @property
    def version(self) -> tuple[int, int]:
        return self.offset, self._updates

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        self._updates += 1
        if place := self._layers.place(self._index):
            place[0].add(place[1], keys, values)
            return self.keys_and_values()
        # Left lazy, they would belong to this thread or transform.
        mx.async_eval(keys, values)  # type: ignore[no-untyped-call]
        self._fetch = Fetch(keys, values)
        first = FirstTokens(copy.copy(keys), copy.copy(values), self._fetch)
        self._layers.first[self._index] = first
        return keys, values

    def keys_and_values(self) -> tuple[Any, Any]:
        if self._fetch and self._fetch.reads:
            pages = self._filled()[0]
            return _StandIn(self, 0, pages), _StandIn(self, 1, pages)
        arrays = self.gathered()
        self._fetch = Fetch(*arrays)
        return arrays

    def gathered(self) -> tuple[mx.array, mx.array]:
        pages, layer = self._filled()
        return pages.gathered(layer)

    def attention(self, q: mx.array, scale: float, mask: Any, sinks: mx.array | None) -> mx.array:
        pages, layer = self._filled()
        if q.dtype != pages.dtype:
            q = q.astype(mx.result_type(q, pages.dtype))
        options = {"causal": False, "scale": scale, "sinks": sinks, **options_for(mask, q.dtype)}
        out: mx.array = pages.attention(layer, q, options)
        return out

    def make_mask(self, count: int, return_array: bool = False, window_size: Any = None) -> Any:
        from mlx_lm.models.cache import create_attention_mask

        return create_attention_mask(count, self.offset, return_array, window_size)

    def is_trimmable(self) -> bool:
        return True

    def trim(self, count: int) -> int:
        count = value_checks.integer("the number of tokens to trim", count, 0)
        if place := self._layers.place(self._index):
            place[0].end_call()
            count = min(count, self.offset)
            place[0].trim(place[1], count)
        return count if place else 0

    def to_quantized(self, group_size: int = 64, bits: int = 4) -> Self:
        """For `kv_bits`. It is called at every step, and a scale always covers a whole head."""
        if bits != 8:
            raise ArgumentError(f"kv_bits is {bits}; a PagedCache has only 8-bit codecs")
        self._layers.quantize()
        return self

    def size(self) -> int:
        return self.offset

    def empty(self) -> bool:
        return self._index not in self._layers.first and self._index not in self._layers.places

    @property
    def nbytes(self) -> int:
        place = self._layers.place(self._index)
        return place[0].cache.nbytes // len(place[0].offsets) if place else 0

    @property
    def state(self) -> Self:
        """mlx-lm evaluates this after each chunk of a prompt. Arrays would be a second copy of the
        cache, whose pages are being computed already. `save_prompt_cache` refuses it, by its repr.
        """
        self._layers.place(self._index)
        return self

    def __repr__(self) -> str:
        return f"<a PagedCache's layer of {self.offset} tokens, which pickle can save>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedLayer":
        other = PagedLayer(copy.deepcopy(self._layers, memo), self._index)
        other._fetch = self._fetch
        return other

    def __getstate__(self) -> dict[str, Any]:
        """A pickle may go to a process where the model's attention has not been wrapped."""
        return vars(self) | {"_fetch": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "pages" in state:  # In the pickles of version 0.1, each layer has a cache of its own.
            layers, form = Layers(state["_be"], state["_codec"]), (*state["_sizes"], state["dtype"])
            if state["pages"] is not None:
                layers.places[0] = Pages(layers.be, state["pages"], form, 1), 0
            state = vars(PagedLayer(layers, 0))
        vars(self).update(state)

    def _filled(self) -> tuple[Pages, int]:
        place = self._layers.place(self._index)
        if place is None:
            raise ArgumentError("the cache holds no keys yet; call update_and_fetch first")
        return place
