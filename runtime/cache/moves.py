"""Gathers tokens into pages of the same section, even into pages that it has yet to read from."""

import numpy as np

from .form import PAGE_SIZE
from .ledger import PageIds
from .section import Section, Slots


class Moves:
    """Fills page `targets[n]` from the slots `sources[n]`, in every plane.

    The targets are the `free` pages, and then those `vacated` ones that are needed. One of those is
    written only once it has been read for the last time. Each task can be run again if it fails.
    """

    def __init__(self, section: Section, sources: Slots, free: PageIds, vacated: PageIds) -> None:
        count, size = len(sources), section.pages_at_once
        last_read = np.full(section.capacity, -1)
        for first in range(0, count, size):
            last_read[sources[first : first + size] // PAGE_SIZE] = first
        vacated = vacated[np.argsort(last_read[vacated], stable=True)]
        self.targets: PageIds = np.concatenate([free, vacated])[:count]
        self.overwrites = count > len(free)
        self._sources, self._size = sources, size

        # A task is a piece's first page, and whether to write the piece or to read it.
        self._tasks: list[tuple[int, bool]] = []
        unwritten = 0
        for first in range(0, count, size):
            self._tasks.append((first, False))
            while unwritten <= first and last_read[self.targets[unwritten:][:size]].max() <= first:
                self._tasks.append((unwritten, True))
                unwritten += size
        self._done = 0
        self._in_transit: dict[int, object] = {}
        self._token_ids = section.token_ids()[sources.ravel()]

    def __call__(self, section: Section, stop: int | None = None) -> None:
        """Run the tasks that remain, or only up to task `stop`."""
        planes = [
            (layer, side) for layer, xs in enumerate(section.layers) for side in range(len(xs))
        ]
        total = len(planes) * len(self._tasks)
        while self._done < (total if stop is None else stop):
            plane, task = divmod(self._done, len(self._tasks))
            first, writes = self._tasks[task]
            self._run(section, *planes[plane], first, writes)
            self._done += 1
            if writes:
                del self._in_transit[first]
        if stop is None:
            section.token_ids()[section.slots_of(self.targets)] = self._token_ids

    def _run(self, section: Section, layer: int, side: int, first: int, writes: bool) -> None:
        p, planes, piece = section.p, section.layers[layer], slice(first, first + self._size)
        if writes:
            slots = section.slots_of(self.targets[piece])
            section.forget_token_ids(slots)
            planes[side] = p.put(planes[side], p.from_numpy(slots), self._in_transit[first], 1)
            p.schedule(planes, ())
        else:
            tokens = p.take(planes[side], p.from_numpy(self._sources[piece].ravel()), 1)
            p.schedule(planes, (tokens,))
            self._in_transit[first] = tokens
