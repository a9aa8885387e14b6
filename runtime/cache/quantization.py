"""Moves a cache into a new pool of codes. The old one is freed, or left to the cache's clones."""

from functools import partial

import numpy as np

from ...backend_api.calls import HostInts
from ...backend_api.errors import ArgumentError
from ...fallback.expr import Expr
from ...fallback.pages import encoded
from . import centers
from .pool import Pool, pages_for, slots_of
from .state import Cache


def quantize(cache: Cache, codec: str) -> None:
    if cache.pool.max_bytes is not None:
        raise ArgumentError(
            "cache has max_bytes, so its pool can't be replaced; "
            f"give create_cache codec={codec!r} instead"
        )
    if cache.pool.codec != codec:
        cache.edit(_move_to_new_pool, codec)


def _choose_centers(cache: Cache, new: Pool) -> None:
    positions = np.concatenate([sequence.positions for sequence in cache.sequences])
    slots = np.concatenate([sequence.slots(0, sequence.length) for sequence in cache.sequences])

    def read(layer: int, indices: HostInts) -> Expr:
        return cache.pool.tokens(layer, 0, slots[indices]).cast(new.dtype)

    for layer in range(new.num_layers):
        centers.observe(new, layer, positions, partial(read, layer))


def _move_to_new_pool(cache: Cache, codec: str) -> None:
    old, tables = cache.pool, [sequence.pages.ids for sequence in cache.sequences]
    sources = np.unique(np.concatenate([np.zeros(0, np.int32), *tables]))
    new = Pool(old.p, old.heads, old.dims, old.dtype, codec, old.num_layers)
    targets = new.free_pages(len(sources), len(tables) * pages_for(cache.max_seq_len))
    if len(sources):
        _choose_centers(cache, new)
    for first in range(0, len(sources), old.pages_at_once):
        some = slice(first, first + old.pages_at_once)
        for layer in range(old.num_layers):
            key, value = (old.tokens(layer, side, slots_of(sources[some])) for side in (0, 1))
            key = centers.less_center(new, layer, key)
            tokens = encoded(key, value.cast(new.dtype), key.dtype, codec)
            new.write(layer, slots_of(targets[some]), tokens)
    sequences = tuple(
        sequence._replace(pages=new.lease(targets[sources.searchsorted(ids)]))
        for sequence, ids in zip(cache.sequences, tables, strict=True)
    )
    cache.commit(sequences, cache.ragged_update, pool=new)
