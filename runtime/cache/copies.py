"""The exact copies that a cache with 4-bit keys has of position 0 and of its latest tokens.

A model leans on those few tokens far more than on any others. Their copies lie in a section of
their own, one to a page. So a copy never changes, and clones share it. A row's copies are those of
position 0 and of one run up to its latest token, whatever eviction or a window has dropped.
"""

from typing import Any, NamedTuple

import numpy as np

from ...backend_api.calls import HostInts
from ...backend_api.codes import EXACT_TOKENS
from ...fallback.expr import Expr
from .section import Section
from .sequence import Sequence


class Copies(NamedTuple):
    """Those of one layer, for each sequence of a batch."""

    section: Section
    layer: int
    planes: list[Any]
    sequences: tuple[Sequence, ...]
    ids: list[Any]
    """Each sequence's slots, as they were numbered in this `generation` of the section."""
    generation: int

    def part(self, some: range) -> "Copies":
        rows = slice(some.start, some.stop)
        return self._replace(sequences=self.sequences[rows], ids=self.ids[rows])


def kept_positions(first: int, stop: int, rollback: int | None) -> HostInts:
    """Those from `first` up to `stop` that keep their copies, in a row that ends at `stop`."""
    run = np.arange(max(first, stop - EXACT_TOKENS - (rollback or 0)), stop)
    return np.concatenate([[0], run]) if first == 0 and len(run) < stop else run


def with_positions(sequence: Sequence, new: HostInts) -> Sequence:
    """With copies at these later positions too. The caller adds their pages."""
    positions = np.concatenate([sequence.positions, new])
    longer = sequence._replace(next_position=new.item(-1) + 1)
    return longer.holding(sequence.pages, 0, positions, None)


def trimmed(sequence: Sequence, rollback: int | None) -> Sequence:
    positions = sequence.positions
    is_kept = (positions == 0) | (
        positions >= sequence.next_position - EXACT_TOKENS - (rollback or 0)
    )
    if is_kept.all():
        return sequence
    pages = sequence.section.lease(sequence.pages.ids[is_kept])
    return sequence.holding(pages, 0, positions[is_kept], None)


def overlaid(x: Expr, side: int, sequences: tuple[Sequence, ...], copies: Copies) -> Expr:
    """K or V, `[B, H, S, D]`, with the copies that each row's latest query reads."""
    rows, heads, keys, dim = x.shape
    places, slots = [np.zeros(0, np.int64)], [np.zeros(0, np.int32)]
    for row, (held, own, ids) in enumerate(
        zip(sequences, copies.sequences, copies.ids, strict=True)
    ):
        positions = own.positions
        indices = held.indices_of(positions)
        is_near = (positions == 0) | (positions >= own.next_position - EXACT_TOKENS)
        places.append(row * keys + indices[is_near & (indices >= 0)])
        slots.append(ids[is_near & (indices >= 0)])
    if not (chosen := np.concatenate(slots)).size:
        return x
    exact = copies.section.tokens(copies.layer, side, chosen)
    x.p.schedule(copies.planes, (exact.data,))
    flat = x.swap(0, 1).reshape(heads, rows * keys, dim)
    flat = flat.wrap(x.p.contiguous(flat.data)).put(np.concatenate(places), exact, 1)
    return flat.reshape(heads, rows, keys, dim).swap(0, 1)
