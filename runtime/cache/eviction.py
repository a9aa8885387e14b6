"""Closes the gaps that evicted tokens leave, inside the pool.

Wherever some page of the pool already holds the right tokens, a sequence takes that page. So
what sequences shared stays shared, even if they are evicted by separate calls. Only the other
pages are gathered: into free pages, and then into those that the eviction itself vacates.
"""

import contextlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import HostInts
from ...backend_api.errors import ArgumentError
from .form import PAGE_SIZE
from .ledger import PageIds, assign_at_once
from .moves import Moves
from .pool import Pool
from .scores import Indices
from .section import Section, Slots
from .sequence import Sequence
from .state import Cache

_WITHIN = np.arange(PAGE_SIZE)


class _Layout(NamedTuple):
    """Where a sequence's kept tokens will lie."""

    start: int
    pages: PageIds  # -1 for a page that must be gathered
    sources: Slots  # [pages, PAGE_SIZE]: where each slot's token lies now


def _pages_for(slots: int) -> int:
    return -(-slots // PAGE_SIZE)


def _ready_pages(section: Section, ids: HostInts) -> tuple[Indices, Indices]:
    """The pages in use that end with a stretch of these tokens, which fills the page or begins
    with the first of them; and the index among the tokens of each page's last.
    """
    held = section.token_ids().reshape(-1, PAGE_SIZE)
    pages = np.flatnonzero((section.references > 0) & (held[:, -1] > 0))
    if not len(pages):
        return pages, pages
    order = ids.argsort(stable=True)
    ends = order[ids.searchsorted(held[pages, -1], sorter=order) % len(ids)]
    found = ids[ends] == held[pages, -1]
    pages, ends = pages[found], ends[found]
    indices = ends[:, None] - _WITHIN[::-1]
    whole = ((indices < 0) | (held[pages] == ids[np.maximum(indices, 0)])).all(1)
    return pages[whole], ends[whole]


def _best_start(
    starts: Indices, is_shared: NDArray[np.bool_], shared_before: int, length: int
) -> int:
    """Each ready page fits one start. Keeping shared pages comes first, and moving little next."""
    if is_shared.any():
        return int(np.bincount(starts[is_shared]).argmax())
    if shared_before > 1 or not len(starts):  # The other holders must arrive at the same start.
        return 0
    votes = np.bincount(starts)
    start, least = int(votes.argmax()), _pages_for(length)
    is_worth_a_page = 4 * votes[start] >= least
    return start if is_worth_a_page or _pages_for(start + length) == least else 0


def _layout(section: Section, sequence: Sequence, kept: Indices) -> _Layout:
    if not len(kept):
        return _Layout(0, np.zeros(0, np.int32), np.zeros((0, PAGE_SIZE), np.int32))
    slots, own = sequence.slots(0, sequence.length)[kept], sequence.pages.ids
    ready, ends = _ready_pages(section, section.identify(slots))
    starts = (PAGE_SIZE - 1 - ends) % PAGE_SIZE
    other_holders = section.references.copy()
    other_holders[own] -= 1
    is_shared, shared_before = other_holders[ready] > 0, int(np.count_nonzero(other_holders[own]))
    start = _best_start(starts, is_shared, shared_before, len(kept))

    pages = np.full(_pages_for(start + len(kept)), -1, np.int32)
    for chosen in (starts == start, (starts == start) & is_shared):
        pages[(start + ends[chosen]) // PAGE_SIZE] = ready[chosen]
    # The slots before the first token and after the last get copies of those two.
    indices = np.arange(len(pages) * PAGE_SIZE).reshape(-1, PAGE_SIZE) - start
    sources = slots.take(indices, mode="clip")
    in_use = (indices[-1] >= 0) & (indices[-1] < len(kept))
    last_page = slots[-1] // PAGE_SIZE
    is_in_place = (sources[-1] == last_page * PAGE_SIZE + _WITHIN)[in_use].all()
    # Old tokens in its unused slots may have made it a ready page too, and appends would hit them.
    if pages[-1] < 0 and is_in_place and last_page not in pages:
        pages[-1] = last_page
    return _Layout(start, pages, sources)


def _moves(pool: Pool, old: list[Sequence], layouts: list[_Layout]) -> Moves:
    """Plans the gathering of the missing pages, and enters their numbers in the layouts."""
    section = pool.sections[0]
    holders = section.references.copy()
    for sequence, layout in zip(old, layouts, strict=True):
        holders[sequence.pages.ids] -= 1
        holders[layout.pages[layout.pages >= 0]] += 1
    vacated = np.flatnonzero((holders == 0) & (section.references > 0)).astype(np.int32)

    # Going through all the sequences side by side vacates their shared pages soonest.
    missing = sorted(
        (index, row)
        for row, layout in enumerate(layouts)
        for index in np.flatnonzero(layout.pages < 0).tolist()
    )
    distinct: dict[bytes, int] = {}
    numbers = [
        distinct.setdefault(layouts[row].sources[index].tobytes(), len(distinct))
        for index, row in missing
    ]
    sources = np.frombuffer(bytearray().join(distinct), np.int32).reshape(-1, PAGE_SIZE)
    at_hand = min(len(sources), int(np.count_nonzero(section.references == 0)))
    free = pool.free_pages(section, max(at_hand, len(sources) - len(vacated)))
    moves = Moves(section, sources, free, vacated)
    for (index, row), number in zip(missing, numbers, strict=True):
        layouts[row].pages[index] = moves.targets[number]
    return moves


def _keep_only(cache: Cache, kept: dict[int, Indices]) -> None:
    section, sequences = cache.pool.sections[0], list(cache.sequences)
    section.finish()
    layouts = [_layout(section, sequences[row], indices) for row, indices in kept.items()]
    moves = _moves(cache.pool, [sequences[row] for row in kept], layouts)
    moves(section, stop=1 if moves.overwrites else None)
    for (row, indices), layout in zip(kept.items(), layouts, strict=True):
        old = sequences[row]
        entropy = old.entropy[indices] if old.entropy_pieces else None
        pages = section.lease(layout.pages)
        sequences[row] = old.holding(pages, layout.start, old.positions[indices], entropy)

    # Overwritten tokens can't be brought back. So the eviction counts as done from here on, and
    # if its moves are cut short, whatever uses the pool next finishes them first.
    rest = {"unfinished": moves if moves.overwrites else None}
    assign_at_once(
        (section, rest), cache.change((tuple(sequences), *cache.held[1:]), cache.ragged_update)
    )
    with contextlib.suppress(MemoryError):
        section.finish()


def refuse_recurrent(cache: Cache) -> None:
    if cache.pool.sections[-1].holds_states:
        raise ArgumentError(
            "cache has a DeltaLayer or a ConvLayer, whose state can't forget a token, "
            "so nothing can be evicted from it"
        )


def evict(cache: Cache, kept: list[Indices]) -> int:
    """Keep only these tokens of each sequence, and count the others."""
    losses = [x.length - len(own) for x, own in zip(cache.sequences, kept, strict=True)]
    if any(losses):
        cache.edit(_keep_only, {row: kept[row] for row, loss in enumerate(losses) if loss})
    return sum(losses)
