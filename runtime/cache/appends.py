"""Makes room for new tokens."""

from typing import NamedTuple

import numpy as np

from ...backend_api.calls import HostInts
from ...backend_api.errors import ArgumentError
from . import copies
from .section import Section, Slots
from .sequence import Entropies, Sequence
from .state import Cache


class _Shortfall(NamedTuple):
    """What one sequence lacks."""

    sequence: int
    pages: int
    copies_its_last: bool


def window_start(window_size: int | None, position: int) -> int:
    """The earliest position that a token at `position` attends to."""
    return 0 if window_size is None else max(0, position - window_size + 1)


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
    return sequence.between(window_start(cache.window_size, position) if count else 0, position)


def _after_states_not_kept(old: Sequence, count: int) -> Sequence:
    """An empty sequence, `count` tokens further on."""
    end = old.next_position + count
    empty = old.between(old.next_position, old.next_position)
    return empty._replace(next_position=end, window_floor=end)


def _last_page_is_shared(section: Section, old: Sequence, kept: Sequence) -> bool:
    if kept.next_position < old.next_position:  # The rest of it still holds tokens of `old`.
        return True
    holders: int = section.references.item(kept.pages.ids.item(-1))
    return holders > 1 + (kept.pages is not old.pages)


def _extended(
    caches: list[Cache],
    number: int,
    counts: list[int],
    culprit: str,
    positions: HostInts | None,
    entropy: Entropies | None,
) -> tuple[list[Sequence], list[_Shortfall]]:
    """The sequences of one section with their new tokens, but not yet with the pages for those."""
    section = caches[0].pool.sections[number]
    section.finish()
    sequences: list[Sequence] = []
    shortfalls = []
    for cache in caches:
        for old in cache.held[number]:
            index = len(sequences)
            kept, count = old, counts[index]
            if positions is not None or cache.window_size is not None:
                position = old.next_position if positions is None else positions.item(index)
                kept = _kept(cache, old, index, position, count)
            if number == 0 and kept.length + count > cache.max_seq_len:
                raise ArgumentError(
                    f"{culprit} would bring row {index} to {kept.length + count} tokens; "
                    f"the cache's max_seq_len is {cache.max_seq_len}"
                )
            if section.holds_states and count > (most := 1 + (cache.rollback or 0)):
                kept, count = _after_states_not_kept(old, count - most), most
            if count:
                room = -(kept.start + kept.length) % section.page_size
                must_copy = room > 0 and _last_page_is_shared(section, old, kept)
                if must_copy or count > room:
                    pages = section.pages_for(count - room) + must_copy
                    shortfalls.append(_Shortfall(index, pages, must_copy))
                kept = kept.extended(count, None if entropy is None else entropy[index, :count])
            sequences.append(kept)
    return sequences, shortfalls


def _with_copies(
    caches: list[Cache], number: int, counts: list[int], is_step: bool, positions: HostInts | None
) -> tuple[list[Sequence], list[_Shortfall]]:
    """`_extended`, for the section of copies. A step's queries need one of every new token."""
    sequences: list[Sequence] = []
    shortfalls = []
    for cache in caches:
        for old in cache.held[number]:
            index = len(sequences)
            start = old.next_position if positions is None else positions.item(index)
            kept, stop = old.between(0, start), start + counts[index]
            if stop > start:
                new = (
                    np.arange(start, stop)
                    if is_step
                    else copies.kept_positions(start, stop, cache.rollback)
                )
                kept = copies.with_positions(kept, new)
                shortfalls.append(_Shortfall(index, len(new), False))
            sequences.append(kept)
    return sequences, shortfalls


def lengthened(
    caches: list[Cache],
    counts: list[int],
    is_step: bool,
    positions: HostInts | None = None,
    entropy: Entropies | None = None,
) -> list[list[Sequence]]:
    """For each section: the caches' sequences, with `counts` more tokens in slots that no other
    can see. The caches stay as they are.
    """
    pool, each, short = caches[0].pool, [], {}
    for number, section in enumerate(pool.sections):
        if section.holds_copies:
            sequences, shortfalls = _with_copies(caches, number, counts, is_step, positions)
        else:
            culprit = "counts" if is_step else "key"
            sequences, shortfalls = _extended(caches, number, counts, culprit, positions, entropy)
        each.append(sequences)
        if shortfalls:
            short[section] = number, shortfalls
    if short:
        needs = {section: sum(x.pages for x in own) for section, (_, own) in short.items()}
        pool.reserve(needs)
        for section, (number, shortfalls) in short.items():
            free = section.free_pages(needs[section], _useful_pages(caches, number))
            _add_pages(section, each[number], shortfalls, free)
    return each


def _add_pages(
    section: Section, sequences: list[Sequence], shortfalls: list[_Shortfall], free: Slots
) -> None:
    plans, copies, used = [], [], 0
    for index, count, copies_its_last in shortfalls:
        ids = sequences[index].pages.ids
        if copies_its_last:
            copies.append((ids[-1], free[used]))
            ids = ids[:-1]
        plans.append((index, np.concatenate([ids, free[used : used + count]])))
        used += count
    if copies:
        section.copy_pages(*np.array(copies, np.int32).T)
    for index, ids in plans:
        sequences[index] = Sequence(section.lease(ids), *sequences[index][1:])


def _useful_pages(caches: list[Cache], number: int) -> int | None:
    """The most that a section can need, if it serves one cache alone."""
    cache = caches[0]
    section, sequences = cache.pool.sections[number], cache.held[number]
    if len(caches) > 1 or cache.pool.max_bytes is not None or section.page_size == 1:
        return None
    if sum(len(sequence.pages.ids) for sequence in sequences) < section.references.sum():
        return None
    return len(sequences) * section.pages_for(cache.max_seq_len)


def new_slots(section: Section, sequences: list[Sequence], counts: list[int]) -> Slots:
    """Where the last `counts` tokens of each sequence are to be written, one after another."""
    if counts.count(1) == len(counts):
        slots = np.array([sequence.last_slot() for sequence in sequences], np.int32)
    else:
        pairs = zip(sequences, counts, strict=True)
        slots = np.concatenate([x.slots(x.length - count, x.length) for x, count in pairs])
    section.forget_token_ids(slots)
    return slots
