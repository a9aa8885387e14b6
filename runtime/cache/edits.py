"""The ops that change a cache within its pool. Their arguments have the right shapes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...backend_api.calls import CacheWriteCall, HostInts
from ...backend_api.errors import ArgumentError
from .pool import PAGE_SIZE, Lease, Pool, pages_for, slots_of
from .sequence import Entropies, Sequence, empty_sequences
from .state import Cache, Update


def _window_start(cache: Cache, position: int) -> int:
    """The earliest position that a token at `position` attends to."""
    return 0 if cache.window_size is None else max(0, position - cache.window_size + 1)


def _refuse_later(sequence: Sequence, index: int, position: int) -> None:
    if position > sequence.next_position:
        raise ArgumentError(
            f"position is {position}, but row {index} ends at {sequence.next_position}; "
            "it must be no later"
        )


def _kept_by_update(cache: Cache, index: int, position: int, count: int) -> Sequence:
    """What a sequence keeps when it takes `count` tokens at `position`."""
    sequence = cache.sequences[index]
    _refuse_later(sequence, index, position)
    if position < sequence.next_position and sequence.length < sequence.next_position:
        raise ArgumentError(
            f"position is {position}, but row {index} has dropped tokens and its next position is "
            f"{sequence.next_position}; leave position out to append, "
            "or go back with truncate_cache"
        )
    kept = sequence.between(cache.pool, _window_start(cache, position) if count else 0, position)
    if kept.length + count > cache.max_seq_len:
        raise ArgumentError(
            f"key would bring row {index} to {kept.length + count} tokens; "
            f"the cache's max_seq_len is {cache.max_seq_len}"
        )
    return kept


def _with_room(cache: Cache, kept: list[Sequence], counts: list[int]) -> list[Lease]:
    """Each sequence's pages, followed by `counts` slots that no other sequence can see."""
    pool = cache.pool
    plans, copies, needed = [], [], 0
    for old, sequence, count in zip(cache.sequences, kept, counts, strict=True):
        ids, end = sequence.pages.ids, sequence.start + sequence.length
        if count and end % PAGE_SIZE:
            # After going back, the rest of the last page still holds tokens of the old sequence.
            went_back = sequence.next_position < old.next_position
            if went_back or pool.holders(ids[-1]) > 1 + (sequence.pages is not old.pages):
                copies.append((ids[-1], needed))
                ids = ids[:-1]
        fresh = pages_for(end + count) - len(ids)
        plans.append((sequence.pages, ids, slice(needed, needed + fresh)))
        needed += fresh
    if not needed:
        return [sequence.pages for sequence in kept]

    # With none to spare, the first tokens after a long prompt would copy the whole pool.
    free = pool.free_pages(needed, spare=needed // 16)
    if copies:
        sources, targets = np.array(copies, np.int32).T
        pool.write(slots_of(free[targets]), pool.read(slots_of(sources)))
    return [
        pool.lease(np.concatenate([ids, free[new]])) if new.stop > new.start else lease
        for lease, ids, new in plans
    ]


def _updated_sequences(
    cache: Cache, counts: list[int], positions: HostInts | None, entropy: Entropies | None
) -> tuple[Sequence, ...]:
    starts = (
        [sequence.next_position for sequence in cache.sequences]
        if positions is None
        else positions.tolist()
    )
    kept = [_kept_by_update(cache, i, starts[i], count) for i, count in enumerate(counts)]
    return tuple(
        kept[i].extended(pages, counts[i], None if entropy is None else entropy[i, : counts[i]])
        for i, pages in enumerate(_with_room(cache, kept, counts))
    )


def update(
    write: Callable[[CacheWriteCall], list[Any]],
    call: CacheWriteCall,
    cache: Cache,
    tokens: int,
    positions: HostInts | None,
    lengths: HostInts | None,
    entropy: Entropies | None,
) -> None:
    """Makes room for `call`'s key and value, `tokens` a sequence, and has `write` store them."""
    pool, batch = cache.pool, len(cache.sequences)
    counts = [tokens] * batch if lengths is None else lengths.tolist()
    with pool.editing():
        sequences = _updated_sequences(cache, counts, positions, entropy)
        if any(counts):
            slots = np.full((batch, tokens), -1, np.int32)
            for i, (sequence, count) in enumerate(zip(sequences, counts, strict=True)):
                slots[i, :count] = sequence.slots(sequence.length - count, sequence.length)
            pool.planes = list(write(call._replace(planes=pool.planes, slots=slots)))
            pool.p.schedule(pool.planes, ())
        cache.commit(sequences, None if lengths is None else Update(tokens, lengths))
        cache.was_given_entropy |= entropy is not None


def _truncated_sequence(cache: Cache, index: int, position: int) -> Sequence:
    sequence = cache.sequences[index]
    _refuse_later(sequence, index, position)
    if _window_start(cache, position) < min(sequence.window_floor, position):
        raise ArgumentError(
            f"position is {position}, whose window starts at {_window_start(cache, position)}, "
            f"but row {index} has dropped the tokens before {sequence.window_floor}; "
            "go back less far, or clone the cache before the updates that you may undo"
        )
    return sequence.between(cache.pool, 0, position)


def truncate(cache: Cache, positions: HostInts) -> None:
    if not np.array_equal(positions, cache.next_positions):
        with cache.pool.editing():
            cache.commit(
                tuple(_truncated_sequence(cache, *each) for each in enumerate(positions.tolist()))
            )


def reorder(cache: Cache, order: HostInts) -> None:
    last = cache.ragged_update
    with cache.pool.editing():
        sequences = tuple(cache.sequences[index].shared(cache.pool) for index in order.tolist())
        cache.commit(sequences, last and last._replace(lengths=last.lengths[order]))


def clear(cache: Cache) -> None:
    with cache.pool.editing():
        old = cache.pool
        pool = Pool(old.p, old.heads, old.dims, old.dtype, old.codec)
        cache.commit(empty_sequences(pool, len(cache.sequences)))
        cache.pool, cache.was_given_entropy = pool, False


def set_entropy(cache: Cache, entropy: Entropies, positions: HostInts) -> None:
    """`entropy[b, t]` belongs to position `positions[b] + t`. What isn't held is skipped."""
    count = entropy.shape[1]
    if count and cache.sequences and (positions + count - 1 > cache.next_positions).all():
        raise ArgumentError(
            f"entropy has {count} entries from position {positions}, but the rows end at "
            f"{cache.next_positions}; it may reach at most one token beyond those held"
        )
    sequences = []
    for sequence, given, position in zip(cache.sequences, entropy, positions.tolist(), strict=True):
        known = np.append(sequence.entropy, np.float32(sequence.next_entropy))
        offsets = np.append(sequence.positions, sequence.next_position) - position
        covered = (offsets >= 0) & (offsets < count)
        known[covered] = given[offsets[covered]]
        sequences.append(
            sequence._replace(entropy_pieces=(known[:-1],), next_entropy=float(known[-1]))
        )
    cache.sequences, cache.was_given_entropy = tuple(sequences), True
