"""Moves a cache into a new pool of codes. The old one is freed, or left to the cache's clones."""

from collections.abc import Hashable
from functools import partial
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import HostInts
from ...backend_api.errors import ArgumentError
from ...fallback.expr import Expr
from ...fallback.pages import encoded
from . import centering
from .centers import Centers, layered
from .ledger import PageIds
from .new_keys import less_centers
from .pool import PAGE_SIZE, Pool, pages_for, slots_of
from .sequence import Sequence
from .state import Cache


def quantize(cache: Cache, codec: str) -> None:
    if cache.pool.max_bytes is not None:
        raise ArgumentError(
            "cache has max_bytes, so its pool can't be replaced; "
            f"give create_cache codec={codec!r} instead"
        )
    if cache.pool.codec != codec:
        cache.edit(_move_to_new_pool, codec)


def _with_new_centers(pool: Pool, sequence: Sequence) -> Sequence:
    def read(layer: int, indices: HostInts) -> centering.Floats:
        keys = sequence.keys(pool, layer, indices).cast(pool.dtype).cast("float32")
        return pool.p.to_numpy(keys.data)

    positions, layers = sequence.positions, range(pool.num_layers)
    each = [centering.extended(None, positions, 0, partial(read, layer)) for layer in layers]
    return sequence._replace(centers=layered(each))


def _positions_by_page(sequence: Sequence) -> HostInts:
    """`[pages, PAGE_SIZE]`. A slot that the sequence doesn't use counts as its nearest token's."""
    indices = np.arange(len(sequence.pages.ids) * PAGE_SIZE) - sequence.start
    return sequence.positions.take(indices, mode="clip").reshape(-1, PAGE_SIZE)


def _vectors(centers: Centers, positions: HostInts) -> NDArray[np.float32]:
    """`[H, positions.size, D]`."""
    return centers.vectors[:, centers.at(positions.ravel())]


def _centers_of_page(sequence: Sequence, positions: HostInts) -> Hashable:
    """Equal for two sequences that would store the keys of a page less the same centers."""

    def of_layer(centers: Centers) -> bytes | None:
        used, which = np.unique(centers.at(positions), return_inverse=True)
        vectors = centers.vectors[:, used]
        return sha256(which.tobytes() + vectors.tobytes()).digest() if vectors.any() else None

    return frozenset(
        (layer, own) for layer, x in enumerate(sequence.centers) if x and (own := of_layer(x))
    )


def _move_to_new_pool(cache: Cache, codec: str) -> None:
    old = cache.pool
    new = Pool(old.p, old.form._replace(codec=codec))
    centered = [_with_new_centers(old, sequence) for sequence in cache.sequences]

    # Sequences go on sharing a page wherever they agree on its centers.
    numbers: dict[Hashable, int] = {}
    tables, firsts = [], []
    for pair in zip(cache.sequences, centered, strict=True):
        pages = zip(pair[0].pages.ids.tolist(), _positions_by_page(pair[0]), strict=True)
        keys = [(page, *(_centers_of_page(x, own) for x in pair)) for page, own in pages]
        firsts.append(np.flatnonzero([key not in numbers for key in keys]))
        tables.append([numbers.setdefault(key, len(numbers)) for key in keys])
    targets = new.free_pages(len(numbers), len(tables) * pages_for(cache.max_seq_len))

    sequences = []
    for before, after, table, own in zip(cache.sequences, centered, tables, firsts, strict=True):
        _convert(old, before, new, after, own, targets[table])
        sequences.append(after._replace(pages=new.lease(targets[table])))
    cache.commit(tuple(sequences), cache.ragged_update, pool=new)


def _convert(
    old: Pool, before: Sequence, new: Pool, after: Sequence, pages: NDArray[np.intp], ids: PageIds
) -> None:
    """Writes some of a sequence's `pages` into the new pool, where its page numbers are `ids`."""
    p, positions = old.p, _positions_by_page(before)
    for first in range(0, len(pages), old.pages_at_once):
        some = pages[first : first + old.pages_at_once]
        slots = slots_of(before.pages.ids[some])
        for layer in range(old.num_layers):
            key, value = (old.tokens(layer, side, slots) for side in (0, 1))
            if centers := before.centers_in(layer):
                key = key + Expr(p, p.from_numpy(_vectors(centers, positions[some])))
            key = key.cast(new.dtype)
            if centers := after.centers_in(layer):
                vectors = Expr(p, p.from_numpy(_vectors(centers, positions[some])))
                key = less_centers(key, vectors, new.dtype)
            tokens = encoded(key, value.cast(new.dtype), key.dtype, new.codec)
            new.write(layer, slots_of(ids[some]), tokens)
