"""What a cache holds: which tokens, at which positions, in which pages."""

import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import HostInts, Pages
from .pool import PAGE_SIZE, Lease, PageIds, Pool, pages_for, slots_of


class Row(NamedTuple):
    """One sequence. Its token j lies `start + j` slots into its pages."""

    pages: Lease
    start: int = 0
    length: int = 0
    first_position: int = 0

    @property
    def next_position(self) -> int:
        return self.first_position + self.length

    def slots(self, first: int, stop: int) -> NDArray[np.int32]:
        """The pool slots of tokens `first` to `stop`."""
        page, skipped = divmod(self.start + first, PAGE_SIZE)
        if 0 < stop - first <= PAGE_SIZE - skipped:  # As in decoding: all in one page.
            slot = self.pages.ids.item(page) * PAGE_SIZE + skipped
            return np.arange(slot, slot + stop - first, dtype=np.int32)
        slots = slots_of(self.pages.ids[page : pages_for(self.start + stop)])
        return slots[skipped : skipped + stop - first]

    def keeping(self, pool: Pool, first: int, stop: int) -> "Row":
        """The tokens at positions `first` to `stop`, under a lease of their own."""
        if first >= stop:
            return Row(pool.lease(self.pages.ids[:0]), first_position=stop)
        page, start = divmod(self.start + first - self.first_position, PAGE_SIZE)
        ids = self.pages.ids[page : page + pages_for(start + stop - first)]
        return Row(pool.lease(ids), start, stop - first, first)

    def shared(self, pool: Pool) -> "Row":
        return self._replace(pages=pool.lease(self.pages.ids))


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


class Cache:
    """Implements `KVCache`.

    An op builds new rows on the side, writes only to slots that no row holds, and then calls
    `commit`, so one that fails has changed nothing.
    """

    def __init__(
        self,
        pool: Pool,
        rows: tuple[Row, ...],
        max_seq_len: int,
        window_size: int | None,
        ragged_update: Update | None = None,
    ) -> None:
        self.pool, self.rows, self.ragged_update = pool, rows, ragged_update
        self.max_seq_len, self.window_size = max_seq_len, window_size
        self._table = PageTable()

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
        positions = np.full((len(self.rows), self.longest), -1, np.int64)
        for held, row in zip(positions, self.rows, strict=True):
            held[: row.length] = np.arange(row.first_position, row.next_position)
        return positions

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
            rows = tuple(row.shared(self.pool) for row in self.rows)
        return Cache(self.pool, rows, self.max_seq_len, self.window_size, self.ragged_update)

    __copy__ = clone  # A plain copy would have two caches append into one page.

    def __deepcopy__(self, memo: Any) -> "Cache":
        return self.clone()

    def __repr__(self) -> str:
        return f"<KVCache {self.pool.dtype}, {self.pool.heads} heads, lengths {self.lengths}>"


def empty_rows(pool: Pool, count: int) -> tuple[Row, ...]:
    # A lease of no pages can be shared: nothing is ever written through it.
    return (Row(pool.lease(np.zeros(0, np.int32))),) * count
