"""Tiles for `key_indices`, which hold only the keys that a few neighbouring queries list."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import HostInts, Keys, indices_of
from ...backend_api.plan import AttentionPlan
from .tiling import Block, pieces

_QUERIES_TOGETHER = 16
"""Each is scored against all that they list between them, so this bounds the wasted work."""


def blocks(plan: AttentionPlan, budget: int, chosen: HostInts) -> Iterator[Block]:
    """As `tiling.blocks`. `chosen` is the call's `key_indices`, on the host."""
    sizes = plan.sizes
    if not (group := sizes.q_heads // sizes.kv_heads):
        return
    heads_each = sizes.kv_heads if chosen.shape[1] == 1 else 1
    per_key = heads_each * max(group * _QUERIES_TOGETHER, sizes.head_dim + sizes.value_dim)
    keys_each = max(1, budget // per_key)
    for run in plan.runs:
        positions = None if plan.key_positions is None else plan.key_positions[run.sequences.start]
        for sequences in pieces(run.sequences, 1):
            for heads in pieces(range(sizes.kv_heads), heads_each):
                for queries in pieces(range(run.queries), _QUERIES_TOGETHER):
                    own = part_of(chosen, sequences, heads, queries)
                    seen = plan.visible_keys(run._replace(sequences=sequences), queries)
                    keys = np.unique(own[(own >= seen.start) & (own < seen.stop)])
                    tiles = [keys[x : x + keys_each] for x in range(0, len(keys), keys_each)]
                    rows = sequences, heads, range(heads.start * group, heads.stop * group), queries
                    yield Block(plan, *rows, run.offset + queries.start, tiles, positions, own)


def part_of(chosen: HostInts, *spans: range) -> HostInts:
    """Slices the leading axes, except those of size 1."""
    own = zip(chosen.shape, spans, strict=False)
    return chosen[tuple(slice(None) if size == 1 else slice(x.start, x.stop) for size, x in own)]


def is_listed(chosen: HostInts, keys: Keys) -> NDArray[np.bool_]:
    """Whether each line of `chosen` `[..., K]` has each of the `keys`, as `[..., len(keys)]`."""
    indices = indices_of(keys)
    places = indices.searchsorted(chosen)
    places[indices.take(places, mode="clip") != chosen] = len(indices)
    listed = np.zeros((*chosen.shape[:-1], len(indices) + 1), bool)
    np.put_along_axis(listed, places, True, -1)
    return listed[..., :-1]
