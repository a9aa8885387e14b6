"""Cuts an attention call into tiles of bounded size, leaving out those that no query can see.

All of this is host arithmetic, shared with kernels that tile in Python.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from ...backend_api.calls import AttentionCall, HostInts, Window


class Block(NamedTuple):
    """Queries that are computed together. Its rows agree on lengths and offset."""

    rows: range
    kv_heads: range
    q_heads: range
    queries: range
    position: int  # of the first query
    key_tiles: list[range]
    key_positions: HostInts | None = None  # of its one row, where key j isn't at j

    def corner(self, keys: range) -> int:
        """j - p for the first query and a tile's first key."""
        return self._position_of(keys.start) - self.position

    def distances(self, keys: range) -> range:
        """The values between which j - p lies within a tile."""
        furthest = self._position_of(keys[-1]) - self.position
        return range(self.corner(keys) - len(self.queries) + 1, furthest + 1)

    def _position_of(self, key: int) -> int:
        return key if self.key_positions is None else int(self.key_positions[key])


def band(call: AttentionCall) -> Window:
    """The window with `causal` folded in: key j is visible where -left <= j - p <= right."""
    left, right = call.window or (None, None)
    return left, 0 if call.causal else right


def pieces(span: range, size: int) -> list[range]:
    return [span[start : start + size] for start in range(0, len(span), size)]


def row_groups(call: AttentionCall) -> Iterator[tuple[range, int, int, int]]:
    """Runs of rows with one geometry: `(rows, query count, key count, offset)`."""
    sizes = call.sizes

    def geometry(row: int) -> tuple[int, int, int]:
        queries = sizes.queries if call.q_lengths is None else int(call.q_lengths[row])
        keys = sizes.keys if call.kv_lengths is None else int(call.kv_lengths[row])
        return queries, keys, keys - queries if call.q_offset is None else int(call.q_offset[row])

    for shared, run in groupby(range(sizes.batch), geometry):
        rows = list(run)
        at_once = len(rows) if call.key_positions is None else 1
        for some in pieces(range(rows[0], rows[-1] + 1), at_once):
            yield some, *shared


def blocks(call: AttentionCall, budget: int) -> Iterator[Block]:
    """Blocks whose tiles of scores, and of K and V, hold about `budget` elements at most.

    They cover every query within `q_lengths`, and no key past `kv_lengths`.
    """
    sizes = call.sizes
    group = sizes.q_heads // sizes.kv_heads
    if group == 0:
        return
    left, right = band(call)
    for rows, query_count, key_count, offset in row_groups(call):
        positions = (
            None if call.key_positions is None else call.key_positions[rows.start, :key_count]
        )
        searched: Any = range(key_count) if positions is None else positions
        queries_each = max(1, min(query_count, 256, 512 // group))
        per_key = max(group * queries_each, sizes.head_dim + sizes.value_dim)
        keys_each = max(1, min(key_count, 2048, budget // per_key))
        heads_each = max(1, budget // (per_key * max(keys_each, sizes.head_dim, sizes.value_dim)))
        for some_rows in pieces(rows, max(1, heads_each // sizes.kv_heads)):
            for heads in pieces(range(sizes.kv_heads), heads_each):
                q_heads = range(heads.start * group, heads.stop * group)
                for queries in pieces(range(query_count), queries_each):
                    position = queries.start + offset
                    last = position + len(queries) - 1
                    first = 0 if left is None else bisect_left(searched, position - left)
                    stop = key_count if right is None else bisect_left(searched, last + right + 1)
                    tiles = pieces(range(first, stop), keys_each)
                    yield Block(some_rows, heads, q_heads, queries, position, tiles, positions)
