"""Sequences as the arrays that a kernel takes. Every layer is given the same ones."""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import AttentionCall, HostInts, KeyCenters, Pages
from ...backend_api.errors import ArgumentError
from ...backend_api.lazy import cached_property
from .centers import Centers, joined
from .ledger import PageIds
from .pool import PAGE_SIZE, Pool
from .sequence import Sequence


def padded(lines: list[NDArray[Any]], padding: np.generic) -> NDArray[Any]:
    table = np.full((len(lines), max(map(len, lines), default=0)), padding)
    for index, line in enumerate(lines):
        table[index, : len(line)] = line
    return table


def counts_held_keys(call: AttentionCall) -> bool:
    """Whether the call refers to keys by their index among those held, as a mask does."""
    by_key = call.mask, call.bias, call.kv_lengths, call.key_range, call.block_mask, call.seed
    return call.v is None or any(x is not None for x in by_key)  # A mass has no v.


def placed(call: AttentionCall, fields: dict[str, Any]) -> AttentionCall:
    """With the fields of `Tables.placement`, which may have left some keys out."""
    if (positions := fields["key_positions"]) is not None:
        return call._replace(sizes=call.sizes._replace(keys=positions.shape[1]), **fields)
    return call._replace(**fields)


class PageTable:
    """The sequences' pages as arrays. Most appends leave them as they were, so they are kept."""

    def __init__(self) -> None:
        self._pages: Pages | None = None
        self._ids: list[PageIds] = []
        self._starts: list[int] = []

    def of(self, pool: Pool, sequences: tuple[Sequence, ...]) -> Pages:
        ids = [sequence.pages.ids for sequence in sequences]
        starts = [sequence.start for sequence in sequences]
        pages = self._pages
        if pages is None or starts != self._starts or not all(map(operator.is_, ids, self._ids)):
            table = padded(ids, np.int32(0))
            pages = Pages(table, np.array(starts, np.int64), PAGE_SIZE, pool.dtype)
            self._pages, self._ids, self._starts = pages, ids, starts
        return pages


class Tables:
    """Of some sequences of one pool. They are right until the pool is compacted."""

    def __init__(self, pool: Pool, sequences: tuple[Sequence, ...], page_table: PageTable) -> None:
        self.sequences, self.compactions = sequences, pool.compactions
        self.pages = page_table.of(pool, sequences)
        self._lengths = lengths = [sequence.length for sequence in sequences]
        self._ends = ends = [sequence.next_position for sequence in sequences]
        self.longest = max(lengths) if lengths else 0
        self.is_uniform = lengths == ends and lengths.count(self.longest) == len(lengths)
        """Whether all are equally long, and have every token that they were given."""

    @cached_property
    def lengths(self) -> HostInts:
        return np.array(self._lengths, np.int64)

    @cached_property
    def next_positions(self) -> HostInts:
        return np.array(self._ends, np.int64)

    @cached_property
    def positions(self) -> HostInts:
        return padded([sequence.positions for sequence in self.sequences], np.int64(-1))

    @cached_property
    def _gaps(self) -> list[tuple[int, int]]:
        """For each sequence that has gaps: its index, and the position where the last one ends."""
        return [
            (index, sequence.next_position - sequence.length + len(sequence.scattered))
            for index, sequence in enumerate(self.sequences)
            if len(sequence.scattered)
        ]

    @cached_property
    def has_gaps(self) -> bool:
        return bool(self._gaps)

    def key_centers(
        self, pool: Pool, each: list[Centers | None], call: AttentionCall | None = None
    ) -> KeyCenters | None:
        """Of one layer, whose centers are `each`, as a placed `call` needs them."""
        cancels = call and call.softcap is None and call.sinks is None and not call.return_lse
        skipped = [0] * len(each)
        if call and call.pages is not self.pages:  # The keys before the window are left out.
            skipped = (self.lengths - call.kv_lengths).tolist()
        return joined(
            pool.p,
            [
                None
                if x is None or (cancels and len(x.positions) == 1)
                else (x, sequence.first_keys(x) - count)
                for sequence, x, count in zip(self.sequences, each, skipped, strict=True)
            ],
        )

    def centers_in(self, layer: int) -> list[Centers | None]:
        return [sequence.centers_in(layer) for sequence in self.sequences]

    def placement(
        self, call: AttentionCall, counts: HostInts | int, window_size: int | None
    ) -> dict[str, Any]:
        """The fields that tell a kernel where queries and keys stand, with as few features as will
        do. By default each sequence's `counts` queries are its latest tokens.
        """
        held, q_offset, key_positions = self.lengths, call.q_offset, None
        is_default = q_offset is None and call.kv_lengths is None
        if window_size is not None or self._gaps or not is_default:
            offsets = self.next_positions - counts if q_offset is None else q_offset
            left = call.window and call.window[0]
            if window_size is not None:
                self._refuse_dropped(offsets, counts, left, window_size)
            # A gap behind all the queries matters only to ALiBi, or to a window that reaches it.
            reach = (0 if call.alibi_slopes is None else math.inf) if left is None else left
            if any(offsets.item(index) - reach < end for index, end in self._gaps):
                if left is not None and not counts_held_keys(call):
                    return self._within_window(offsets, left)
                q_offset, key_positions = offsets, self.positions
            elif not is_default:
                q_offset = offsets - (self.next_positions - held)
        return {
            "q_offset": q_offset,
            "kv_lengths": held if call.kv_lengths is None else np.minimum(held, call.kv_lengths),
            "pages": self.pages,
            "key_positions": key_positions,
        }

    def _within_window(self, offsets: HostInts, left: int) -> dict[str, Any]:
        """Without the keys before the window, so that the cost doesn't follow those held."""
        ids, starts, positions = [], [], []
        for sequence, offset in zip(self.sequences, offsets.tolist(), strict=True):
            first = sequence.index_of(min(offset - left, sequence.next_position))
            first = min(first, max(sequence.length - 1, 0))
            page, start = divmod(sequence.start + first, PAGE_SIZE)
            ids.append(sequence.pages.ids[page:])
            starts.append(start)
            positions.append(sequence.positions_from(first))
        table = padded(ids, np.int32(0))
        return {
            "q_offset": offsets,
            "kv_lengths": np.array([len(own) for own in positions], np.int64),
            "pages": self.pages._replace(table=table, starts=np.array(starts, np.int64)),
            "key_positions": padded(positions, np.int64(-1)),
        }

    def _refuse_dropped(
        self, offsets: HostInts, counts: HostInts | int, left: int | None, window_size: int
    ) -> None:
        has_queries = [counts] * len(offsets) if isinstance(counts, int) else counts.tolist()
        for index, offset in enumerate(offsets.tolist()):
            floor = self.sequences[index].window_floor
            oldest_needed = 0 if left is None else max(0, offset - left)
            if has_queries[index] and oldest_needed < floor:
                raise ArgumentError(
                    f"q needs tokens before position {floor}, which row {index} has "
                    f"dropped; with window_size {window_size}, attend with no more queries than "
                    "the last update had, and no wider a window"
                )
