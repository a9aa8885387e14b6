"""One sequence of a cache: which tokens, at which positions, in which pages. It never changes.

In a section of states, its "tokens" are the states that its last few tokens left.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import HostInts
from ...fallback.expr import Expr
from .centers import Centers, Layered, layered
from .form import PAGE_SIZE
from .ledger import Lease
from .section import Section, Slots

Entropies = NDArray[np.float32]
_MAX_ENTROPY_PIECES = 256


class Sequence(NamedTuple):
    """Token j lies `start + j` slots into the pages. Appending touches nothing that is long."""

    pages: Lease
    start: int = 0
    length: int = 0
    next_position: int = 0
    scattered: HostInts = np.zeros(0, np.int64)
    """The positions of the tokens before the last gap. The rest run up to `next_position`."""
    window_floor: int = 0
    """The window has dropped whatever lay before this position."""
    entropy_pieces: tuple[Entropies, ...] = ()
    """Together one entry a token, with NaN for none; or no pieces, if no token has any."""
    next_entropy: float = math.nan
    """That of the token to come, which the last one's logits already give."""
    centers: Layered = ()
    """What a quantised sequence's keys lack. Each center serves at least one held token."""

    @property
    def section(self) -> Section:
        section: Section = self.pages.ledger
        return section

    @property
    def positions(self) -> HostInts:
        return self.positions_from(0)

    def positions_from(self, first: int) -> HostInts:
        """Those of the tokens from index `first` on."""
        in_run = self.length - max(first, len(self.scattered))
        run = np.arange(self.next_position - in_run, self.next_position)
        return np.concatenate([self.scattered[first:], run])

    def position_at(self, index: int) -> int:
        if index < len(self.scattered):
            return int(self.scattered[index])
        return self.next_position - self.length + index

    def centers_in(self, layer: int) -> Centers | None:
        return self.centers[layer] if self.centers else None

    def first_keys(self, centers: Centers) -> HostInts:
        """`index_of` where each center's run begins."""
        in_run = centers.positions + (self.length - self.next_position)
        in_gaps = self.scattered.searchsorted(centers.positions)
        return np.where(in_run >= len(self.scattered), in_run, in_gaps)

    def keys(self, layer: int, indices: HostInts) -> Expr:
        """Those of the tokens at these indices, as floats, `[H, len(indices), D]`."""
        keys = self.section.tokens(layer, 0, self.slots_at(indices))
        if centers := self.centers_in(layer):
            chosen = self.first_keys(centers)[1:].searchsorted(indices, "right")
            keys = keys + keys.wrap(centers.on_device(keys.p)).take(chosen, 1)
        return keys

    @property
    def entropy(self) -> Entropies:
        """A new array."""
        return np.concatenate(self.entropy_pieces or [np.full(self.length, np.nan, np.float32)])

    def index_of(self, position: int) -> int:
        """How many of the held tokens lie before `position`, which is at most `next_position`."""
        index = self.length - (self.next_position - position)
        return index if index >= len(self.scattered) else int(self.scattered.searchsorted(position))

    def indices_of(self, positions: HostInts) -> HostInts:
        """The index of the token at each of these positions, or -1 where none is held."""
        indices, before = self.length - (self.next_position - positions), len(self.scattered)
        if not before:
            return np.maximum(indices, -1)
        in_gaps = self.scattered.searchsorted(positions)
        in_gaps[self.scattered.take(in_gaps, mode="clip") != positions] = -1
        return np.where(indices >= before, indices, in_gaps)

    def slots(self, first: int, stop: int) -> Slots:
        """Those of tokens `first` to `stop`."""
        section = self.section
        page, skipped = divmod(self.start + first, section.page_size)
        slots = section.slots_of(self.pages.ids[page : section.pages_for(self.start + stop)])
        return slots[skipped : skipped + stop - first]

    def slots_at(self, indices: HostInts) -> Slots:
        pages, within = np.divmod(self.start + indices, PAGE_SIZE)
        slots: Slots = (self.pages.ids[pages] * PAGE_SIZE + within).astype(np.int32)
        return slots

    def last_slot(self) -> int:
        size: int = self.pages.ledger.page_size
        page, within = divmod(self.start + self.length - 1, size)
        return self.pages.ids.item(page) * size + within

    def between(self, low: int, high: int) -> "Sequence":
        """Only the tokens at positions `low` to `high`, in only the pages that they need."""
        if low <= self.window_floor and high == self.next_position:
            return self
        section, first, stop = self.section, self.index_of(low), self.index_of(high)
        page, start = divmod(self.start + first, section.page_size) if stop > first else (0, 0)
        ids = self.pages.ids[page : page + section.pages_for(start + stop - first)]
        centers: Layered = ()
        if self.centers and stop > first:
            ends = self.position_at(first), self.position_at(stop - 1)
            centers = layered([x and x.between(*ends) for x in self.centers])
        return Sequence(
            self.pages if len(ids) == len(self.pages.ids) else section.lease(ids),
            start,
            stop - first,
            high,
            self.scattered[first:stop],
            min(max(low, self.window_floor), high),
            (self.entropy[first:stop],) if self.entropy_pieces else (),
            self.next_entropy if high == self.next_position else math.nan,
            centers,
        )

    def extended(self, count: int, entropy: Entropies | None) -> "Sequence":
        """With `count` more tokens, at least one. The caller sees that its pages have room."""
        pages, start, length, end, scattered, floor, pieces, next_entropy, centers = self
        if entropy is None and (pieces or not math.isnan(next_entropy)):
            entropy = np.full(count, np.nan, np.float32)
            entropy[0] = next_entropy
        if entropy is not None:
            earlier = pieces if 0 < len(pieces) < _MAX_ENTROPY_PIECES else (self.entropy,)
            pieces = (*earlier, entropy)
        length, end = length + count, end + count
        return Sequence(pages, start, length, end, scattered, floor, pieces, math.nan, centers)

    def holding(
        self, pages: Lease, start: int, positions: HostInts, entropy: Entropies | None
    ) -> "Sequence":
        """With other tokens, from `start` slots into `pages`."""
        run = np.arange(self.next_position - len(positions), self.next_position)
        return self._replace(
            pages=pages,
            start=start,
            length=len(positions),
            scattered=positions[positions != run],
            entropy_pieces=() if entropy is None else (entropy,),
            centers=layered([x and x.only_for(positions) for x in self.centers]),
        )

    def shared(self) -> "Sequence":
        return self._replace(pages=self.section.lease(self.pages.ids))
