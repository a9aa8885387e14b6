"""Half-precision gradients of a bias or of sinks that hundreds of rows share."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..case import Case, require, ruled
from ..inputs import Given, Normal, Session
from ..oracle import Oracle

_TOKENS, _HEADS, _DIM = 192, 2, 64
_MOST_ERROR = 0.01


def _slope(s: Session) -> Any:
    """The gradient of each head's slope in the bias `slope * j`."""
    places = np.arange(_TOKENS)
    bias = s(Given(np.multiply.outer([0.3, 1], places)[:, None], dtype="float32"))
    shape = 1, _HEADS, _TOKENS, _DIM
    # A mean in V makes the output's rounding coarse, as thousands of rows would make it add up.
    q, k, v, d_out = (s(Normal(shape, 1, mean)) for mean in (0, 0, 8, 0))
    out, lse = s.be.attention(q, k, v, causal=True, bias=bias, return_lse=True)
    dbias = s.be.attention_vjp(q, k, v, out, lse, d_out, causal=True, bias=bias)[3]
    return s.be.to_numpy(dbias).astype(np.float64)[:, 0] @ places


def _sinks(s: Session) -> Any:
    """V has a large mean that d_out doesn't see, since d_out's entries cancel in pairs."""
    shape = 1, _HEADS, _TOKENS, _DIM
    q, k, v = (s(Normal(shape, 1, mean)) for mean in (0, 0, 50))
    half = s.rng.standard_normal((*shape[:3], _DIM // 2))
    d_out = s(Given(np.concatenate([half, -half], 3)))
    options = {"causal": True, "sinks": s(Given([3, 5], dtype="float32"))}
    out, lse = s.be.attention(q, k, v, return_lse=True, **options)
    return s.be.to_numpy(s.be.attention_vjp(q, k, v, out, lse, d_out, **options)[4])


def _is_close(gradient: Any, s: Session) -> None:
    """A plain computation has the same fault, so its error can't be the measure here."""
    own, truth = gradient(s), gradient(s.beside(Oracle()))
    error = np.linalg.norm(own - truth) / np.linalg.norm(truth)
    require(error <= _MOST_ERROR, f"is {own}, but {truth} is right within {_MOST_ERROR:.0%}")


@ruled(
    "The gradient of a bias or of sinks doesn't collect the rounding of a half-precision output, "
    "however many rows share them."
)
def cases() -> Iterator[Case]:
    for name, gradient in (("slope", _slope), ("sinks", _sinks)):
        program, halves = partial(_is_close, gradient), ("float16", "bfloat16")
        yield Case("attention_vjp", f"shared-{name}", program, dtypes=halves, asserts=True)
