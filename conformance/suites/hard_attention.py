"""Kinds of fault reported against other attention libraries, each with its stated right value.

In a *ramp*, q = k = 0 and `v[j] = j + 1`, so an output is the mean of the visible j + 1.
"""

from collections.abc import Iterator
from math import inf, log, nan
from typing import Any

import numpy as np

from ..case import Case, call, ruled
from ..inputs import Given, Normal


def ramp(queries: int, keys: int, batch: int = 1, heads: int = 1) -> tuple[Given, Given, Given]:
    values = np.broadcast_to(np.arange(1, keys + 1)[:, None], (batch, 1, keys, 1))
    return (
        Given(np.zeros((batch, heads, queries, 8))),
        Given(np.zeros((batch, 1, keys, 8))),
        Given(values),
    )


def column(*values: float) -> Any:
    return np.array(values)[:, None]


def _ramps(label: str, queries: int, keys: int, right: Any, **options: Any) -> Iterator[Case]:
    """With one head and with 32, since backends choose a kernel by the number of rows."""
    for heads in (1, 32):
        yield call(
            "attention", f"{label}-{heads}-heads", *ramp(queries, keys, heads=heads), **options
        ).gives(*right)


@ruled(
    "A query attends to just the keys that its options leave visible, whatever the scale. "
    "Causal aligns the last query with the last key, a finite bias hides nothing, and a row "
    "that sees no key gives 0."
)
def _hidden_keys() -> Iterator[Case]:
    rows = np.array([[True], [False], [True], [True]]).repeat(4, 1)
    empty_row = column(2.5, 0, 2.5, 2.5), [log(4), -inf, log(4), log(4)]
    yield from _ramps("empty-row", 4, 4, empty_row, mask=Given(rows, dtype="bool"), return_lse=True)
    for name in ("bias", "mask"):
        options = {name: Given(np.where(rows, 0, -inf)), "return_lse": True}
        yield from _ramps(f"empty-row-by-float-{name}", 4, 4, empty_row, **options)
    sunk = column(2, 0, 2, 2), [log(5), 0, log(5), log(5)]
    yield call(
        "attention", "empty-row-with-sink", *ramp(4, 4), mask=Given(rows, dtype="bool"),
        sinks=Given([0]), return_lse=True,
    ).gives(*sunk)  # fmt: skip
    for dtype in ("float32", None):
        lowest = Given(rows - 1, of_max=True, dtype=dtype)
        yield from _ramps(f"finfo-min-is-a-number-{dtype or 'own'}", 4, 4, [2.5], bias=lowest)

    i, j = np.ogrid[:640, :640]
    last_ten = Given(np.where((j <= i) & (j > i - 10), 0, -inf))
    means = (np.maximum(i - 9, 0) + i) / 2 + 1  # Row 639 is 635.5.
    yield call("attention", "first-tiles-hidden", *ramp(640, 640), bias=last_ten).gives(means)
    # Enough keys that tiles and threads split them, and unevenly.
    huge = Given([-1], of_max=True, dtype="float32")
    yield from _ramps("split-under-a-huge-bias", 1, 20_001, [10_001], bias=huge)

    yield from _ramps("causal-fewer-queries", 2, 5, [column(2.5, 3)], causal=True)
    yield from _ramps("causal-top-left", 2, 5, [column(1, 1.5)], causal=True, q_offset=0)
    yield from _ramps("causal-more-queries", 5, 2, [column(0, 0, 0, 1, 1.5)], causal=True)
    late = Given([False, False, True, True], dtype="bool")
    yield from _ramps("mask-with-causal", 4, 4, [column(0, 0, 3, 3.5)], causal=True, mask=late)
    yield call("sliding_window_attention", "counts-tokens", *ramp(4, 4), 2).gives(
        column(1, 1.5, 2.5, 3.5)
    )
    for scale in (0, -0.5):
        yield from _ramps(
            f"scale-{scale}", 4, 4, [column(1, 1.5, 2, 2.5)], causal=True, scale=scale
        )
    ragged = [[column(1, 1.5, 2, 2.5, 3)], [column(1, 1.5, 2, 0, 0)]]
    yield call(
        "attention",
        "ragged-prefill",
        *ramp(5, 5, batch=2),
        causal=True,
        q_lengths=[5, 3],
        kv_lengths=[5, 3],
    ).gives(ragged)


@ruled(
    "A NaN in a hidden key, or in a value past kv_lengths, has no effect. One that a query sees"
    " makes its output NaN."
)
def _nans() -> Iterator[Case]:
    hiders: dict[str, dict[str, Any]] = {
        "mask": {"mask": Given([True, True, True, False], dtype="bool")},
        "bias": {"bias": Given([0, 0, 0, -inf]), "softcap": 5},
        "causal": {"causal": True, "q_offset": 2},
        "window": {"window": (None, 1), "q_offset": 1},
        "length": {"kv_lengths": 3},
    }
    k = np.zeros((1, 1, 4, 8))
    k[:, :, 3] = nan
    for heads in (1, 32):
        q, _, v = ramp(1, 4, heads=heads)
        for how, options in hiders.items():
            label = f"nan-key-hidden-by-{how}-{heads}-heads"
            yield call("attention", label, q, Given(k), v, **options).gives(2)
        spoilt = Given([[column(1, 2, 3, nan)]])
        label = f"nan-value-past-length-{heads}-heads"
        yield call("attention", label, q, Given(k), spoilt, kv_lengths=3).gives(2)

    for queries in (3, 40):
        bad_q = np.zeros((1, 1, queries, 8))
        bad_q[0, 0, 0, 5] = nan
        for keys in (1, 4, 7, 8, 64, 130):
            right = column(nan, *[(keys + 1) / 2] * (queries - 1))
            label = f"nan-query-{queries}-on-{keys}"
            yield call("attention", label, Given(bad_q), *ramp(1, keys)[1:]).gives(right)
        for place in (0, 129):
            q, good_k, v = ramp(queries, 130)
            for name, x in (("key", good_k), ("value", v)):
                bad = np.array(x.data, float)
                bad[0, 0, place, 0] = nan
                pair = (Given(bad), v) if name == "key" else (good_k, Given(bad))
                label = f"nan-{name}-{place}-for-{queries}"
                yield call("attention", label, q, *pair, softcap=9).gives(nan)


@ruled(
    "Scores and sums are kept in at least float32, query head h reads KV head h // group, and "
    "any size may be 0."
)
def _sizes() -> Iterator[Case]:
    for queries in (1, 40):
        q, k, v = np.full((1, 1, queries, 1), 100), [[column(100, 0)]], [[column(1, 2)]]
        capped = call(
            "attention", f"softcap-overflow-{queries}", Given(q), Given(k), Given(v), softcap=30
        )
        yield capped.gives(1 + 1 / (1 + np.exp(30)))
        big = (Given(np.full((1, 1, n, 64), 100)) for n in (queries, 4))
        yield call("attention", f"scores-overflow-float16-{queries}", *big, ramp(1, 4)[2]).gives(
            2.5
        )
    tens = Given(np.array([10, 20]).reshape(1, 2, 1, 1).repeat(3, 2))
    yield call("attention", "gqa-mapping", Normal((1, 4, 2, 8)), Normal((1, 2, 3, 8)), tens).gives(
        np.array([10, 10, 20, 20])[:, None, None]
    )
    ones = Given(np.ones((1, 1, 4096, 1)))
    yield call("attention", "sum-of-4096", *ramp(1, 4096)[:2], ones, return_lse=True).gives(
        1, log(4096)
    )
    empties = {
        "keys": (1, 3, 0, 4),
        "queries": (1, 0, 5, 4),
        "rows": (0, 3, 5, 4),
        "values": (1, 3, 5, 0),
    }
    for what, (batch, queries, keys, dim) in empties.items():
        inputs = (
            Normal((batch, 2, queries, 8)),
            Normal((batch, 1, keys, 8)),
            Normal((batch, 1, keys, dim)),
        )
        yield call("attention", f"no-{what}", *inputs, causal=True, return_lse=True)


@ruled(
    "At the usual sizes too, causal and windows count from the last key, any scale works, "
    "scores don't overflow, a hidden NaN key has no effect, and a row that sees no key gives 0."
)
def _usual_heads() -> Iterator[Case]:
    """With D = Dv = 64 and no lse, since a framework's own attention may take nothing else."""
    variants: dict[str, dict[str, Any]] = {
        "causal": {"causal": True},
        "negative-scale": {"causal": True, "scale": -0.2},
        "causal-window": {"causal": True, "window": (2, None)},
        "two-sided-window": {"window": (1, 1)},
    }
    k = np.zeros((1, 1, 45, 64))
    k[:, :, -1] = nan  # Only the last queries see it.
    for queries in (4, 40):
        q, v = Normal((1, 2, queries, 64)), Normal(k.shape)
        for label, options in variants.items():
            yield call("attention", f"usual-{label}-{queries}", q, v, v, **options)
            yield call("attention", f"usual-{label}-nan-{queries}", q, Given(k), v, **options)
        big = (Given(np.full(shape, 100)) for shape in (q.shape, k.shape))
        yield call("attention", f"usual-scores-overflow-{queries}", *big, v)
        few = Normal((1, 1, 3, 64))
        yield call("attention", f"usual-more-queries-{queries}", q, few, few, causal=True)


def cases() -> Iterator[Case]:
    for group in (_hidden_keys, _nans, _sizes, _usual_heads):
        yield from group()
