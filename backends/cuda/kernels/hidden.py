"""Keeps what a hidden key holds out of the products, where its weight of 0 won't cancel a NaN."""

import triton
import triton.language as tl

from .records import Bounds, Terms
from .scores import INF
from .tiles import is_given


@triton.jit
def hides_keys(terms: Terms, bounds: Bounds, P: tl.constexpr) -> tl.tensor:
    """Whether some query of the sequence may not see some key of it."""
    hides = (bounds.low > 1 - bounds.queries) | (bounds.high < bounds.keys - 1)
    if terms.mask is not None:
        hides |= is_given(terms.mask.data)
    if terms.bias is not None:
        hides |= is_given(terms.bias.data)
    if P.sparse or terms.positions is not None or P.mods is not None:
        hides |= True
    return hides


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < INF


@triton.jit
def only_finite(x: tl.tensor) -> tl.tensor:
    return tl.where(is_finite(x), x, tl.zeros_like(x))


@triton.jit
def in_all_rows(flags: tl.tensor) -> tl.tensor:
    # For sm_100, Triton 3.6 and 3.7 fail to compile the reduction of a vector to a scalar here.
    return tl.min(flags[:, None].to(tl.int32), 0).item() > 0


@triton.jit
def spoilt_vectors(tile: tl.tensor, hides: tl.tensor) -> tl.tensor:
    """Which of them aren't finite. That matters only where the call `hides` keys."""
    return ~is_finite(tl.sum(tile.to(tl.float32) * 0, 1)) & hides


@triton.jit
def defused(tile: tl.tensor, hides: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The tile with zeros for its vectors that aren't finite, and which vectors those are."""
    is_spoilt = spoilt_vectors(tile, hides)
    return tl.where(is_spoilt[:, None], tl.zeros_like(tile), tile), is_spoilt


@triton.jit
def spoilt(weights: tl.tensor, scores: tl.tensor, is_spoilt: tl.tensor) -> tl.tensor:
    """The weights, with NaN where a row sees a key that was defused."""
    return tl.where(is_spoilt[None, :] & (scores != -INF), float("nan"), weights)
