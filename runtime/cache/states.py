"""Runs a step's recurrent layers, whose kernels write each row's new state beside its old one.

A cache with `rollback` keeps the states that its last few tokens left. A kernel gives only a
sequence's final state, so those tokens go through it in *rounds* of one token each.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from ...backend_api.calls import HostInts, StateSlots
from .section import Section
from .sequence import Sequence


class Round(NamedTuple):
    tokens: HostInts | None
    """Which of the step's tokens it takes, or None for all."""
    cu_seqlens: HostInts
    slots: StateSlots


class NewStates:
    """The part of a draft that lies in the section of states."""

    def __init__(
        self, section: Section, old: list[Sequence], new: list[Sequence], counts: list[int]
    ) -> None:
        self._section, self._old, self._new, self._counts = section, old, new, counts
        self._generation = -1
        self._rounds: list[Round] = []
        self._bound: dict[Hashable, Any] = {}

    def sequences(self) -> list[Sequence]:
        return self._new

    def bound(self, signature: Hashable, bind: Callable[[list[Round]], Any]) -> Any:
        """`bind(rounds)`, once for each signature for as long as the slots stay where they are."""
        self._section.finish()
        if self._generation != self._section.generation:
            self._rounds, self._bound = self._find_rounds(), {}
            self._generation = self._section.generation
        if (bound := self._bound.get(signature)) is None:
            bound = self._bound[signature] = bind(self._rounds)
        return bound

    def _find_rounds(self) -> list[Round]:
        counts, chains = np.array(self._counts, np.int64), []
        for old, new, count in zip(self._old, self._new, self._counts, strict=True):
            written = new.pages.ids[max(new.length - count, 0) :].tolist() if count else []
            chains.append([old.last_slot() if old.length else -1, *written])
        writes = np.array([len(chain) - 1 for chain in chains], np.int64)
        most, starts, rounds = int(writes.max(initial=0)), counts.cumsum() - counts, []
        for number in range(max(most, 1)):
            own = (number < writes) * (1 if number else counts - writes + 1)
            pairs = [x[number : number + 2] if number + 1 < len(x) else [-1, -1] for x in chains]
            read, write = np.array(pairs, np.int32).reshape(-1, 2).T.copy()
            bounds = np.cumulative_sum(own, dtype=np.int64, include_initial=True)
            tokens = (
                np.arange(bounds[-1]) + (starts - bounds[:-1]).repeat(own) if most > 1 else None
            )
            rounds.append(Round(tokens, bounds, StateSlots(read, write)))
            starts = starts + own
        return rounds
