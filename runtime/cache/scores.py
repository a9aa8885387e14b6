"""Eviction policy: how much each token matters, and which to keep. Nothing here moves a token."""

import math
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backend_api.dtypes import FLOAT32_MAX
from ...backend_api.layers import TokenLayer
from ...fallback.expr import Expr
from .form import PAGE_SIZE
from .sequence import Entropies, Sequence

Indices = NDArray[np.intp]

KEEP_FIRST, SPAN = 4, 17
"""The defaults of eviction."""


def token_entropy(logits: Expr) -> Any:
    x = logits.widened()
    shifted = (x - x.max(-1)).maximum(-1e30)  # A logit of -inf adds 0, and not 0 * inf.
    weights = shifted.exp()
    total = weights.sum(-1)
    return (total.log() - (weights * shifted).sum(-1) / total).reshape(*x.shape[:-1]).data


@np.errstate(all="ignore")
def key_dissimilarity(sequence: Sequence) -> Entropies:
    """`-ln((1 + cos(k, mean k)) / 2)`, averaged over heads and layers."""
    records = sequence.section.records
    layers = [layer for layer, x in enumerate(records) if not isinstance(x, TokenLayer)]
    if sequence.length == 0 or not layers:
        return np.full(sequence.length, np.nan, np.float32)
    size = sequence.section.pages_at_once * PAGE_SIZE
    pieces = np.split(np.arange(sequence.length), range(size, sequence.length, size))
    total = sum(_dissimilarity(sequence, layer, pieces) for layer in layers)
    return np.asarray(total / len(layers), np.float32)


def _dissimilarity(sequence: Sequence, layer: int, pieces: list[Indices]) -> Entropies:
    """Of one layer's keys, which are read twice, a piece at a time. A zero vector is like none."""
    p, count = sequence.section.p, sum(map(len, pieces))
    sums = (p.to_numpy(sequence.keys(layer, x).widened().sum(1).data) for x in pieces)
    mean = Expr(p, p.from_numpy(reduce(np.add, sums) / count))
    mean_norm, scores = (mean * mean).sum(2).sqrt(), []
    for indices in pieces:
        keys = sequence.keys(layer, indices).widened()
        norms = (keys * keys).sum(2).sqrt() * mean_norm
        cosine = ((keys @ mean.swap()) / norms).fill(norms.equals(0), 0)
        unlikeness = -((cosine + 1) / 2).maximum(1e-7).log().mean(0)
        scores.append(p.to_numpy(unlikeness.cast("float32").data).ravel())
    return np.concatenate(scores)


def _neighbour_means(entropy: Entropies, span: int) -> NDArray[np.float64]:
    """Over the `span` held tokens around each, or those of them that exist and have an entropy."""
    known, index, span = ~np.isnan(entropy), np.arange(len(entropy)), min(span, 2 * len(entropy))
    low = np.maximum(index - span // 2, 0)
    high = np.minimum(index - span // 2 + span, len(entropy))
    sums, counts = (
        np.cumulative_sum(x, dtype=np.float64, include_initial=True)
        for x in (np.where(known, entropy, 0), known)
    )
    means: NDArray[np.float64] = (sums[high] - sums[low]) / np.maximum(
        counts[high] - counts[low], 1
    )
    return means


def _without_lowest(scores: NDArray[Any], candidates: Indices, count: int) -> Indices:
    """All indices but the `count` lowest candidates, of equals the oldest."""
    evicted = candidates[np.argsort(scores[candidates], stable=True)[:count]]
    return np.delete(np.arange(len(scores)), evicted)


def _unprotected(held: int, keep_first: int, keep_recent: int) -> Indices:
    return np.arange(min(keep_first, held), max(held - keep_recent, 0))


def kept_by_entropy(
    entropy: Entropies,
    threshold: float,
    min_retention: float,
    keep_first: int,
    keep_recent: int | None,
    span: int,
) -> Indices:
    held = len(entropy)
    least = math.ceil(round(min_retention * held, 9))  # In binary, 0.07 * 100 is just over 7.
    candidates = _unprotected(held, keep_first, least // 2 if keep_recent is None else keep_recent)
    bound = np.float32(min(max(threshold, -FLOAT32_MAX), FLOAT32_MAX))
    candidates = candidates[entropy[candidates] < bound]
    return _without_lowest(_neighbour_means(entropy, span), candidates, held - least)


def kept_by_score(scores: NDArray[Any], budget: int, keep_first: int, keep_recent: int) -> Indices:
    candidates = _unprotected(len(scores), keep_first, keep_recent)
    return _without_lowest(scores, candidates, max(len(scores) - budget, 0))
