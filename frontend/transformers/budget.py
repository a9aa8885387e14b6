"""Keeps a cache's full-attention layers to a number of tokens, by evicting the predictable ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backend_api import ArgumentError
from ..runtime.cache.scores import KEEP_FIRST, SPAN, kept_by_entropy
from .layer import PagedLayer

LEAST_TOKENS = 16
_LOGIT_TOKENS = 64
"""Logits are big, so so many tokens' are made at a time."""


class Budget:
    """Its methods take the full-attention layers. They share one mask, so the first decides."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.is_watched = False
        """Whether the model is in a call, at whose end it will call `after_call`."""
        self.reset()

    def reset(self) -> None:
        self._expects_drafts = self._waits_for_crop = False
        self._evicted_at = 0
        """The tokens that had been seen when a real token was last evicted."""

    def expect_drafts(self) -> None:
        self._expects_drafts = self._waits_for_crop = True

    def after_call(self, layers: list[PagedLayer], entropy: Tensor) -> None:
        first, self.is_watched = layers[0], False
        predicted = first.seen - entropy.shape[1] + 1
        first.bridge.be.set_cache_entropy(first.pages, entropy.cpu().numpy(), predicted)
        # Drafts must not push out real tokens, so eviction waits for the crop that judges them.
        # Nothing tells a cache that drafting is over, so it waits for one call only.
        if self._waits_for_crop:
            self._waits_for_crop = False
        else:
            self._evict(layers)

    @contextmanager
    def around_crop(self, layers: list[PagedLayer], tokens_to_remove: int) -> Iterator[None]:
        first = layers[0]
        if not first.is_initialized:
            yield
            return
        position = max(0, first.seen + int(tokens_to_remove))
        if 0 < position < self._evicted_at:
            raise ArgumentError(
                f"crop would go back to {position} tokens, but the budget evicted older ones to "
                f"make room for those up to {self._evicted_at}; call activate_past_recording() "
                "before the call that you may undo, or copy.deepcopy the cache"
            )
        # What predicted the first token dropped also predicts the one that takes its place.
        entropy = first.pages.entropy[first.pages.positions == position]
        yield
        if len(entropy) == len(first.pages.lengths):
            first.bridge.be.set_cache_entropy(first.pages, entropy[:, None], position)
        self._evicted_at = min(self._evicted_at, position)
        self._waits_for_crop = self._expects_drafts
        self._evict(layers)

    def _evict(self, layers: list[PagedLayer]) -> None:
        first = layers[0]
        if first.bridge.be.cache_length(first.pages) <= self.tokens:
            return
        # Eviction copies a cache, so it makes room for many tokens.
        count = self.tokens - self.tokens // 8
        scores = _scores(first.pages.entropy, first.visible, count)
        for layer in layers:
            layer.bridge.be.evict_cache(layer.pages, scores, count, keep_first=0)
        if (scores < 0).any():
            self._evicted_at = first.seen


def next_token_entropy(head: torch.nn.Module, config: Any, hidden: Tensor) -> Tensor:
    """`[B, T]`: of the distribution that each of the `[B, T, width]` states predicts."""
    scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
    cap, parts = getattr(config, "final_logit_softcapping", None), []
    with torch.no_grad():
        for states in hidden.split(_LOGIT_TOKENS, 1):
            logits = head(states.to(head.weight.device)).float() * scale
            logits = torch.tanh(logits / cap) * cap if cap else logits
            parts.append(torch.special.entr(logits.softmax(-1)).sum(-1))
    return torch.cat(parts, 1)


def _scores(entropy: Any, visible: Tensor | None, count: int) -> Any:
    """1 for the tokens to keep, -1 for the others, and 0 for padding, which only fills a row up."""
    scores = np.zeros(entropy.shape)
    is_token = np.ones(entropy.shape, bool)
    if visible is not None:
        is_token &= visible.cpu().numpy()
    for row, own, known in zip(scores, is_token, entropy, strict=True):
        slots = np.flatnonzero(own)
        share = min(1, count / max(1, len(slots)))
        row[slots] = -1
        row[slots[kept_by_entropy(known[slots], np.inf, share, KEEP_FIRST, None, SPAN)]] = 1
    return scores
