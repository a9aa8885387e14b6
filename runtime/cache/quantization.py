"""Moves a cache into a new pool of codes. The old one is freed, or left to the cache's clones."""

from collections.abc import Hashable
from functools import partial
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import HostInts
from ...backend_api.codes import CodecName
from ...backend_api.errors import ArgumentError
from ...backend_api.layers import KVLayer
from ...fallback.expr import Expr
from ...fallback.pages import encoded
from . import centering
from .centers import Centers, layered
from .copies import kept_positions
from .ledger import PageIds
from .new_keys import less_centers
from .pool import Pool
from .section import Section
from .sequence import Sequence
from .state import Cache


def quantize(cache: Cache, codec: CodecName) -> None:
    if cache.pool.max_bytes is not None:
        raise ArgumentError(
            "cache has max_bytes, so its pool can't be replaced; "
            f"give create_cache codec={codec!r} instead"
        )
    if cache.pool.form != cache.pool.form.with_codec(codec):
        cache.edit(_move_to_new_pool, codec)


def _move_to_new_pool(cache: Cache, codec: CodecName) -> None:
    pool = Pool(cache.pool.p, cache.pool.form.with_codec(codec))
    olds = (x for number, x in enumerate(cache.held) if number != cache.pool.copies)
    held = tuple(
        _copies(cache, new) if new.holds_copies else _moved(cache.max_seq_len, next(olds), new)
        for new in pool.sections
    )
    cache.commit(held, cache.ragged_update, pool=pool)


def _copies(cache: Cache, new: Section) -> tuple[Sequence, ...]:
    """The old ones, or else some of the tokens as they are held. One that is gone is zeros."""
    if cache.pool.copies is not None:
        return _moved(cache.max_seq_len, cache.held[cache.pool.copies], new)
    sequences = []
    for row, end in enumerate(cache.next_positions.tolist()):
        positions = kept_positions(0, end, cache.rollback)
        pages = new.lease(new.free_pages(len(positions)))
        for layer, number in enumerate(new.numbers):
            section, own = cache.pool.places[number]
            old = cache.held[section][row]
            indices = old.indices_of(positions)
            if len(found := indices[indices >= 0]):
                sides = [old.keys(own, found)]
                if isinstance(new.records[layer], KVLayer):
                    sides.append(old.section.tokens(own, 1, old.slots_at(found)))
                new.write(layer, pages.ids[indices >= 0], encoded(sides, new.dtype, None))
        sequences.append(Sequence(pages, next_position=end).holding(pages, 0, positions, None))
    return tuple(sequences)


def _with_new_centers(sequence: Sequence, is_int4: bool) -> Sequence:
    section, positions = sequence.section, sequence.positions

    def read(layer: int, indices: HostInts) -> centering.Floats:
        keys = sequence.keys(layer, indices).cast(section.dtype).cast("float32")
        return section.p.to_numpy(keys.data)

    each = [
        centering.extended(None, positions, 0, partial(read, layer), is_int4)
        if isinstance(record, KVLayer) and not section.holds_copies
        else None
        for layer, record in enumerate(section.records)
    ]
    return sequence._replace(centers=layered(each))


def _positions_by_page(sequence: Sequence) -> HostInts:
    """`[pages, page_size]`. A slot that the sequence doesn't use counts as its nearest token's."""
    size = sequence.section.page_size
    indices = np.arange(len(sequence.pages.ids) * size) - sequence.start
    return sequence.positions.take(indices, mode="clip").reshape(-1, size)


def _centers_of_page(sequence: Sequence, positions: HostInts) -> Hashable:
    """Equal for two sequences that would store the keys of a page less the same centers."""

    def of_layer(centers: Centers) -> bytes | None:
        used, which = np.unique(centers.at(positions), return_inverse=True)
        vectors = centers.vectors[:, used]
        return sha256(which.tobytes() + vectors.tobytes()).digest() if vectors.any() else None

    return frozenset(
        (layer, own) for layer, x in enumerate(sequence.centers) if x and (own := of_layer(x))
    )


def _moved(max_seq_len: int, old: tuple[Sequence, ...], new: Section) -> tuple[Sequence, ...]:
    """The sequences go on sharing a page wherever they agree on its centers."""
    centered = [_with_new_centers(x, new.has_int4_keys) for x in old]
    numbers: dict[Hashable, int] = {}
    tables, firsts = [], []
    for pair in zip(old, centered, strict=True):
        pages = zip(pair[0].pages.ids.tolist(), _positions_by_page(pair[0]), strict=True)
        keys = [(page, *(_centers_of_page(x, own) for x in pair)) for page, own in pages]
        firsts.append(np.flatnonzero([key not in numbers for key in keys]))
        tables.append([numbers.setdefault(key, len(numbers)) for key in keys])
    targets = new.free_pages(len(numbers), len(tables) * new.pages_for(max_seq_len))

    sequences = []
    for before, after, table, own in zip(old, centered, tables, firsts, strict=True):
        _convert(before, new, after, own, targets[table])
        sequences.append(after._replace(pages=new.lease(targets[table])))
    return tuple(sequences)


def _convert(
    before: Sequence, new: Section, after: Sequence, pages: NDArray[np.intp], ids: PageIds
) -> None:
    """Writes some of a sequence's `pages` into the new section, where its pages are `ids`."""
    old, p, positions = before.section, new.p, _positions_by_page(before)

    def vectors(centers: Centers, some: NDArray[np.intp]) -> Expr:
        return Expr(p, p.from_numpy(centers.vectors[:, centers.at(positions[some].ravel())]))

    for first in range(0, len(pages), old.pages_at_once):
        some = pages[first : first + old.pages_at_once]
        slots, targets = old.slots_of(before.pages.ids[some]), new.slots_of(ids[some])
        for layer, (record, codec) in enumerate(zip(new.records, new.codecs, strict=True)):
            if codec is None:
                new.write(layer, targets, old.read(layer, slots))
                continue
            key = old.tokens(layer, 0, slots)
            if centers := before.centers_in(layer):
                key = key + vectors(centers, some)
            sides = [key.cast(new.dtype)]
            if centers := after.centers_in(layer):
                sides = [less_centers(key, vectors(centers, some), new.dtype)]
            if isinstance(record, KVLayer):
                sides.append(old.tokens(layer, 1, slots).cast(new.dtype))
            if turns := new.rotations[layer]:
                sides = [x.wrap(turns.turned(n, x.widened().data)) for n, x in enumerate(sides)]
            new.write(layer, targets, encoded(sides, sides[0].dtype, codec))
