"""Dropout in attention: the one specified mask on every kernel, and that mask's independence."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..case import Case, call, require, ruled
from ..inputs import Given, Normal, Session
from .attention import DECODE, PREFILL, Sizes
from .indexed import Options, beside_every_option, in_other_ops, with_derivatives
from .packed import MIXED, packed_case

_SIGMAS = 5
"""How far from its expected value a statistic of the mask may lie."""


def _dropout(sizes: Sizes) -> Options:
    return {"dropout_p": 0.25, "seed": sizes.queries + sizes.head_dim}


def _mask(s: Session, seed: int, dropout_p: float) -> Any:
    """Under equal scores and with the identity as V, the output is the weights themselves."""
    q, k = (s(Given(np.zeros((2, heads, 64, 8)))) for heads in (4, 2))
    v = s(Given(np.broadcast_to(np.eye(64), (2, 2, 64, 64))))
    return s.be.to_numpy(s.be.attention(q, k, v, dropout_p=dropout_p, seed=seed)) != 0


def _is_independent(s: Session) -> None:
    masks = np.stack([_mask(s, seed, 0.3) for seed in (0, 1)])
    noise = (masks - 0.7) / (0.3 * 0.7) ** 0.5  # Of mean 0 and variance 1, if the rate is right.
    require(
        abs(noise.mean()) < _SIGMAS * noise.size**-0.5, f"dropped {1 - masks.mean():.3f}, not 0.3"
    )
    for axis, name in enumerate(("seeds", "sequences", "heads", "queries", "keys")):
        along = np.moveaxis(noise, axis, 0)
        products = along[1:] * along[:-1]
        require(
            abs(products.mean()) < _SIGMAS * products.size**-0.5,
            f"the masks of neighbouring {name} have a correlation of {products.mean():.3f}",
        )


def _refusals() -> Iterator[Case]:
    x = Normal((1, 2, 6, 8))
    wrong: dict[str, tuple[Options, type[Exception], str]] = {
        "no-seed": ({"dropout_p": 0.1}, ValueError, "seed"),
        "negative-seed": ({"dropout_p": 0.1, "seed": -1}, ValueError, "seed"),
        "float-seed": ({"dropout_p": 0.1, "seed": 1.0}, TypeError, "seed"),
        "over-1": ({"dropout_p": 1.5, "seed": 0}, ValueError, "dropout_p"),
        "nan": ({"dropout_p": np.nan, "seed": 0}, ValueError, "dropout_p"),
    }
    for label, (options, error, word) in wrong.items():
        yield call("attention", f"dropout-{label}", x, x, x, **options).refused(error, word)


@ruled(
    "Dropout keeps the weights that the specified generator names, divides them by 1 - p, and"
    " leaves lse alone."
)
def _masks() -> Iterator[Case]:
    for kind, sizes in (("prefill", PREFILL), ("decode", DECODE)):
        options = _dropout(sizes) | {"return_lse": True}
        yield from with_derivatives(f"dropout-{kind}", sizes.inputs(), options)
    settings = {
        "0": (0, None),
        "1": (1, 3),
        "0.9": (np.float32(0.9), np.uint8(200)),
        "high-seed": (0.1, 2**64 - 1),
        "seed-0": (0.5, 0),
    }
    for label, (dropout_p, seed) in settings.items():
        options = {"dropout_p": dropout_p, "seed": seed, "return_lse": True}
        for case in with_derivatives(f"dropout-{label}", PREFILL.inputs(), options):
            is_quick = case.op == "attention" or label == "1"
            yield case.but(dtypes=("float32",), tier="quick" if is_quick else "full")
    long = Sizes(20, 5000, 1, 1, batch=1)
    for case in with_derivatives("dropout-split-keys", long.inputs(), _dropout(long)):
        yield case.but(dtypes=("float32",))
    yield from beside_every_option("dropout", _dropout)
    yield from in_other_ops("dropout", _dropout)
    for op in ("attention", "attention_vjp", "attention_jvp"):
        case = packed_case(op, "dropout", MIXED, causal=True, **_dropout(PREFILL))
        yield case.but(dtypes=("float32", "bfloat16"))


def cases() -> Iterator[Case]:
    independent = Case(
        "attention",
        "dropout-is-independent",
        _is_independent,
        dtypes=("float32",),
        asserts=True,
        rule="Dropout's mask is independent across seeds, sequences, heads, queries and keys.",
    )
    yield from (*_masks(), independent, *_refusals())
