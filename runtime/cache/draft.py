"""A draft: caches as they will be once some new tokens are stored in every layer."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np

from ...backend_api.calls import CacheWriteCall, HostInts
from ...fallback.expr import Expr
from ...fallback.pages import store_keys
from ..dispatch import Dispatcher, Run
from .appends import lengthened, new_slots
from .batch import Batch
from .centers import Centers
from .copies import Copies, trimmed
from .new_keys import NewKeys
from .rotation import Rotations, rotate_on
from .section import Section, Slots
from .sequence import Entropies, Sequence
from .state import Cache, Held
from .states import NewStates


def _rotated(dispatcher: Dispatcher, turns: Rotations, call: CacheWriteCall) -> CacheWriteCall:
    p, rotate = dispatcher.primitives, rotate_on(dispatcher)
    key, value = (
        None
        if x is None
        else turns.turned(side, Expr(p, x).cast(call.dtype).widened().data, rotate=rotate)
        for side, x in enumerate((call.key, call.value))
    )
    return CacheWriteCall(call.planes, key, value, p.dtype_of(key), call.slots, call.codec)


def _slots_of_copies(sequences: list[Sequence], counts: list[int], width: int) -> Slots:
    """`[B, width]`. Outside a step, only the tokens that will keep their copies get any."""
    slots = np.full((len(counts), width), -1, np.int32)
    for line, sequence, count in zip(slots, sequences, counts, strict=True):
        places = sequence.positions - (sequence.next_position - count)
        line[places[places >= 0]] = sequence.pages.ids[places >= 0]
    return slots


class NewTokens:
    """The part of a draft that lies in one section of tokens."""

    def __init__(
        self, section: Section, sequences: list[Sequence], counts: list[int], padded_to: int | None
    ) -> None:
        self._section, self._sequences = section, sequences
        self._counts, self._padded_to = counts, padded_to
        keys = NewKeys(section, sequences, counts) if any(section.codecs) else None
        self._new_keys = keys if keys and keys.may_have_centers else None
        self._lay_out()

    def _lay_out(self) -> None:
        self.batch = Batch(self._section, tuple(self._sequences))
        self._writes: dict[Hashable, Run] = {}
        self._slots: Slots | None = None
        if self._section.holds_copies and self._padded_to and any(self._counts):
            self._slots = _slots_of_copies(self._sequences, self._counts, self._padded_to)
        elif any(counts := self._counts):
            self._slots = taken = new_slots(self._section, self._sequences, counts)[None]
            if (width := self._padded_to) and taken.size == len(counts) * width:
                self._slots = taken.reshape(-1, width)
            elif width:
                self._slots = np.full((len(counts), width), -1, np.int32)
                self._slots[np.arange(width) < np.array(counts)[:, None]] = taken[0]

    def store(
        self, dispatcher: Dispatcher, signature: Hashable, layer: int, key: Any, value: Any
    ) -> tuple[list[Any], list[Centers | None]]:
        """Gives the layer's planes, and each sequence's centers there if any may have some.

        With no `key`, the layer has been stored already.
        """
        section = self._section
        if section.unfinished:
            section.finish()
        planes = section.layers[layer]
        if self.batch.generation != section.generation:
            self._lay_out()
        if key is not None and self._slots is not None:
            fields = planes, key, value, section.dtype, self._slots, section.codecs[layer]
            call = tuple.__new__(CacheWriteCall, fields)
            if self._new_keys and value is not None:
                call = self._new_keys.centered(layer, call)
                signature = signature, call.key is key
            if turns := section.rotations[layer]:
                call = _rotated(dispatcher, turns, call)
            if (write := self._writes.get(signature)) is None:
                write = self._writes[signature] = self._bound_write(dispatcher, call)
            planes[:] = write(call)
        return planes.copy(), self._new_keys.centers_in(layer) if self._new_keys else []

    def _bound_write(self, dispatcher: Dispatcher, call: CacheWriteCall) -> Run:
        if call.value is not None:
            return dispatcher.route("update_cache", call)
        p = self._section.p
        return partial(store_keys, p, p.from_numpy(call.slots.ravel()))

    def sequences(self) -> list[Sequence]:
        """Once every layer is stored."""
        return self._new_keys.sequences() if self._new_keys else self._sequences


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
        self.caches, self.counts = caches, counts
        self.before = [cache.held for cache in caches]
        for cache in caches:
            cache.begin_edit()
        each = lengthened(caches, counts, padded_to is None, positions, entropy)
        self.parts: list[Any] = [
            NewStates(section, [x for held in self.before for x in held[number]], own, counts)
            if section.holds_states
            else NewTokens(section, own, counts, padded_to)
            for number, (section, own) in enumerate(zip(caches[0].pool.sections, each, strict=True))
        ]

    def copied(
        self, dispatcher: Dispatcher, signature: Hashable, layer: int, key: Any, value: Any
    ) -> Copies | None:
        """`NewTokens.store`, for a layer's exact copies if it has any. It counts in the pool."""
        pool = self.caches[0].pool
        if pool.copies is None or (own := pool.places_of_copies.get(layer)) is None:
            return None
        part: NewTokens = self.parts[pool.copies]
        pool.p.schedule(part.store(dispatcher, signature, own, key, value)[0], ())
        return part.batch.copies(own)

    def held(self) -> list[Held]:
        """What each cache is to hold, once every layer is stored."""
        each, first, sections = [], 0, self.caches[0].pool.sections
        by_section = [part.sequences() for part in self.parts]
        for cache in self.caches:
            rows, held = slice(first, first + len(cache.held[0])), []
            for section, sequences in zip(sections, by_section, strict=True):
                own = sequences[rows]
                if section.window_size is not None:
                    count = section.window_size - 1 + (cache.rollback or 0)
                    own = [x.between(x.next_position - count, x.next_position) for x in own]
                elif section.holds_copies:
                    own = [trimmed(x, cache.rollback) for x in own]
                held.append(tuple(own))
            each.append(tuple(held))
            first = rows.stop
        return each
