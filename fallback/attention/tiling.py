"""Cuts an attention plan into tiles of bounded size, leaving out those that no query can see.

All of this is host arithmetic, shared with kernels that tile in Python.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import HostInts, Keys, Pair
from ...backend_api.plan import AttentionPlan

_LEAST_GAP = 64
"""Fewer hidden keys than this cost less to compute than to step over."""


class Block(NamedTuple):
    """Queries that are computed together. Its sequences agree on lengths and offset."""

    plan: AttentionPlan
    sequences: range
    kv_heads: range
    q_heads: range
    queries: range
    position: int  # of the first query
    key_tiles: Sequence[Keys]
    key_positions: HostInts | None = None  # of its one sequence, where key j isn't at j
    chosen: HostInts | None = None  # its part of `key_indices`, on the host
    mods: Any = None  # the call's `HostMods`

    def corner(self, keys: Keys) -> int:
        """j - p for the first query and a tile's first key."""
        return self._position_of(keys[0]) - self.position

    def distances(self, keys: Keys) -> range:
        """The values between which j - p lies within a tile."""
        furthest = self._position_of(keys[-1]) - self.position
        return range(self.corner(keys) - len(self.queries) + 1, furthest + 1)

    def _position_of(self, key: int) -> int:
        return int(key) if self.key_positions is None else int(self.key_positions[key])


def pieces(span: range, size: int) -> list[range]:
    return [span[start : start + size] for start in range(0, len(span), size)]


def _spans_seen(seen: NDArray[np.bool_], block_keys: int, keys: range) -> list[range]:
    """The parts of `keys` that lie in the blocks marked in `seen`, with small gaps closed."""
    edges = np.flatnonzero(np.diff(seen, prepend=False, append=False)) * block_keys
    spans: list[range] = []
    for start, stop in np.clip(edges, keys.start, keys.stop).reshape(-1, 2).tolist():
        if start == stop:
            continue
        if spans and start - spans[-1].stop < _LEAST_GAP:
            start = spans.pop().start
        spans.append(range(start, stop))
    return spans


class BlockMask(NamedTuple):
    """A call's block mask, on the host."""

    entries: NDArray[np.bool_]
    size: Pair

    def spans(self, sequences: range, q_heads: range, queries: range, keys: range) -> list[range]:
        """The parts of `keys` that any of these rows may see."""
        rows = range(queries.start // self.size[0], queries[-1] // self.size[0] + 1)
        index = tuple(
            slice(None) if size == 1 else slice(span.start, span.stop)
            for size, span in zip(self.entries.shape, (sequences, q_heads, rows), strict=False)
        )
        seen: Any = self.entries[index].any((0, 1, 2))
        return _spans_seen(seen, keys.stop if len(seen) == 1 else self.size[1], keys)


def blocks(plan: AttentionPlan, budget: int, mask: BlockMask | None = None) -> Iterator[Block]:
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
        if mask is not None:  # Two lines of the mask together would see more keys than either.
            queries_each = min(queries_each, max(mask.size[0], _LEAST_GAP))
        per_key = max(group * queries_each, sizes.head_dim + sizes.value_dim)
        keys_each = max(1, min(run.keys, 2048, budget // per_key))
        heads_each = max(1, budget // (per_key * max(keys_each, sizes.head_dim, sizes.value_dim)))
        for sequences in pieces(run.sequences, max(1, heads_each // sizes.kv_heads)):
            for heads in pieces(range(sizes.kv_heads), heads_each):
                q_heads = range(heads.start * group, heads.stop * group)
                for queries in pieces(range(run.queries), queries_each):
                    keys = plan.visible_keys(run._replace(sequences=sequences), queries)
                    spans = mask.spans(sequences, q_heads, queries, keys) if mask else [keys]
                    tiles = [tile for span in spans for tile in pieces(span, keys_each)]
                    position = run.offset + queries.start
                    yield Block(
                        plan, sequences, heads, q_heads, queries, position, tiles, positions
                    )
