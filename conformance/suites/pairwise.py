"""Few combinations of factors, in which every two values meet."""

import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, product
from typing import Any


def covering(factors: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    """Greedy, and the same on every machine: `random()` is stable across Python versions."""
    rng = random.Random(0)
    choices = [[(name, i) for i in range(len(values))] for name, values in factors.items()]
    unmet = {pair for a, b in combinations(choices, 2) for pair in product(a, b)}
    while unmet:
        start = dict(min(unmet))
        candidates = [
            [(name, start.get(name, int(rng.random() * len(x)))) for name, x in factors.items()]
            for _ in range(20)
        ]
        best = max(candidates, key=lambda row: len(unmet.intersection(combinations(row, 2))))
        unmet.difference_update(combinations(best, 2))
        yield {name: factors[name][i] for name, i in best}
