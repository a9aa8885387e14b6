"""Moves a cache into a new pool of codes. The old one is freed, or left to the cache's clones."""

import numpy as np

from ...backend_api.errors import ArgumentError
from ...fallback.pages import encoded
from .pool import Pool, slots_of
from .state import Cache


def quantize(cache: Cache, codec: str) -> None:
    old = cache.pool
    if old.max_bytes is not None:
        raise ArgumentError(
            "cache has max_bytes, so its pool can't be replaced; "
            f"give create_cache codec={codec!r} instead"
        )
    if old.codec == codec:
        return
    with cache.editing():
        tables = [sequence.pages.ids for sequence in cache.sequences]
        sources = np.unique(np.concatenate([np.zeros(0, np.int32), *tables]))
        new = Pool(old.p, old.heads, old.dims, old.dtype, codec, old.num_layers)
        targets = new.free_pages(len(sources))
        for first in range(0, len(sources), old.pages_at_once):
            some = slice(first, first + old.pages_at_once)
            for layer in range(old.num_layers):
                key, value = (old.tokens(layer, side, slots_of(sources[some])) for side in (0, 1))
                new.write(layer, slots_of(targets[some]), encoded(key, value, new.dtype, codec))
        sequences = tuple(
            sequence._replace(pages=new.lease(targets[sources.searchsorted(ids)]))
            for sequence, ids in zip(cache.sequences, tables, strict=True)
        )
        cache.pool = new
        cache.commit(sequences, cache.ragged_update)
