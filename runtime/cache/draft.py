"""A draft: caches as they will be once some new tokens are stored in every layer."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ...backend_api.calls import CacheWriteCall, HostInts
from ..dispatch import Dispatcher, Run
from .appends import lengthened, new_slots
from .batch import Batch
from .centers import Centers
from .new_keys import NewKeys
from .pool import Slots
from .sequence import Entropies, Sequence
from .state import Cache


class Draft:
    """New tokens go into slots that no cache holds yet, so one that is dropped has nothing to undo,
    and just gives back its pages. Use it only while the pool is locked.
    """

    def __init__(
        self,
        caches: list[Cache],
        counts: list[int],
        padded_to: int | None = None,
        positions: HostInts | None = None,
        entropy: Entropies | None = None,
    ) -> None:
        """The tokens come packed, or else in a row of `padded_to` for each sequence."""
        self.caches, self.counts, self._padded_to = caches, counts, padded_to
        self.before = [cache.sequences for cache in caches]
        self._pool = pool = caches[0].pool
        for cache in caches:
            cache.begin_edit()
        culprit = "counts" if padded_to is None else "key"
        self._sequences = lengthened(caches, counts, culprit, positions, entropy)
        keys = NewKeys(pool, self._sequences, counts) if pool.codec else None
        self._new_keys = keys if keys and keys.may_have_centers else None
        self._lay_out()

    def _lay_out(self) -> None:
        self.batch = Batch(self._pool, tuple(self._sequences))
        self._writes: dict[Hashable, Run] = {}
        self._slots: Slots | None = None
        if any(counts := self.counts):
            self._slots = taken = new_slots(self._pool, self._sequences, counts)[None]
            if (width := self._padded_to) and taken.size == len(counts) * width:
                self._slots = taken.reshape(-1, width)
            elif width:
                self._slots = np.full((len(counts), width), -1, np.int32)
                self._slots[np.arange(width) < np.array(counts)[:, None]] = taken[0]

    def store(
        self, dispatcher: Dispatcher, signature: Hashable, layer: int, key: Any, value: Any
    ) -> tuple[list[Any], list[Centers | None]]:
        """Gives the layer's planes, and each sequence's centers there if any may have some."""
        pool, centers = self._pool, []
        if pool.unfinished:
            pool.finish()
        planes = pool.layers[layer]
        if self.batch.generation != pool.generation:
            self._lay_out()
        if self._slots is not None:
            fields = planes, key, value, pool.dtype, self._slots, pool.codec
            call = tuple.__new__(CacheWriteCall, fields)
            if self._new_keys:
                call, centers = self._new_keys.centered(layer, call), self._new_keys.centers[layer]
                signature = signature, call.key is key
            if (write := self._writes.get(signature)) is None:
                write = self._writes[signature] = dispatcher.route("update_cache", call)
            planes[:] = write(call)
        return planes.copy(), centers

    def sequences(self) -> list[Sequence]:
        """Once every layer is stored."""
        return self._new_keys.sequences() if self._new_keys else self._sequences
