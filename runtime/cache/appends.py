"""Makes room for new tokens."""

import numpy as np

from ...backend_api.calls import HostInts
from ...backend_api.errors import ArgumentError
from .ledger import PageIds
from .pool import PAGE_SIZE, Pool, Slots, pages_for, slots_of
from .sequence import Entropies, Sequence
from .state import Cache


def window_start(cache: Cache, position: int) -> int:
    """The earliest position that a token at `position` attends to."""
    return 0 if cache.window_size is None else max(0, position - cache.window_size + 1)


def refuse_later(sequence: Sequence, index: int, position: int) -> None:
    if position > sequence.next_position:
        raise ArgumentError(
            f"position is {position}, but row {index} ends at {sequence.next_position}; "
            "it must be no later"
        )


def _kept(cache: Cache, sequence: Sequence, index: int, position: int, count: int) -> Sequence:
    """What a sequence keeps when it takes `count` tokens at `position`."""
    refuse_later(sequence, index, position)
    if position < sequence.next_position and sequence.length < sequence.next_position:
        raise ArgumentError(
            f"position is {position}, but row {index} has dropped tokens and its next position is "
            f"{sequence.next_position}; leave position out to append, "
            "or go back with truncate_cache"
        )
    return sequence.between(cache.pool, window_start(cache, position) if count else 0, position)


def lengthened(
    caches: list[Cache],
    counts: list[int],
    culprit: str,
    positions: HostInts | None = None,
    entropy: Entropies | None = None,
) -> list[Sequence]:
    """The caches' sequences, each with `counts` more tokens in slots that no other can see.

    `culprit` is the argument to blame if there are too many. The caches stay as they are.
    """
    pool = caches[0].pool
    pool.finish()
    sequences: list[Sequence] = []
    short: list[tuple[int, bool]] = []
    for cache in caches:
        for old in cache.sequences:
            index = len(sequences)
            kept, count = old, counts[index]
            if positions is not None or cache.window_size is not None:
                position = old.next_position if positions is None else positions.item(index)
                kept = _kept(cache, old, index, position, count)
            if kept.length + count > cache.max_seq_len:
                raise ArgumentError(
                    f"{culprit} would bring row {index} to {kept.length + count} tokens; "
                    f"the cache's max_seq_len is {cache.max_seq_len}"
                )
            if count:
                room = -(kept.start + kept.length) % PAGE_SIZE
                must_copy = room > 0 and _last_page_is_shared(pool, old, kept)
                if must_copy or count > room:
                    short.append((index, must_copy))
                given = None if entropy is None else entropy[index, :count]
                kept = kept.extended(count, given)
            sequences.append(kept)
    if short:
        _add_pages(pool, sequences, short, caches)
    return sequences


def _last_page_is_shared(pool: Pool, old: Sequence, kept: Sequence) -> bool:
    if kept.next_position < old.next_position:  # The rest of it still holds tokens of `old`.
        return True
    holders: int = pool.references.item(kept.pages.ids.item(-1))
    return holders > 1 + (kept.pages is not old.pages)


def _add_pages(
    pool: Pool, sequences: list[Sequence], short: list[tuple[int, bool]], caches: list[Cache]
) -> None:
    """`short` has the index of each sequence that lacks pages, and whether to copy its last."""
    plans, copies, needed = [], [], 0
    for index, must_copy in short:
        sequence = sequences[index]
        ids = sequence.pages.ids
        if must_copy:
            copies.append((ids[-1], needed))
            ids = ids[:-1]
        fresh = pages_for(sequence.start + sequence.length) - len(ids)
        plans.append((index, ids, slice(needed, needed + fresh)))
        needed += fresh

    free = pool.free_pages(needed, _useful_pages(pool, caches))
    if copies:
        sources, targets = np.array(copies, np.int32).T
        _copy_pages(pool, sources, free[targets])
    for index, ids, new in plans:
        pages = pool.lease(np.concatenate([ids, free[new]]))
        sequences[index] = Sequence(pages, *sequences[index][1:])


def _useful_pages(pool: Pool, caches: list[Cache]) -> int | None:
    """The most that the pool can need, if it serves one cache alone."""
    cache = caches[0]
    if len(caches) > 1 or pool.max_bytes is not None:
        return None
    if sum(len(sequence.pages.ids) for sequence in cache.sequences) < pool.references.sum():
        return None
    return len(cache.sequences) * pages_for(cache.max_seq_len)


def _copy_pages(pool: Pool, sources: PageIds, targets: PageIds) -> None:
    for first in range(0, len(sources), pool.pages_at_once):
        some = slice(first, first + pool.pages_at_once)
        old, new = slots_of(sources[some]), slots_of(targets[some])
        for layer in range(pool.num_layers):
            pool.write(layer, new, pool.read(layer, old))


def new_slots(pool: Pool, sequences: list[Sequence], counts: list[int]) -> Slots:
    """Where the last `counts` tokens of each sequence are to be written, one after another."""
    if counts.count(1) == len(counts):
        slots = np.array([sequence.last_slot() for sequence in sequences], np.int32)
    else:
        pairs = zip(sequences, counts, strict=True)
        slots = np.concatenate([x.slots(x.length - count, x.length) for x, count in pairs])
    pool.forget_token_ids(slots)
    return slots
