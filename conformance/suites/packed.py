"""Packed sequences: forward, vjp, jvp and mass, with prefill and decode in one call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np

from ..case import Case, call
from ..inputs import Input, Normal, Seed, Session

_RULE = "Each packed sequence is computed as a row of a batch would be, and sees no other."


@dataclass(frozen=True)
class NanFrom(Input):
    """Gaussian noise `[1, H, T, D]` whose tokens from `first` on are NaN."""

    shape: tuple[int, ...]
    first: int

    def values(self, seed: Seed, dtype: str) -> Any:
        is_owned = np.arange(self.shape[2])[:, None] < self.first
        return np.where(is_owned, Normal(self.shape).values(seed, dtype), np.nan)


class Batch(NamedTuple):
    """The lengths of some sequences. `spare` tokens follow the last, and belong to none."""

    queries: Sequence[int]
    keys: Sequence[int] | None = None
    q_heads: int = 4
    kv_heads: int = 2
    head: tuple[int, int] = (16, 16)
    spare: int = 3

    def inputs(self) -> tuple[Input, ...]:
        """As FlashAttention lays them out, with NaN in every spare token."""
        keys = sum(self.queries if self.keys is None else self.keys)
        counts = (
            (self.q_heads, sum(self.queries), self.head[0]),
            *((self.kv_heads, keys, dim) for dim in self.head),
        )
        return tuple(
            NanFrom((1, h, n + self.spare, dim), n, layout="swapped") for h, n, dim in counts
        )

    def bounds(self) -> dict[str, Any]:
        named = ("cu_seqlens_q", self.queries), ("cu_seqlens_k", self.keys)
        return {name: np.array([0, *accumulate(x)], np.int32) for name, x in named if x is not None}


MIXED = Batch((1, 70, 0, 1, 5, 2, 19), (130, 100, 9, 1, 0, 67, 7))
"""Decodes beside chunks. One has no query, one no key, and one fewer keys than queries."""


def _like(x: Any) -> Input:
    return NanFrom(x.shape, x.first, layout=x.layout)


def _forward(batch: Batch, options: dict[str, Any], s: Session) -> Any:
    given = {name: s(x) for name, x in options.items()}
    return s.be.attention(*map(s, batch.inputs()), **given)


def _vjp(batch: Batch, options: dict[str, Any], s: Session) -> Any:
    (q, k, v), given = map(s, batch.inputs()), {name: s(x) for name, x in options.items()}
    out, lse = s.be.attention(q, k, v, return_lse=True, **given)
    d_out = s(NanFrom(s.be.shape(out), sum(batch.queries)))
    if "sinks" in options:  # Or the few long sums of dsinks would cancel.
        d_out = s.be.add(d_out, s.be.mul(out, 8))
    return s.be.attention_vjp(q, k, v, out, lse, d_out, **given)


def _jvp(batch: Batch, options: dict[str, Any], s: Session) -> Any:
    arrays = map(s, (*batch.inputs(), *map(_like, batch.inputs())))
    return s.be.attention_jvp(*arrays, **{name: s(x) for name, x in options.items()})


def _mass(batch: Batch, options: dict[str, Any], s: Session) -> Any:
    given = {name: s(x) for name, x in options.items()}
    return s.be.attention_mass(*map(s, batch.inputs()[:2]), **given)


_PROGRAMS = {
    "attention": _forward,
    "attention_vjp": _vjp,
    "attention_jvp": _jvp,
    "attention_mass": _mass,
}


def packed_case(op: str, label: str, batch: Batch, **options: Any) -> Case:
    program = partial(_PROGRAMS[op], batch, options | batch.bounds())
    return Case(op, f"packed-{label}", program, rule=_RULE)


def _mixed() -> Iterator[Case]:
    offsets = {"causal": True, "q_offset": [0, 10, 0, 5, 0, -1, -4]}
    settings: dict[str, dict[str, Any]] = {"causal": {"causal": True}, "offsets": offsets}
    for (label, options), op in product(settings.items(), _PROGRAMS):
        yield packed_case(op, label, MIXED, **options).but(dtypes=("float32", "float16"))


def _lengths() -> Iterator[Case]:
    batches = {
        "self": Batch((33, 1, 0, 64, 17), spare=0),
        "one": Batch((40,), (90,)),
        "none": Batch(()),
        "all-empty": Batch((0, 0), (3, 0)),
        "decodes": Batch((1,) * 5, (300, 1, 64, 129, 700)),
        "many-short": Batch((3, 5, 2, 4) * 10, q_heads=2),
    }
    for label, batch in batches.items():
        yield packed_case("attention", label, batch, causal=True, return_lse=True).but(
            dtypes=("float32", "bfloat16")
        )
        for op in ("attention_vjp", "attention_jvp"):
            yield packed_case(op, label, batch, causal=True).but(dtypes=("float32",))
    long = Batch((512, *(1,) * 7), (1500, 4100, 1, 700, 2048, 65, 1000, 3000), 8, 2, (128, 128))
    yield packed_case("attention", "llama-3-step", long, causal=True).but(
        dtypes=("float32", "bfloat16"), tier="full"
    )


def _refusals() -> Iterator[Case]:
    x, pair = Normal((1, 2, 6, 8)), Normal((2, 2, 6, 8))
    wrong: dict[str, tuple[dict[str, Any], type[Exception], str]] = {
        "past-q": ({"cu_seqlens_q": [0, 7]}, ValueError, "cu_seqlens_q"),
        "past-k": ({"cu_seqlens_k": [0, 2, 7]}, ValueError, "cu_seqlens_k"),
        "falling": ({"cu_seqlens_q": [0, 4, 3]}, ValueError, "cu_seqlens_q"),
        "not-from-0": ({"cu_seqlens_q": [1, 6]}, ValueError, "cu_seqlens_q"),
        "no-bounds": ({"cu_seqlens_q": []}, ValueError, "cu_seqlens_q"),
        "floats": ({"cu_seqlens_q": [0.0, 6.0]}, TypeError, "cu_seqlens_q"),
        "other-count": ({"cu_seqlens_k": [0, 6]}, ValueError, "cu_seqlens_k"),
        "only-k": ({"cu_seqlens_q": None, "cu_seqlens_k": [0, 6]}, ValueError, "cu_seqlens_q"),
        "long-kv_lengths": ({"kv_lengths": [3, 4]}, ValueError, "kv_lengths"),
        "bias": ({"bias": Normal((6,))}, ValueError, "bias"),
        "mask": ({"mask": Normal((6,))}, ValueError, "mask"),
        "q_lengths": ({"q_lengths": 1}, ValueError, "q_lengths"),
    }
    bounds = {"cu_seqlens_q": [0, 2, 6]}
    for label, (options, error, word) in wrong.items():
        yield call("attention", f"packed-{label}", x, x, x, **bounds | options).refused(error, word)
    short = Normal((1, 2, 5, 8))
    yield call("attention", "packed-short-k", x, short, short, **bounds).refused(
        ValueError, "cu_seqlens_k"
    )
    yield call("attention", "packed-batch", pair, pair, pair, **bounds).refused(ValueError, "batch")
    yield call("ring_attention", "packed", x, x, x, **bounds).refused(TypeError, "cu_seqlens_q")


def cases() -> Iterator[Case]:
    for group in (_mixed, _lengths):
        yield from group()
    yield from _refusals()
