"""Which of a model's layers share a cache. The model's first call shows that."""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import mlx.core as mx

from ..backend_api import Backend
from .pages import Pages, form_of, new_cache


class Fetch:
    """Counts how often some K and V reach mlx-lm's attention function unchanged."""

    def __init__(self, keys: mx.array, values: mx.array) -> None:
        self.reads = 0
        self._arrays = weakref.ref(keys), weakref.ref(values)
        _fetches[id(keys)] = self

    @staticmethod
    def notice(keys: object, values: object) -> None:
        fetch = _fetches.get(id(keys))
        if fetch and fetch._arrays[0]() is keys and fetch._arrays[1]() is values:
            fetch.reads += 1


_fetches = weakref.WeakValueDictionary[int, Fetch]()
"""By the id of the keys."""


class FirstTokens(NamedTuple):
    k: mx.array
    v: mx.array
    fetch: Fetch


class Layers:
    """The paged layers of one `PagedCache`, by their index in it."""

    def __init__(self, be: Backend[mx.array], codec: str | None) -> None:
        self.be, self.codec = be, codec
        self.first: dict[int, FirstTokens] = {}
        """They wait here until the model's first call is over."""
        self.places: dict[int, tuple[Pages, int]] = {}

    def place(self, index: int) -> tuple[Pages, int] | None:
        """A layer's cache and its index in that, unless it has had no tokens."""
        if index in self.first:
            self._store_first_tokens()
        return self.places.get(index)

    def quantize(self) -> None:
        if self.codec is None:
            for pages in {pages for pages, _ in self.places.values()}:
                pages.end_call()
                self.be.quantize_cache_int8(pages.cache)
            self.codec = "int8"

    def _store_first_tokens(self) -> None:
        """A step lets each layer attend once. So a layer whose keys the model uses in any other way
        gets a cache of its own, whose step ends as soon as they are stored.
        """
        groups: dict[Hashable, list[int]] = {}
        for index, (k, v, fetch) in self.first.items():
            kind = (form_of(k, v), k.shape[2]) if fetch.reads == 1 else index
            groups.setdefault(kind, []).append(index)
        places = {}
        for group in groups.values():
            form = form_of(*self.first[group[0]][:2])
            cache = new_cache(self.be, form, len(group), self.codec)
            pages = Pages(self.be, cache, form, len(group))
            for layer, index in enumerate(group):
                pages.add(layer, *self.first[index][:2])
                places[index] = pages, layer
            pages.end_call()
        self.places, self.first = self.places | places, {}

    def __getstate__(self) -> dict[str, Any]:
        self._store_first_tokens()  # Copies then share those pages too.
        return vars(self)
