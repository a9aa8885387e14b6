"""Cuts an attention call into tiles of bounded size, leaving out those that no query can see.

All of this is host arithmetic, shared with kernels that tile in Python.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from ..backend_api.calls import AttentionCall, Window


class Block(NamedTuple):
    """Queries that are computed together. Its rows agree on lengths and offset."""

    rows: range
    kv_heads: range
    q_heads: range
    queries: range
    position: int  # of the first query
    key_tiles: list[range]

    def distances(self, keys: range) -> range:
        """The values that j - p takes within a tile."""
        return range(keys.start - self.position - len(self.queries) + 1, keys.stop - self.position)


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
        yield range(rows[0], rows[-1] + 1), *shared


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
        queries_each = max(1, min(query_count, 256, 512 // group))
        per_key = max(group * queries_each, sizes.head_dim + sizes.value_dim)
        keys_each = max(1, min(key_count, 2048, budget // per_key))
        heads_each = max(1, budget // (per_key * max(keys_each, sizes.head_dim, sizes.value_dim)))
        for some_rows in pieces(rows, max(1, heads_each // sizes.kv_heads)):
            for heads in pieces(range(sizes.kv_heads), heads_each):
                q_heads = range(heads.start * group, heads.stop * group)
                for queries in pieces(range(query_count), queries_each):
                    position = queries.start + offset
                    first = 0 if left is None else max(0, position - left)
                    stop = key_count if right is None else position + len(queries) + right
                    tiles = pieces(range(first, min(stop, key_count)), keys_each)
                    yield Block(some_rows, heads, q_heads, queries, position, tiles)
