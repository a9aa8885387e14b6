"""The ops that move a cache into a new pool of just the size it needs: eviction and quantisation.

The old pool is freed, or left to the clones that still use it.
"""

import numpy as np
from numpy.typing import NDArray

from ...fallback.attention.tiling import pieces
from ...fallback.pages import encoded
from .pool import PAGE_SIZE, Pool, slots_of
from .scores import Indices
from .state import Cache

_ELEMENTS_AT_ONCE = 2**21


def _rebuild(cache: Cache, kept: list[Indices], codec: str | None) -> None:
    old = cache.pool
    # Sequences that shared a page, and keep the same tokens of it, share the new one.
    page_of: dict[bytes, int] = {}
    contents: list[NDArray[np.int32]] = []
    tables = []
    for sequence, indices in zip(cache.sequences, kept, strict=True):
        slots, ids = sequence.slots(0, sequence.length)[indices], []
        for first in range(0, len(slots), PAGE_SIZE):
            content = slots[first : first + PAGE_SIZE]
            ids.append(page_of.setdefault(content.tobytes(), len(contents)))
            if ids[-1] == len(contents):
                contents.append(np.resize(content, PAGE_SIZE))
        tables.append(np.array(ids, np.int32))

    new = Pool(old.p, old.heads, old.dims, old.dtype, codec)
    pages = new.free_pages(len(contents))
    pages_at_once = max(1, _ELEMENTS_AT_ONCE // (old.heads * PAGE_SIZE * sum(old.dims)))
    for span in pieces(range(len(contents)), pages_at_once):
        sources = np.concatenate(contents[span.start : span.stop])
        if codec == old.codec:
            planes = old.read(sources)
        else:
            planes = encoded(old.tokens(0, sources), old.tokens(1, sources), new.dtype, new.codec)
        new.write(slots_of(pages[span.start : span.stop]), planes)

    sequences = tuple(
        sequence.holding(
            new.lease(ids),
            sequence.positions[indices],
            sequence.entropy[indices] if sequence.entropy_pieces else None,
        )
        for sequence, indices, ids in zip(cache.sequences, kept, tables, strict=True)
    )
    cache.pool, cache.sequences = new, sequences


def evict(cache: Cache, kept: list[Indices]) -> int:
    """Keep only these tokens of each sequence, and count the others."""
    count = sum(sequence.length for sequence in cache.sequences) - sum(map(len, kept))
    if count:
        with cache.pool.editing():
            _rebuild(cache, kept, cache.pool.codec)
    return count


def quantize(cache: Cache, codec: str) -> None:
    if cache.pool.codec != codec:
        with cache.pool.editing():
            _rebuild(cache, [np.arange(sequence.length) for sequence in cache.sequences], codec)
