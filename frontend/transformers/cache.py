"""A transformers cache on our pages, and its token budget."""

import copy
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, get_layer_types_and_kwargs

from ..backend_api import ArgumentError, ArgumentTypeError
from ..backend_api.checks import values
from ..fallback.cache.scores import KEEP_FIRST, SPAN, kept_by_entropy
from .layer import PagedLayer

_LAYER_TYPES = "full_attention", "sliding_attention", "chunked_attention"
_LEAST_BUDGET = 16
_LOGIT_TOKENS = 64
"""Logits are big, so so many tokens' are made at a time."""


class PagedCache(Cache):  # type: ignore[misc]
    """For a decoder-only model loaded with `attn_implementation="anyattn"`.

    `codec` is "fp8" or "int8". With a `budget`, full-attention layers hold at most that many tokens
    a row between calls of the model, and drop those that it found easiest to predict.
    """

    def __init__(
        self, model: torch.nn.Module, *, codec: str | None = None, budget: int | None = None
    ) -> None:
        if not hasattr(model, "get_decoder"):
            raise ArgumentTypeError(f"model is {values.describe(model)}; give a transformers model")
        config = model.config.get_text_config(decoder=True)
        if config._attn_implementation != "anyattn" or model.config.is_encoder_decoder:
            raise ArgumentError('model must be decoder-only, with attn_implementation="anyattn"')
        if codec not in (None, "fp8", "int8"):
            raise ArgumentError(f"codec is {values.describe(codec)}; use 'fp8', 'int8' or None")
        kinds, settings = get_layer_types_and_kwargs(config)
        if others := [kind for kind in kinds if kind not in _LAYER_TYPES]:
            raise ArgumentError(f"model has {others[0]} layers; use transformers' own cache")
        super().__init__(layers=[PagedLayer(codec, x.get("sliding_window")) for x in settings])
        self._budget = None if budget is None else values.integer("budget", budget, _LEAST_BUDGET)
        if budget is None:
            return
        self._head, self._config = model.get_output_embeddings(), config
        if self._head is None or all(self.is_sliding):
            raise ArgumentError(
                "budget needs a model with a language-model head and a full-attention layer; "
                "a sliding window bounds its own layers"
            )
        # A cache never sees logits. One hook serves all of the model's caches, and holds none.
        decoder = model.get_decoder()
        if _after_decoder not in decoder._forward_hooks.values():
            decoder.register_forward_hook(_after_decoder, with_kwargs=True)

    @property
    def nbytes(self) -> int:
        """Of the pages that it refers to."""
        return sum(layer.pages.nbytes for layer in self.layers if layer.is_initialized)

    def __deepcopy__(self, memo: Any) -> Self:
        """The copy shares pages until one side writes, and the model's weights for good."""
        twin = copy.copy(self)
        twin.layers = copy.deepcopy(self.layers)
        return twin

    def _entropy(self, hidden: Tensor) -> Tensor:
        """Of the distribution that each of `[B, T, width]` states predicts."""
        config, logits = self._config, self._head(hidden.to(self._head.weight.device)).float()
        logits *= (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return torch.special.entr(logits.softmax(-1)).sum(-1)

    def _keep_to_budget(self, hidden: Tensor, budget: int) -> None:
        layers = [layer for layer in self.layers if not layer.is_sliding]
        first = layers[0]  # Its entropies decide for all, since they share one mask.
        with torch.no_grad():
            entropy = torch.cat([self._entropy(x) for x in hidden.split(_LOGIT_TOKENS, 1)], 1)
        be, predicted = first.bridge.be, first.seen - hidden.shape[1] + 1
        be.set_cache_entropy(first.pages, entropy.cpu().numpy(), predicted)
        if be.cache_length(first.pages) <= budget:
            return
        count = budget - budget // 8  # Eviction copies a cache, so it makes room for many tokens.
        scores = _scores(first.pages.entropy, first.visible, count)
        for layer in layers:
            layer.bridge.be.evict_cache(layer.pages, scores, count, keep_first=0)


def _scores(entropy: Any, visible: Tensor | None, count: int) -> Any:
    """1 for the tokens to keep, -1 for the others, and 0 for padding, which only fills a row up."""
    scores = np.zeros(entropy.shape)
    is_token = np.ones(entropy.shape, bool)
    if visible is not None:
        if visible.is_floating_point():
            visible = visible > torch.finfo(visible.dtype).min
        is_token &= visible[:, 0, 0].cpu().numpy()
    for row, own, known in zip(scores, is_token, entropy, strict=True):
        slots = np.flatnonzero(own)
        share = min(1, count / max(1, len(slots)))
        row[slots] = -1
        row[slots[kept_by_entropy(known[slots], np.inf, share, KEEP_FIRST, None, SPAN)]] = 1
    return scores


def _after_decoder(decoder: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    for cache in (*args, *kwargs.values()):
        if isinstance(cache, PagedCache) and cache._budget is not None:
            cache._keep_to_budget(output[0], cache._budget)
            return
