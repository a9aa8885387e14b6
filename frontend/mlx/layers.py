"""What mlx-lm sees of our pages: an object for each layer, like its `KVCache` or `BatchKVCache`."""

import copy
import sys
import weakref
from typing import Any, Self

import mlx.core as mx

from ..backend_api import ArgumentError, KVCache
from ..backend_api.checks import values as value_checks
from .batches import Source, joined
from .drop_in import options_for
from .pages import Pages, Pair
from .stand_ins import Fetch, StandIn


class Shared:
    """What the paged layers of one request, or of one batch, have in common."""

    def __init__(self, pages: Pages, layers: int, is_batch: bool = False) -> None:
        self.pages, self.layers, self.is_batch = pages, layers, is_batch
        self.fetches: dict[int, Fetch] = {}
        self.masks: dict[int | None, tuple[list[int], mx.array]] = {}
        """By window size, a batch's latest mask, and the lengths that it leads to."""
        self.right_padding: list[int] = []
        self.asked: dict[int, Any] = {}
        self.offspring: Any = None
        """A weak reference to what `merge` or `extract` is making, layer by layer."""

    def once_all_ask(self, layer: int, argument: Any) -> dict[int, Any] | None:
        """mlx-lm edits one layer after another. The last of them is given all their arguments."""
        self.asked[layer] = argument
        if len(self.asked) < self.layers:
            return None
        asked, self.asked = self.asked, {}
        return asked

    def like(self, pages: Pages, is_batch: bool) -> "Shared":
        other = Shared(pages, self.layers, is_batch)
        other.fetches = dict(self.fetches)
        return other

    def __deepcopy__(self, memo: Any) -> "Shared":
        self.pages.end_call()
        other = self.like(self.pages.with_rows([*range(len(self.pages.lengths))]), self.is_batch)
        other.right_padding = self.right_padding
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle may go to a process where the model's attention has not been wrapped."""
        return Shared, (self.pages, self.layers, self.is_batch)


def _refuse_unsupported_options() -> None:
    """mlx-lm shows a cache `kv_bits` only after `quantized_kv_start` tokens, and `max_kv_size`
    never. Its generators' variables are the only way to refuse those before any work is lost.
    """
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if (
            frame.f_code.co_name.endswith("generate_step")
            and frame.f_globals.get("__name__") == "mlx_lm.generate"
        ):
            if (bits := frame.f_locals.get("kv_bits")) is not None:
                _codec_of(bits)
            if (size := frame.f_locals.get("max_kv_size")) is not None:
                raise ArgumentError(
                    f"max_kv_size is {size}, but a PagedCache keeps every token; leave it out"
                )


def _codec_of(bits: int) -> str:
    if bits not in (4, 8):
        raise ArgumentError(f"kv_bits is {bits}; a PagedCache has codecs of 4 and 8 bits")
    return f"int{bits}"


class _State(dict[str, Any]):
    """`KVCache.state`, gathered only for `save_prompt_cache`, which asks for the items.

    mlx-lm also evaluates the state after each chunk of a prompt. `mx.eval` finds this dict empty,
    which spares a copy of the whole cache. The pages are being computed already.
    """

    def __init__(self, layer: "PagedLayer") -> None:
        self._layer = layer

    def items(self) -> Any:
        layer = self._layer
        if not isinstance(layer.offset, int):
            raise ArgumentError("a batch can't be saved; extract a request's cache and save that")
        return {"0": layer.keys, "1": layer.values, "2": layer.offset}.items()


class PagedLayer:
    """`layer` counts the paged layers."""

    def __init__(self, shared: Shared, layer: int) -> None:
        self._shared, self._layer, self._updates = shared, layer, 0

    @property
    def pages(self) -> KVCache | None:
        """The first row's cache, which has all the paged layers. None until tokens come."""
        self._shared.pages.end_call()
        return next(iter(self._shared.pages.rows), None)

    @property
    def offset(self) -> Any:
        return mx.array(self._lengths()) if self._shared.is_batch else self.size()

    @property
    def version(self) -> tuple[list[int], int]:
        return self._lengths(), self._updates

    def _lengths(self) -> list[int]:
        return self._shared.pages.lengths_in(self._layer)

    def size(self) -> int:
        return max(self._lengths(), default=0)

    def empty(self) -> bool:
        return self._shared.pages.form is None and self._layer not in self._shared.pages.first

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        if self._layer == 0:
            _refuse_unsupported_options()
        if self._shared.asked:
            raise ArgumentError(
                "only some of the cache's layers were edited; they share pages, so trim all of "
                "them alike, as trim_prompt_cache does"
            )
        self._shared.pages.add(self._layer, keys, values)
        self._updates += 1
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, Any]:
        fetches, form = self._shared.fetches, self._shared.pages.form
        if form and (fetch := fetches.get(self._layer)) and fetch.was_passed_on:
            record = form.records[form.layers.index(self._layer)]
            rows = len(self._lengths()), record.num_heads, self.size()
            dtype, dims = getattr(mx, form.dtype), (record.head_dim, record.value_dim)
            k, v = (StandIn(self, side, (*rows, dim), dtype) for side, dim in enumerate(dims))
            return k, v
        keys, values = map(copy.copy, self.gathered())
        fetches[self._layer] = Fetch(keys, values)
        return keys, values

    def gathered(self) -> Pair:
        return self._shared.pages.gathered(self._layer)

    def attention(self, q: mx.array, scale: float, mask: Any, sinks: mx.array | None) -> Any:
        options = options_for(mask, q.dtype)
        for size, (lengths, made) in self._shared.masks.items():
            if mask is made and lengths == self._lengths():  # A step knows its rows' lengths.
                options = {"causal": True, "window": size and (size - 1, 0)}
        options = {"causal": False, "scale": scale, "sinks": sinks, **options}
        return self._shared.pages.attention(self._layer, q, options)

    def make_mask(self, count: int, return_array: bool = False, window_size: Any = None) -> Any:
        from mlx_lm.models import base, cache

        if not self._shared.is_batch:
            return cache.create_attention_mask(count, self.size(), return_array, window_size)
        padding = self.left_padding
        mask = base.create_causal_mask(count, self.size(), window_size, left_padding=padding)
        self._shared.masks[window_size] = [length + count for length in self._lengths()], mask
        return mask

    def is_trimmable(self) -> bool:
        return True

    def trim(self, count: int) -> int:
        pages = self._shared.pages
        pages.end_call()
        count = min(self.size(), value_checks.integer("the number of tokens to trim", count, 0))
        if counts := self._shared.once_all_ask(self._layer, count):
            if len({*counts.values()}) > 1:
                raise ArgumentError("the cache's layers share pages, so trim all of them alike")
            pages.drop_latest([count] * len(pages.rows))
        return count

    def to_quantized(self, group_size: int = 64, bits: int = 4) -> Self:
        """For `kv_bits`. It is called at every step, and a scale always covers a whole head."""
        self._shared.pages.quantize(_codec_of(bits))
        return self

    @property
    def nbytes(self) -> int:
        """An equal share of the whole."""
        self._shared.pages.end_call()
        return sum(row.nbytes for row in self._shared.pages.rows) // self._shared.layers

    @property
    def state(self) -> _State:
        self._shared.pages.end_call()
        return _State(self)

    # mlx-lm's own caches read these when they take one of ours into their batch.

    @property
    def keys(self) -> mx.array | None:
        return None if self.empty() else self.gathered()[0]

    @property
    def values(self) -> mx.array | None:
        return None if self.empty() else self.gathered()[1]

    @property
    def left_padding(self) -> mx.array:
        return self.size() - mx.array(self._lengths())

    _idx = property(size)

    # BatchGenerator calls each of these for every layer in turn.

    def merge(self, caches: list[Any]) -> Self:
        if self._layer == 0:
            batch = self._shared.like(Pages(self._shared.pages.be, self._shared.pages.codec), True)
            self._shared.offspring = weakref.ref(batch)
        merged = type(self)(self._shared.offspring(), self._layer)
        merged._join(caches)
        return merged

    def extend(self, other: Any) -> None:
        if isinstance(other, PagedLayer):
            self._join([self, other])
        else:
            rows = range(len(other.offset))
            self._join([self, *(None if other.empty() else other.extract(row) for row in rows)])

    def _join(self, caches: list[Any]) -> None:
        shared = self._shared
        if by_layer := shared.once_all_ask(self._layer, caches):
            sources: list[Source] = []
            for index, first in enumerate(by_layer[0]):
                if isinstance(first, PagedLayer):
                    sources.append(first._shared.pages)
                    shared.fetches = first._shared.fetches | shared.fetches
                elif first is None or first.empty():
                    sources.append({})
                else:
                    sources.append({n: x[index].keys_and_values() for n, x in by_layer.items()})
            shared.pages = joined(shared.pages, sources)

    def filter(self, rows: list[int]) -> None:
        if self._shared.once_all_ask(self._layer, rows):
            self._shared.pages = self._shared.pages.with_rows(rows)

    def extract(self, row: int) -> Self:
        if self._layer == 0:
            request = self._shared.like(self._shared.pages.with_rows([row]), False)
            self._shared.offspring = weakref.ref(request)
        return type(self)(self._shared.offspring(), self._layer)

    def prepare(
        self, *, left_padding: Any = None, lengths: Any = None, right_padding: Any = None
    ) -> None:
        if left_padding is not None and any(left_padding):
            raise ArgumentError("left_padding is given, but a PagedCache is padded on the right")
        self._shared.right_padding = [*(right_padding or ())]

    def finalize(self) -> None:
        padding, self._shared.right_padding = self._shared.right_padding, []
        self._shared.pages.drop_latest(padding)

    def __repr__(self) -> str:
        return f"<a PagedCache's layer of {self.size()} tokens>"

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "pages" not in state:
            vars(self).update(state)
            return
        # In a pickle of version 0.1 each layer has a cache of its own, so it becomes mlx-lm's.
        from mlx_lm.models import cache

        plain = cache.KVCache()
        if state["pages"] is not None:
            plain.update_and_fetch(*state["_be"].get_cache(state["pages"]))
        self.__class__, self.__dict__ = type(plain), vars(plain)


class HintedLayer(PagedLayer):
    """For models that assign to `keys` and `values` only to have MLX evaluate them."""

    keys = property(PagedLayer.keys.fget, lambda self, hint: None)  # type: ignore[attr-defined]
    values = property(PagedLayer.values.fget, lambda self, hint: None)  # type: ignore[attr-defined]


# `save_prompt_cache` notes a layer's class by this name, and so writes what any mlx-lm can load.
PagedLayer.__name__ = HintedLayer.__name__ = "KVCache"
