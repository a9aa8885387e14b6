"""The cache object."""

import operator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import HostInts, Pages
from .pool import PAGE_SIZE, PageIds, Pool
from .row import Entropies, Row
from .scores import key_dissimilarity


class Update(NamedTuple):
    """The shape of a cache's last update, which tells a ragged batch's queries from padding."""

    tokens: int
    lengths: HostInts


class PageTable:
    """The rows' pages as arrays. Most appends leave them as they were, so they are kept."""

    def __init__(self) -> None:
        self._pages: Pages | None = None
        self._ids: list[PageIds] = []
        self._starts: list[int] = []

    def of(self, pool: Pool, rows: tuple[Row, ...]) -> Pages:
        ids, starts = [row.pages.ids for row in rows], [row.start for row in rows]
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

    An op builds new rows on the side, writes only to slots that no row holds, and then calls
    `commit`, so one that fails has changed nothing.
    """

    pool: Pool
    rows: tuple[Row, ...]
    max_seq_len: int
    window_size: int | None
    ragged_update: Update | None = None
    was_given_entropy: bool = False
    """It stays set when those tokens go, so that a threshold never changes scale unasked."""
    _table: PageTable = field(init=False, default_factory=PageTable)

    def commit(self, rows: tuple[Row, ...], ragged_update: Update | None = None) -> None:
        self.rows, self.ragged_update = rows, ragged_update

    @property
    def longest(self) -> int:
        return max((row.length for row in self.rows), default=0)

    @property
    def lengths(self) -> HostInts:
        return np.array([row.length for row in self.rows], np.int64)

    @property
    def next_positions(self) -> HostInts:
        return np.array([row.next_position for row in self.rows], np.int64)

    @property
    def positions(self) -> HostInts:
        return self._padded([row.positions for row in self.rows], np.int64(-1))

    @property
    def entropy(self) -> Entropies:
        if self.was_given_entropy:
            scores = [row.entropy for row in self.rows]
        else:
            with self.pool.lock:
                scores = [key_dissimilarity(self.pool, row) for row in self.rows]
        return self._padded(scores, np.float32(np.nan))

    @property
    def nbytes(self) -> int:
        with self.pool.lock:
            pages = {page for row in self.rows for page in row.pages.ids.tolist()}
        return len(pages) * self.pool.page_bytes

    @property
    def reserved_bytes(self) -> int:
        return self.pool.capacity * self.pool.page_bytes

    def page_table(self) -> Pages:
        """Valid while the pool is locked."""
        return self._table.of(self.pool, self.rows)

    def clone(self) -> "Cache":
        with self.pool.lock:
            return replace(self, rows=tuple(row.shared(self.pool) for row in self.rows))

    __copy__ = clone  # A plain copy would have two caches append into one page.

    def __deepcopy__(self, memo: Any) -> "Cache":
        return self.clone()

    def __repr__(self) -> str:
        pool = self.pool
        return f"<KVCache {pool.codec or pool.dtype}, {pool.heads} heads, lengths {self.lengths}>"

    def _padded(self, rows: list[NDArray[Any]], padding: np.generic) -> NDArray[Any]:
        table = np.full((len(rows), self.longest), padding)
        for line, row in zip(table, rows, strict=True):
            line[: len(row)] = row
        return table
