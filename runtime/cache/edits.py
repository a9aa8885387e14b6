"""The ops that change which tokens a cache holds, and move none. `Cache.edit` runs them."""

import numpy as np

from ...backend_api.calls import HostInts
from ...backend_api.errors import ArgumentError
from .appends import refuse_later, window_start
from .sequence import Entropies, Sequence, empty_sequences
from .state import Cache


def _truncated_sequence(cache: Cache, index: int, position: int) -> Sequence:
    sequence = cache.sequences[index]
    refuse_later(sequence, index, position)
    if window_start(cache, position) < min(sequence.window_floor, position):
        raise ArgumentError(
            f"position is {position}, whose window starts at {window_start(cache, position)}, "
            f"but row {index} has dropped the tokens before {sequence.window_floor}; "
            "go back less far, or clone the cache before the updates that you may undo"
        )
    return sequence.between(cache.pool, 0, position)


def truncate(cache: Cache, positions: HostInts) -> None:
    if not np.array_equal(positions, cache.next_positions):
        each = enumerate(positions.tolist())
        cache.commit(tuple(_truncated_sequence(cache, *row) for row in each))


def reorder(cache: Cache, order: HostInts) -> None:
    last = cache.ragged_update
    sequences = tuple(cache.sequences[index].shared(cache.pool) for index in order.tolist())
    cache.commit(sequences, last and last._replace(lengths=last.lengths[order]))


def clear(cache: Cache) -> None:
    cache.commit(empty_sequences(cache.pool, len(cache.sequences)), was_given_entropy=False)


def set_entropy(cache: Cache, entropy: Entropies, positions: HostInts) -> None:
    """`entropy[b, t]` belongs to position `positions[b] + t`. What isn't held is skipped."""
    count = entropy.shape[1]
    if count and cache.sequences and (positions + count - 1 > cache.next_positions).all():
        raise ArgumentError(
            f"entropy has {count} entries from position {positions}, but the rows end at "
            f"{cache.next_positions}; it may reach at most one token beyond those held"
        )
    each = map(_with_entropy, cache.sequences, entropy, positions.tolist())
    cache.commit(tuple(each), cache.ragged_update, was_given_entropy=True)


def _with_entropy(sequence: Sequence, given: Entropies, position: int) -> Sequence:
    known = np.append(sequence.entropy, np.float32(sequence.next_entropy))
    offsets = np.append(sequence.positions, sequence.next_position) - position
    covered = (offsets >= 0) & (offsets < len(given))
    known[covered] = given[offsets[covered]]
    return sequence._replace(entropy_pieces=(known[:-1],), next_entropy=float(known[-1]))
