"""A prompt cache for mlx-lm, on our pages.

mlx-lm's models fetch K and V from a cache, and then pass them to its attention function. That
function is wrapped, and once a layer has been seen to pass them on unchanged, the cache gives it
stand-ins, for which the wrapper reads the pages in place.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, Self

import mlx.core as mx

from ..backend_api import ArgumentError, ArgumentTypeError, Backend, KVCache
from ..backend_api.checks import cache as cache_checks
from ..backend_api.checks import values as value_checks
from .drop_in import options_for
from .functional import backend_named

_MOST_TOKENS = 2**30


class PagedCache(list[Any]):
    """A `prompt_cache` for mlx-lm's generation. `codec` is "fp8" or "int8".

    Layers with full attention get our pages, and all others keep mlx-lm's own caches.
    `copy.deepcopy` gives a cache that shares those pages until it writes to them.
    """

    def __init__(self, model: Any, *, codec: str | None = None, backend: str = "metal") -> None:
        from mlx_lm.models import base, cache

        if not hasattr(model, "layers") or not hasattr(model, "modules"):
            raise ArgumentTypeError(
                f"model is {value_checks.describe(model)}; give one that mlx_lm.load returns"
            )
        be, codec = backend_named(backend), cache_checks.codec(codec)
        super().__init__(
            PagedLayer(be, codec) if type(layer) is cache.KVCache else layer
            for layer in cache.make_prompt_cache(model)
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
        if isinstance(cache, PagedLayer):
            cache.notice(keys, values)
        keys, values = (x.__mlx_array__() if isinstance(x, _StandIn) else x for x in (keys, values))
        return original(queries, keys, values, cache, scale, mask, sinks)

    return attend


class _StandIn:
    """For a layer's K (side 0) or V (side 1). A model that looks into it gets a gathered copy."""

    def __init__(self, layer: "PagedLayer", side: int) -> None:
        self.layer, self._side, self._edits = layer, side, layer.edits
        self.shape, self.dtype, self.ndim = layer.shape(side), layer.dtype, 4

    def pairs_with(self, values: "_StandIn") -> bool:
        is_current = self._edits == values._edits == self.layer.edits
        return is_current and self.layer is values.layer and (self._side, values._side) == (0, 1)

    def __mlx_array__(self) -> mx.array:
        if self._edits != self.layer.edits:
            raise ArgumentError("the cache has changed since these keys were fetched; fetch again")
        return self.layer.gathered()[self._side]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__mlx_array__(), name)

    def __getitem__(self, index: Any) -> mx.array:
        return self.__mlx_array__()[index]


class PagedLayer:
    """Stands for mlx-lm's `KVCache`. `pages` is None until the first tokens come."""

    def __init__(self, be: Backend[mx.array], codec: str | None) -> None:
        self._be, self._codec = be, codec
        self.pages: KVCache | None = None
        self.offset = self.edits = 0
        self.dtype, self._sizes = mx.float32, (0, 0, 0, 0)
        self._is_read_in_place = False
        self._fetched: list[weakref.ref[mx.array]] = []

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        if self.pages is None:
            (batch, heads, _, dim), value_dim = keys.shape, values.shape[3]
            self.dtype, self._sizes = mx.result_type(keys, values), (batch, heads, dim, value_dim)
            self.pages = self._be.create_cache(
                batch, heads, _MOST_TOKENS, dim, dtype=self.dtype, value_dim=value_dim,
                codec=self._codec,
            )  # fmt: skip
        self._be.update_cache(self.pages, keys, values)
        self.offset += keys.shape[2]
        self.edits += 1
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, Any]:
        if self._is_read_in_place:
            return _StandIn(self, 0), _StandIn(self, 1)
        arrays = self.gathered()
        self._fetched = [weakref.ref(x) for x in arrays]
        return arrays

    def notice(self, keys: object, values: object) -> None:
        """These have reached mlx-lm's attention function."""
        if self._fetched and self._fetched[0]() is keys and self._fetched[1]() is values:
            self._is_read_in_place = True

    def gathered(self) -> tuple[mx.array, mx.array]:
        return self._be.get_cache(self._filled())

    def shape(self, side: int) -> tuple[int, ...]:
        return *self._sizes[:2], self.offset, self._sizes[2 + side]

    def attention(self, q: mx.array, scale: float, mask: Any, sinks: mx.array | None) -> mx.array:
        if q.dtype != self.dtype:
            q = q.astype(mx.result_type(q, self.dtype))
        options = {"causal": False, "scale": scale, "sinks": sinks, **options_for(mask, q.dtype)}
        out: mx.array = self._be.cache_attention(q, self._filled(), **options)
        return out

    def make_mask(self, count: int, return_array: bool = False, window_size: Any = None) -> Any:
        from mlx_lm.models.cache import create_attention_mask

        return create_attention_mask(count, self.offset, return_array, window_size)

    def is_trimmable(self) -> bool:
        return True

    def trim(self, count: int) -> int:
        count = min(self.offset, value_checks.integer("the number of tokens to trim", count, 0))
        if count:
            self._be.truncate_cache(self._filled(), self.offset - count)
            self.offset -= count
            self.edits += 1
        return count

    def to_quantized(self, group_size: int = 64, bits: int = 4) -> Self:
        """For `kv_bits`. It is called at every step, and a scale always covers a whole head."""
        if bits != 8:
            raise ArgumentError(f"kv_bits is {bits}; a PagedCache has only 8-bit codecs")
        if self._codec is None:
            if self.pages is not None:
                self._be.quantize_cache_int8(self.pages)
            self._codec = "int8"
        return self

    def size(self) -> int:
        return self.offset

    def empty(self) -> bool:
        return self.pages is None

    @property
    def nbytes(self) -> int:
        return 0 if self.pages is None else self.pages.nbytes

    @property
    def state(self) -> Self:
        """mlx-lm evaluates this after each chunk of a prompt. Arrays would be a second copy of the
        cache, whose pages are being computed already. `save_prompt_cache` refuses it, by its repr.
        """
        return self

    def __repr__(self) -> str:
        return f"<a PagedCache's layer of {self.offset} tokens, which pickle can save>"

    def __getstate__(self) -> dict[str, Any]:
        """A copy may go to a process where the model's attention has not been wrapped."""
        dtype = str(self.dtype).removeprefix("mlx.core.")
        return vars(self) | {"dtype": dtype, "_fetched": [], "_is_read_in_place": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, dtype=getattr(mx, state["dtype"]))

    def _filled(self) -> KVCache:
        if self.pages is None:
            raise ArgumentError("the cache holds no keys yet; call update_and_fetch first")
        return self.pages
