"""The calls that a vendor's kernel, such as cuDNN's, would take.

Those are in half precision, have 64 queries or more and no option but `causal`, and are causal only
where queries and keys are as many.
"""

from collections.abc import Iterator
from math import nan

import numpy as np

from ...backend_api.dtypes import HALVES
from ..case import Case, call
from ..inputs import Given, Input, Normal, Session
from .attention import Sizes

_SIZES = Sizes(64, 64, 4, 2, 64, 64, batch=1)


def _case(label: str, rule: str, *inputs: Input, **options: bool) -> Case:
    case = call("attention", f"plain-half-{label}", *inputs, **options)
    return case.but(dtypes=tuple(sorted(HALVES)), rule=rule)


def _from_one_projection(s: Session) -> object:
    """Q, K and V are slices of one `[B, L, Hq + 2 Hkv, D]`, so none of them is packed."""
    fused = s.be.permute(s(Normal((2, 70, 4, 64))), (0, 2, 1, 3))
    q, k, v = (s.be.slice(fused, 1, *heads) for heads in ((0, 2), (2, 3), (3, 4)))
    return s.be.attention(q, k, v, causal=True)


def _strides() -> Iterator[Case]:
    rule = "Strided inputs give what packed ones do."
    yield _case("swapped", rule, *_SIZES.inputs("swapped"), causal=True, return_lse=True)
    yield _case("more-keys", rule, *_SIZES._replace(queries=65, keys=99).inputs("swapped"))
    yield _case("sliced", rule).but(program=_from_one_projection)


def _nans() -> Iterator[Case]:
    rule = "A NaN spoils the rows that see it, and no others."
    draws = np.random.default_rng(0).normal(size=(1, 2, 64, 64))
    spoilt = draws.copy()
    spoilt[0, 1, 40, 5] = nan
    q, kv = Normal((1, 2, 64, 64)), Given(draws[:, 1:])
    yield _case("nan-query", rule, Given(spoilt), kv, kv, return_lse=True)
    yield _case("nan-key", rule, _SIZES.inputs()[0], Given(spoilt), Given(draws), causal=True)
    yield _case("nan-value", rule, q, kv, Given(spoilt[:, 1:]))


def _overflows() -> Iterator[Case]:
    rule = "Scores and sums are kept in float32, so only a result that is too large overflows."
    q, k = (Given(np.full((1, heads, 64, 64), 100)) for heads in (2, 1))
    yield _case("scores-overflow", rule, q, k, Normal((1, 1, 64, 64)), causal=True)
    small = (Normal((1, heads, 64, 64), 0.1) for heads in (2, 1))
    yield _case("sums-overflow", rule, *small, Normal((1, 1, 64, 64), 5000, 30_000))


def cases() -> Iterator[Case]:
    for group in (_strides, _nans, _overflows):
        yield from group()
