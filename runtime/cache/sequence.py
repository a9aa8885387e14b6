"""One sequence of a cache: which tokens, at which positions, in which pages. It never changes."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import HostInts
from .ledger import Lease
from .pool import PAGE_SIZE, Pool, pages_for, slots_of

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

    @property
    def positions(self) -> HostInts:
        return self.positions_from(0)

    def positions_from(self, first: int) -> HostInts:
        """Those of the tokens from index `first` on."""
        in_run = self.length - max(first, len(self.scattered))
        run = np.arange(self.next_position - in_run, self.next_position)
        return np.concatenate([self.scattered[first:], run])

    @property
    def entropy(self) -> Entropies:
        """A new array."""
        return np.concatenate(self.entropy_pieces or [np.full(self.length, np.nan, np.float32)])

    def index_of(self, position: int) -> int:
        """How many of the held tokens lie before `position`, which is at most `next_position`."""
        index = self.length - (self.next_position - position)
        return index if index >= len(self.scattered) else int(self.scattered.searchsorted(position))

    def slots(self, first: int, stop: int) -> NDArray[np.int32]:
        """The pool slots of tokens `first` to `stop`."""
        page, skipped = divmod(self.start + first, PAGE_SIZE)
        if 0 < stop - first <= PAGE_SIZE - skipped:  # As in decoding: all in one page.
            slot = self.pages.ids.item(page) * PAGE_SIZE + skipped
            return np.arange(slot, slot + stop - first, dtype=np.int32)
        slots = slots_of(self.pages.ids[page : pages_for(self.start + stop)])
        return slots[skipped : skipped + stop - first]

    def last_slot(self) -> int:
        page, within = divmod(self.start + self.length - 1, PAGE_SIZE)
        return self.pages.ids.item(page) * PAGE_SIZE + within

    def between(self, pool: Pool, low: int, high: int) -> "Sequence":
        """Only the tokens at positions `low` to `high`, in only the pages that they need."""
        if low <= self.window_floor and high == self.next_position:
            return self
        first, stop = self.index_of(low), self.index_of(high)
        page, start = divmod(self.start + first, PAGE_SIZE) if stop > first else (0, 0)
        ids = self.pages.ids[page : page + pages_for(start + stop - first)]
        return Sequence(
            self.pages if len(ids) == len(self.pages.ids) else pool.lease(ids),
            start,
            stop - first,
            high,
            self.scattered[first:stop],
            min(max(low, self.window_floor), high),
            (self.entropy[first:stop],) if self.entropy_pieces else (),
            self.next_entropy if high == self.next_position else math.nan,
        )

    def extended(self, count: int, entropy: Entropies | None) -> "Sequence":
        """With `count` more tokens, at least one. The caller sees that its pages have room."""
        pages, start, length, end, scattered, floor, pieces, next_entropy = self
        if entropy is None and (pieces or not math.isnan(next_entropy)):
            entropy = np.full(count, np.nan, np.float32)
            entropy[0] = next_entropy
        if entropy is not None:
            earlier = pieces if 0 < len(pieces) < _MAX_ENTROPY_PIECES else (self.entropy,)
            pieces = (*earlier, entropy)
        return Sequence(pages, start, length + count, end + count, scattered, floor, pieces)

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
        )

    def shared(self, pool: Pool) -> "Sequence":
        return self._replace(pages=pool.lease(self.pages.ids))


def empty_sequences(pool: Pool, count: int) -> tuple[Sequence, ...]:
    # A lease of no pages can be shared: nothing is ever written through it.
    return (Sequence(pool.lease(np.zeros(0, np.int32))),) * count
