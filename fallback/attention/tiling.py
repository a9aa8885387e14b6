"""Cuts an attention plan into tiles of bounded size, leaving out those that no query can see.

All of this is host arithmetic, shared with kernels that tile in Python.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...backend_api.calls import HostInts
from ...backend_api.plan import AttentionPlan


class Block(NamedTuple):
    """Queries that are computed together. Its sequences agree on lengths and offset."""

    plan: AttentionPlan
    sequences: range
    kv_heads: range
    q_heads: range
    queries: range
    position: int  # of the first query
    key_tiles: list[range]
    key_positions: HostInts | None = None  # of its one sequence, where key j isn't at j

    def corner(self, keys: range) -> int:
        """j - p for the first query and a tile's first key."""
        return self._position_of(keys.start) - self.position

    def distances(self, keys: range) -> range:
        """The values between which j - p lies within a tile."""
        furthest = self._position_of(keys[-1]) - self.position
        return range(self.corner(keys) - len(self.queries) + 1, furthest + 1)

    def _position_of(self, key: int) -> int:
        return key if self.key_positions is None else int(self.key_positions[key])


def pieces(span: range, size: int) -> list[range]:
    return [span[start : start + size] for start in range(0, len(span), size)]


def blocks(plan: AttentionPlan, budget: int) -> Iterator[Block]:
    """Blocks whose tiles of scores, and of K and V, hold about `budget` elements at most.

    They cover every query within `q_lengths`, and no key past `kv_lengths`.
    """
    sizes = plan.sizes
    group = sizes.q_heads // sizes.kv_heads
    if group == 0:
        return
    for run in plan.runs:
        positions = None if plan.key_positions is None else plan.key_positions[run.sequences.start]
        queries_each = max(1, min(run.queries, 256, 512 // group))
        per_key = max(group * queries_each, sizes.head_dim + sizes.value_dim)
        keys_each = max(1, min(run.keys, 2048, budget // per_key))
        heads_each = max(1, budget // (per_key * max(keys_each, sizes.head_dim, sizes.value_dim)))
        for sequences in pieces(run.sequences, max(1, heads_each // sizes.kv_heads)):
            for heads in pieces(range(sizes.kv_heads), heads_each):
                q_heads = range(heads.start * group, heads.stop * group)
                for queries in pieces(range(run.queries), queries_each):
                    tiles = pieces(plan.visible_keys(run, queries), keys_each)
                    position = run.offset + queries.start
                    yield Block(
                        plan, sequences, heads, q_heads, queries, position, tiles, positions
                    )
