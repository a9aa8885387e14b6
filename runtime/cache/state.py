"""The cache object."""

import operator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import HostInts, Pages
from .pool import PAGE_SIZE, PageIds, Pool
from .scores import key_dissimilarity
from .sequence import Entropies, Sequence


class Update(NamedTuple):
    """The shape of a cache's last update, which tells a ragged batch's queries from padding."""

    tokens: int
    lengths: HostInts


class PageTable:
    """The sequences' pages as arrays. Most appends leave them as they were, so they are kept."""

    def __init__(self) -> None:
        self._pages: Pages | None = None
        self._ids: list[PageIds] = []
        self._starts: list[int] = []

    def of(self, pool: Pool, sequences: tuple[Sequence, ...]) -> Pages:
        ids, starts = (
            [sequence.pages.ids for sequence in sequences],
            [sequence.start for sequence in sequences],
        )
        pages = self._pages
        if pages is None or starts != self._starts or not all(map(operator.is_, ids, self._ids)):
            table = np.zeros((len(ids), max(map(len, ids), default=0)), np.int32)
            for i, own in enumerate(ids):
                table[i, : len(own)] = own
            pages = Pages(table, np.array(starts, np.int64), PAGE_SIZE, pool.dtype)
            self._pages, self._ids, self._starts = pages, ids, starts
        return pages


@dataclass(eq=False, repr=False)
class Cache:
    """Implements `KVCache`.

    An op builds new sequences on the side, writes only to slots that no sequence holds, and then
    calls `commit`, so one that fails has changed nothing.
    """

    pool: Pool
    sequences: tuple[Sequence, ...]
    max_seq_len: int
    window_size: int | None
    ragged_update: Update | None = None
    was_given_entropy: bool = False
    """It stays set when those tokens go, so that a threshold never changes scale unasked."""
    _table: PageTable = field(init=False, default_factory=PageTable)

    def commit(self, sequences: tuple[Sequence, ...], ragged_update: Update | None = None) -> None:
        self.sequences, self.ragged_update = sequences, ragged_update

    @property
    def longest(self) -> int:
        return max((sequence.length for sequence in self.sequences), default=0)

    @property
    def lengths(self) -> HostInts:
        return np.array([sequence.length for sequence in self.sequences], np.int64)

    @property
    def next_positions(self) -> HostInts:
        return np.array([sequence.next_position for sequence in self.sequences], np.int64)

    @property
    def positions(self) -> HostInts:
        return self._padded([sequence.positions for sequence in self.sequences], np.int64(-1))

    @property
    def entropy(self) -> Entropies:
        if self.was_given_entropy:
            scores = [sequence.entropy for sequence in self.sequences]
        else:
            with self.pool.lock:
                scores = [key_dissimilarity(self.pool, sequence) for sequence in self.sequences]
        return self._padded(scores, np.float32(np.nan))

    @property
    def nbytes(self) -> int:
        with self.pool.lock:
            pages = {page for sequence in self.sequences for page in sequence.pages.ids.tolist()}
        return len(pages) * self.pool.page_bytes

    @property
    def reserved_bytes(self) -> int:
        return self.pool.capacity * self.pool.page_bytes

    def page_table(self) -> Pages:
        """Valid while the pool is locked."""
        return self._table.of(self.pool, self.sequences)

    def clone(self) -> "Cache":
        with self.pool.lock:
            return replace(
                self, sequences=tuple(sequence.shared(self.pool) for sequence in self.sequences)
            )

    __copy__ = clone  # A plain copy would have two caches append into one page.

    def __deepcopy__(self, memo: Any) -> "Cache":
        return self.clone()

    def __repr__(self) -> str:
        pool = self.pool
        return f"<KVCache {pool.codec or pool.dtype}, {pool.heads} heads, lengths {self.lengths}>"

    def _padded(self, sequences: list[NDArray[Any]], padding: np.generic) -> NDArray[Any]:
        table = np.full((len(sequences), self.longest), padding)
        for line, sequence in zip(table, sequences, strict=True):
            line[: len(sequence)] = sequence
        return table
