"""Activations, in their middles, their tails and at the ends of each dtype."""

import math
from collections.abc import Iterator
from math import inf, nan
from typing import Any

import numpy as np

from ..case import Case, call, ruled
from ..inputs import Given, Normal

_VARIANTS: list[tuple[str, str, dict[str, Any]]] = [
    *(
        (op, "", {})
        for op in ("relu", "leaky_relu", "sigmoid", "gelu", "silu", "mish", "softplus", "elu")
    ),
    ("leaky_relu", "steep-", {"negative_slope": 2.5}),
    ("gelu", "tanh-", {"approximate": "tanh"}),
    ("softplus", "beta-", {"beta": 4}),
    ("softplus", "negative-beta-", {"beta": -0.5}),
    ("elu", "alpha-", {"alpha": np.float32(0.5)}),
]


@ruled(
    "An activation is right to within rounding for any input, in its tails and at its dtype's "
    "limits too."
)
def cases() -> Iterator[Case]:
    sizes = np.concatenate([np.geomspace(1e-10, 1, 30), np.linspace(1, 20, 77), [50, 80, 1000]])
    for op, prefix, options in _VARIANTS:
        tails = Given([sizes, -sizes], layout="transposed")
        yield call(op, f"{prefix}tails", tails, **options).but(relative=True)
        yield call(op, f"{prefix}middle", Normal((5, 41), 2), **options)
        ends = Given([1, 0.5, -0.5, -1, 0, nan], of_max=True)
        yield call(op, f"{prefix}ends", ends, **options).but(relative=True)
        yield call(op, f"{prefix}empty", Normal((0, 3)), **options)
    far = call("softplus", "far-out", Given([100, -20])).but(relative=True)
    yield far.gives([100, math.log1p(math.exp(-20))])
    yield call("softplus", "far-out-with-beta", Given([20]), 5).gives(20)

    for op in ("softmax", "log_softmax"):
        for axis in (-1, 0, 1):
            yield call(op, f"axis-{axis}", Normal((4, 33, 9), 3, layout="swapped"), axis)
        yield call(op, "long", Normal((2, 5003), 2))
        yield call(op, "whole-vectors", Normal((2, 1, 2, 3, 64), 3, holes=0.2))
        yield call(op, "long-columns", Normal((2, 300, 130), 2), 1)
        yield call(op, "huge", Given([[1, 1, -1], [-1, -1, -1]], of_max=True))
        yield call(op, "special", Given([[0, -inf, 1], [0, nan, 1]]))
        yield call(op, "empty", Normal((3, 0)))
    yield call("softmax", "tail", Given([0, -10, -30, -60])).but(relative=True)
    rest = math.log1p(math.exp(-30))
    # The oracle's own formula cancels here, so only the stated value can be held to.
    yield Case(
        "log_softmax",
        "tail",
        lambda s: s.be.less(
            s.be.slice(s.be.log_softmax(s(Given([0, -30]))), 0, 0, 1), -rest * 0.99
        ),
        dtypes=("float32", "bfloat16", "float64"),
    ).gives(True)
