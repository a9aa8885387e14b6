"""The centers that a quantised sequence's keys are stored without, and their form for a kernel.

One scale for a key has to cover its largest channel. In models such as Qwen2 a few channels are a
hundred times the rest, and about the same in neighbouring tokens, which would leave the rest no
precision. So a key is stored less a *center*. `centering.py` chooses them.

A center belongs to a sequence and serves a run of its positions. So no stored key is ever quantised
again, whatever then happens to the sequence, its clones or its pool.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import HostInts, KeyCenters
from ...backend_api.primitives import AllPrimitives

Turn = Callable[[Any], Any]
"""Rotates vectors as a layer's keys are stored."""


class Centers:
    """One sequence's centers in one layer. They never change."""

    def __init__(self, positions: HostInts, vectors: NDArray[np.float32]) -> None:
        self.positions = positions
        """`[C]`, rising: where each one's run begins. The first also serves all that is earlier."""
        self.vectors = vectors
        """`[H, C, D]`."""
        self._on_device: dict[bool, Any] = {}

    def on_device(self, p: AllPrimitives, turn: Turn | None = None) -> Any:
        if (vectors := self._on_device.get(turn is None)) is None:
            vectors = p.from_numpy(np.ascontiguousarray(self.vectors))
            vectors = turn(vectors) if turn else vectors
            p.synchronize(vectors)
            self._on_device[turn is None] = vectors
        return vectors

    def at(self, positions: HostInts) -> NDArray[np.intp]:
        """Which center serves each of these positions."""
        return self.positions[1:].searchsorted(positions, "right")

    def only_for(self, positions: HostInts) -> "Centers | None":
        """Without those that serve none of these positions, or None if no center is left."""
        return self._only(np.unique(self.at(positions)))

    def between(self, first: int, last: int) -> "Centers | None":
        """Without those that serve only positions before `first` or after `last`."""
        low, high = self.at(np.array([first, last])).tolist()
        return self._only(np.arange(low, high + 1))

    def _only(self, used: NDArray[np.intp]) -> "Centers | None":
        if len(used) == len(self.positions):
            return self
        vectors = self.vectors[:, used]
        return Centers(self.positions[used], vectors) if vectors.any() else None


Layered = tuple[Centers | None, ...]
"""A sequence's centers for each layer. It is empty if no layer has any."""


def layered(each: Sequence[Centers | None]) -> Layered:
    return tuple(each) if any(each) else ()


def joined(
    p: AllPrimitives, runs: list[tuple[Centers, HostInts] | None], turn: Turn | None = None
) -> KeyCenters | None:
    """Takes each sequence's centers, and the index of the first key that each of those serves.

    A first key may be negative, where a call leaves a sequence's oldest keys out.
    """
    some = next((run[0] for run in runs if run), None)
    if some is None:
        return None
    heads, _, dim = some.vectors.shape
    zeros = p.full((heads, 1, dim), 0, "float32") if None in runs else None
    vectors, first_keys = [], []
    for run in runs:
        if run is None:
            vectors.append(zeros)
            first_keys.append(np.zeros(1, np.int64))
            continue
        centers, firsts = run
        unused = int(firsts[1:].searchsorted(0, "right"))
        own = centers.on_device(p, turn)
        vectors.append(p.slice(own, 1, unused, len(firsts), 1) if unused else own)
        first_keys.append(np.maximum(firsts[unused:], 0))
        first_keys[-1][0] = 0
    bounds = np.array([0, *accumulate(map(len, first_keys))], np.int64)
    together = vectors[0] if len(vectors) == 1 else p.concat(vectors, 1)
    return KeyCenters(together, np.concatenate(first_keys), bounds)
