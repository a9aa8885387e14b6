"""Covering arrays: few rows, among which every two levels of some factors meet, or every three."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

Row = dict[str, Any]
"""A level for each factor."""

_CANDIDATES = {2: 3, 3: 1}
"""How many rows compete for each place, by strength. More would shorten an array, but slowly."""
_MOST_CANDIDATES = 30
"""A tuple that is idle in this many rows is taken to be idle in all."""


@dataclass(frozen=True, eq=False)
class Space:
    """The factors of some calls, and which of their levels go together."""

    factors: Mapping[str, Sequence[Any]]
    clashes: Callable[[Row], bool] = lambda row: False
    """Whether some two of these levels can't be in one call. The row may lack factors."""
    idle: Callable[[Row], Collection[str]] = lambda row: ()
    """The factors whose level has no effect in this row, where it therefore meets no other."""
    costs: Mapping[str, Callable[[Any], float]] = field(default_factory=dict)
    """A row's work is the product of these, each of its factor's level."""
    budget: float = inf
    """The most work in a row, unless the levels that it is built around need more."""


def covering(space: Space, strength: int = 2, seed: int = 0) -> list[Row]:
    """Rows in which every `strength` levels meet, unless they clash. `strength` is 2 or 3."""
    search = _Search(space, strength, seed)
    rows = []
    while search.unmet_counts.any():
        rows.append(search.next_row())
    return rows


class _Search:
    """A greedy search. The levels of all factors are numbered in one series."""

    def __init__(self, space: Space, strength: int, seed: int) -> None:
        self._space, self._strength, self._rng = space, strength, np.random.default_rng(seed)
        self._levels = [(name, x) for name, levels in space.factors.items() for x in levels]
        self._agree = np.zeros((len(self._levels),) * 2, bool)
        for (i, a), (j, b) in combinations(enumerate(self._levels), 2):
            self._agree[i, j] = self._agree[j, i] = a[0] != b[0] and not space.clashes(dict([a, b]))

        # Costs are logarithms, and each is counted from its factor's cheapest level.
        costs = [
            np.log([space.costs[name](x) if name in space.costs else 1 for x in levels])
            for name, levels in space.factors.items()
        ]
        self._costs = np.concatenate([x - x.min() for x in costs])
        self._budget = np.log(space.budget) - sum(x.min() for x in costs)

        agree = self._agree
        self._unmet = agree.copy() if strength == 2 else agree & agree[:, None] & agree[:, :, None]
        """True at every order of each tuple that no row has yet."""
        self.unmet_counts = self._counts(self._unmet)

    def next_row(self) -> Row:
        """The best of a few rows that are built around one unmet tuple."""
        core = self._neediest_tuple()
        best: tuple[tuple[bool, int], list[int], list[int]] = (False, -1), [], []
        for attempt in range(_MOST_CANDIDATES):
            is_greedy = attempt < _CANDIDATES[self._strength]
            if best[0][0] and not is_greedy:
                break
            chosen = self._completed(core, is_greedy)
            idle = self._space.idle(self._row(chosen))
            active = [i for i in chosen if self._levels[i][0] not in idle]
            merit = set(core) <= set(active), np.count_nonzero(self._unmet[self._among(active)])
            best = max(best, ((merit[0], int(merit[1])), chosen, active))
        _, chosen, active = best
        for levels in (core, active):
            self.unmet_counts[levels] -= self._counts(self._unmet[self._among(levels)])
            self._unmet[self._among(levels)] = False
        return self._row(chosen)

    def _neediest_tuple(self) -> list[int]:
        core = [int(self.unmet_counts.argmax())]
        while len(core) < self._strength:
            core.append(int(self._counts(self._unmet[*core]).argmax()))
        return core

    def _completed(self, core: list[int], is_greedy: bool) -> list[int]:
        """Adds one level at a time: the one that meets most, and of equals a cheap one."""
        count = len(self._levels)
        merits = self._rng.random(count) / 2 - self._costs / (2 * self._costs.max() + 1)
        is_open, chosen = np.ones(count, bool), list[int]()
        room = max(self._budget, self._costs[core].sum()) + 1e-9
        while len(chosen) < len(self._space.factors):
            if len(chosen) < len(core):
                level = core[len(chosen)]
            else:
                level = int(np.where(is_open & (self._costs <= room), merits, -inf).argmax())
            if is_greedy:
                unmet = self._unmet[level]
                merits += unmet if self._strength == 2 else unmet[chosen].sum(0)
            is_open &= self._agree[level]
            room -= self._costs[level]
            chosen.append(level)
        return sorted(chosen)

    def _row(self, chosen: list[int]) -> Row:
        return dict(self._levels[i] for i in chosen)

    def _among(self, levels: list[int]) -> tuple[NDArray[np.intp], ...]:
        return np.ix_(*[np.array(levels, np.intp)] * self._strength)

    @staticmethod
    def _counts(unmet: NDArray[np.bool_]) -> NDArray[np.int64]:
        counts: NDArray[np.int64] = unmet.sum(tuple(range(1, unmet.ndim)))
        return counts
