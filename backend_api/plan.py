"""The plan of an attention call: which keys each query can see, and how to share out the work.

Every backend and the fallback take their lengths, offsets and key splits from here, and choose
only their tile sizes and how much parallel work they want.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .calls import AttentionCall, HostInts
from .errors import ArgumentError
from .lazy import cached_property


class Run(NamedTuple):
    """Consecutive sequences of the batch that agree on their lengths and offset."""

    sequences: range
    queries: int
    keys: int
    offset: int


def _is_uniform(call: AttentionCall) -> bool:
    """A block table comes with `kv_lengths`, and `cu_seqlens_k` with `cu_seqlens_q`."""
    return call.q_lengths is call.kv_lengths is call.q_offset is call.cu_seqlens_q is None


class AttentionPlan:
    """Sequence b has its first `queries[b]` queries and `keys[b]` keys; the rest is padding.

    Query i stands at position `p = offsets[b] + i`. Key j stands at j, or at `key_positions[b, j]`,
    and is visible where that lies from `p - left` to `p + right`. None means no bound. A plan
    serves many calls, so nothing in one may be changed.

    Sequence b lies in row b of the batch. If the plan `is_packed`, it lies in row 0 instead, with
    its queries from token `query_starts[b]` on and its keys from `key_starts[b]` on. With a
    `page_table`, key j is `first_slots[b] + j` slots into the pages of `page_table[b]`.

    `key_range` is the call's. A block mask is on the device, so it is no part of a plan.
    """

    def __init__(self, call: AttentionCall) -> None:
        self.sizes = sizes = call.sizes
        self.pages, self.key_positions = call.pages, call.key_positions
        self.key_range, self._mod_origins = call.key_range, call.mod_origins
        self.return_max = call.return_max
        self.left, right = call.window or (None, None)
        self.right = 0 if call.causal else right
        self.is_packed = call.cu_seqlens_q is not None
        self.page_table = call.block_table if call.pages is None else call.pages.table
        self.is_uniform = _is_uniform(call)
        """Whether all sequences fill their rows, and have their last query at their last key."""

        count = sizes.batch if call.cu_seqlens_q is None else len(call.cu_seqlens_q) - 1
        self.sequences: HostInts = np.zeros((count, 6), np.int64)
        """A line for each sequence, whose columns have the six names below."""
        columns = self.sequences.T
        self.queries, self.keys, self.offsets = columns[:3]
        self.first_slots, self.query_starts, self.key_starts = columns[3:]
        self.queries[:] = sizes.queries if call.q_lengths is None else call.q_lengths
        self.keys[:] = sizes.keys
        if call.cu_seqlens_q is not None:
            self.query_starts[:], self.queries[:] = (
                call.cu_seqlens_q[:-1],
                np.diff(call.cu_seqlens_q),
            )
        if call.cu_seqlens_k is not None:
            self.key_starts[:], self.keys[:] = call.cu_seqlens_k[:-1], np.diff(call.cu_seqlens_k)
        if call.kv_lengths is not None:
            self.keys[:] = call.kv_lengths
        if call.pages is not None:
            self.first_slots[:] = call.pages.starts
        self.offsets[:] = self.keys - self.queries if call.q_offset is None else call.q_offset
        self._longest = sizes.keys if self.is_uniform else int(self.keys.max(initial=0))

    @cached_property
    def runs(self) -> list[Run]:
        """Of a padded batch. Sequences whose keys have positions of their own each stand alone."""
        return list(self._find_runs())

    @cached_property
    def mod_lines(self) -> NDArray[np.int32]:
        """`[B, 3]`: what mods get as b, as i for query 0, and as j for a key at position 0."""
        origins = self._mod_origins
        numbers, starts = (np.arange(len(self.keys)), 0) if origins is None else origins.T
        ends = self.keys if self.key_positions is None else self.key_positions.max(1, initial=0) + 1
        firsts = starts + self.offsets
        reach = np.stack([-firsts, firsts + self.queries, starts + ends])[:, self.queries > 0]
        if reach.max(initial=0) > 2**31:
            raise ArgumentError(
                f"the call has a position of size {reach.max() - 1}, but mods count in int32"
            )
        return np.stack(np.broadcast_arrays(numbers, firsts, starts), 1).astype(np.int32)

    def visible_keys(self, run: Run, queries: range) -> range:
        """From the first key that any of these queries sees to the last."""
        positions: Any = range(run.keys)
        if self.key_positions is not None:
            positions = self.key_positions[run.sequences.start, : run.keys]
        first, stop = 0, run.keys
        if self.left is not None:
            first = bisect_left(positions, run.offset + queries.start - self.left)
        if self.right is not None:
            stop = bisect_left(positions, run.offset + queries.stop + self.right)
        if self.key_range is not None:
            starts, stops = self.ranges_of(run.sequences, queries)
            first = max(first, int(starts.min(initial=stop)))
            stop = min(stop, int(stops.max(initial=0)))
        return range(min(first, stop), stop)

    def ranges_of(self, sequences: range, queries: range) -> HostInts:
        """`key_range` for some queries of a padded batch, `[2, sequences, queries]`."""
        assert self.key_range is not None
        return self.key_range[:, sequences.start : sequences.stop, queries.start : queries.stop]

    def diagonals(self, lowest: int, highest: int, origin: int = 0) -> tuple[HostInts, HostInts]:
        """`(low, high)`: query i sees the key at position `origin + j` if `low <= j - i <= high`.

        Offsets have up to 48 bits. Clamped to just beyond what j - i can be, these fit in 32.
        """
        offsets = self.offsets - origin
        low = np.full_like(offsets, lowest) if self.left is None else offsets - self.left
        high = np.full_like(offsets, highest) if self.right is None else offsets + self.right
        return np.clip(low, lowest, highest), np.clip(high, lowest, highest)

    def keys_in_sight(self, tile_queries: int) -> int:
        """The most keys that a tile of this many queries can have to visit."""
        if self.left is None or self.right is None:
            return self._longest
        return min(self._longest, self.left + self.right + min(tile_queries, self.sizes.queries))

    def by_rows(self, most_rows: int) -> tuple[HostInts, HostInts]:
        """The sequences with up to `most_rows` rows for each KV head, and those with more.

        A row is one query of one head. Few suit a decode kernel. Empty sequences are left out.
        """
        rows = self.queries * (self.sizes.q_heads // self.sizes.kv_heads)
        return np.flatnonzero((rows > 0) & (rows <= most_rows)), np.flatnonzero(rows > most_rows)

    def row_tiles(self, sequences: HostInts, tile_rows: int) -> HostInts:
        """The work for one KV head, `[tiles, 2]`: a sequence, and which of its tiles of rows.

        No tile is all padding. Those that have the most keys before them come first.
        """
        group = self.sizes.q_heads // self.sizes.kv_heads
        counts = -(-self.queries[sequences] * group // tile_rows)
        owners = np.repeat(sequences, counts)
        tiles = np.arange(len(owners)) - np.repeat(np.cumsum(counts) - counts, counts)
        positions = self.offsets[owners] + tiles * tile_rows // max(group, 1)
        work: HostInts = np.stack([owners, tiles], 1)[np.argsort(-positions, stable=True)]
        return work

    def _find_runs(self) -> Iterator[Run]:
        lines, first = self.sequences[:, :3].tolist(), 0
        for line, same in groupby(lines):
            stop = first + len(list(same))
            step = stop - first if self.key_positions is None else 1
            yield from (Run(range(b, b + step), *line) for b in range(first, stop, step))
            first = stop


def key_splits(keys: int, tasks: int, wanted_tasks: int, least_keys: int, most_splits: int) -> int:
    """Into how many parts to cut `keys`, where `tasks` alone would leave the device partly idle."""
    return max(1, min(wanted_tasks // tasks, keys // least_keys, most_splits))
