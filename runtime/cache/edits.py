"""The ops that change which tokens a cache holds, and move none. `Cache.edit` runs them."""

import numpy as np

from ...backend_api.calls import HostInts
from ...backend_api.errors import ArgumentError
from .appends import refuse_later, window_start
from .section import Section
from .sequence import Entropies, Sequence
from .state import Cache, nothing_held


def _truncated(
    cache: Cache, section: Section, sequence: Sequence, index: int, position: int
) -> Sequence:
    refuse_later(sequence, index, position)
    if section.holds_copies:  # A token that has none is read from its codes.
        return sequence.between(0, position)
    start, floor = window_start(cache.window_in(section), position), sequence.window_floor
    if start < min(floor, position):
        lost = (
            f"whose window starts at {start}, but row {index} has dropped the tokens before {floor}"
        )
        if section.holds_states:
            lost = f"but row {index} has its recurrent states only from position {floor + 1} on"
        remedy = "" if cache.rollback is None else "give create_model_cache a larger rollback, "
        raise ArgumentError(
            f"position is {position}, {lost}; go back less far, {remedy}"
            "or clone the cache before the updates that you may undo"
        )
    return sequence.between(0, position)


def truncate(cache: Cache, positions: HostInts) -> None:
    if not np.array_equal(positions, cache.next_positions):
        rows = [*enumerate(positions.tolist())]
        held = tuple(
            tuple(_truncated(cache, section, x, *row) for x, row in zip(own, rows, strict=True))
            for section, own in zip(cache.pool.sections, cache.held, strict=True)
        )
        cache.commit(held)


def reorder(cache: Cache, order: HostInts) -> None:
    last = cache.ragged_update
    held = tuple(tuple(own[index].shared() for index in order.tolist()) for own in cache.held)
    cache.commit(held, last and last._replace(lengths=last.lengths[order]))


def clear(cache: Cache) -> None:
    cache.commit(nothing_held(cache.pool, len(cache.sequences)), was_given_entropy=False)


def set_entropy(cache: Cache, entropy: Entropies, positions: HostInts) -> None:
    """`entropy[b, t]` belongs to position `positions[b] + t`. What isn't held is skipped."""
    count = entropy.shape[1]
    if count and cache.sequences and (positions + count - 1 > cache.next_positions).all():
        raise ArgumentError(
            f"entropy has {count} entries from position {positions}, but the rows end at "
            f"{cache.next_positions}; it may reach at most one token beyond those held"
        )
    each = map(_with_entropy, cache.sequences, entropy, positions.tolist())
    cache.commit((tuple(each), *cache.held[1:]), cache.ragged_update, was_given_entropy=True)


def _with_entropy(sequence: Sequence, given: Entropies, position: int) -> Sequence:
    known = np.append(sequence.entropy, np.float32(sequence.next_entropy))
    offsets = np.append(sequence.positions, sequence.next_position) - position
    covered = (offsets >= 0) & (offsets < len(given))
    known[covered] = given[offsets[covered]]
    return sequence._replace(entropy_pieces=(known[:-1],), next_entropy=float(known[-1]))
