"""A transformers cache on our pages."""

import copy
import inspect
import math
from contextlib import nullcontext
from typing import Any, Self

import torch
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING, Cache, get_layer_types_and_kwargs

from ..backend_api import ArgumentError, ArgumentTypeError
from ..backend_api.checks import values
from .budget import LEAST_TOKENS, Budget
from .layer import PagedLayer

_PAGED_KINDS = "full_attention", "sliding_attention", "chunked_attention"
_KINDS_WITHOUT_KEYS = "dummy", "conv", "linear_attention"
"""They stay transformers' own. A dummy has no attention, or reads another layer's keys."""


class PagedCache(Cache):  # type: ignore[misc]
    """For a decoder-only model loaded with `attn_implementation="anyattn"`.

    `codec` is "fp8" or "int8". With a `budget`, full-attention layers hold at most that many tokens
    a row between calls of the model, and drop those that it found easiest to predict.
    """

    def __init__(
        self, model: torch.nn.Module, *, codec: str | None = None, budget: int | None = None
    ) -> None:
        config = _decoder_config(model)
        if codec not in (None, "fp8", "int8"):
            raise ArgumentError(f"codec is {values.describe(codec)}; use 'fp8', 'int8' or None")
        kinds, settings = get_layer_types_and_kwargs(config)
        if others := [kind for kind in kinds if kind not in _PAGED_KINDS + _KINDS_WITHOUT_KEYS]:
            raise ArgumentError(f"model has {others[0]} layers; use transformers' own cache")
        super().__init__(
            layers=[
                PagedLayer(codec, setting.get("sliding_window"))
                if kind in _PAGED_KINDS
                else DYNAMIC_LAYER_TYPE_MAPPING[kind](**setting)
                for kind, setting in zip(kinds, settings, strict=True)
            ]
        )
        if not self._paged_layers():
            raise ArgumentError("model has no layer that holds keys; use transformers' own cache")
        self._budget = None if budget is None else self._budget_for(model, config, budget)

    @property
    def nbytes(self) -> int:
        """Of the pages that it refers to."""
        return sum(layer.pages.nbytes for layer in self._paged_layers() if layer.is_initialized)

    def activate_past_recording(self, **options: Any) -> None:
        """Says that each call may end in drafts, and that a `crop` follows it."""
        super().activate_past_recording(**options)
        if self._budget is not None:
            self._budget.expect_drafts()

    def crop(self, tokens_to_remove: int) -> None:
        budget = self._budget
        with budget.around_crop(self._full_layers(), tokens_to_remove) if budget else nullcontext():
            # The layer that remembers least goes first, so that its refusal leaves all in step.
            for layer in sorted(self.layers, key=_tokens_remembered):
                layer.crop(tokens_to_remove)

    def reset(self) -> None:
        super().reset()
        if self._budget is not None:
            self._budget.reset()

    def __deepcopy__(self, memo: Any) -> Self:
        """The copy shares pages until one side writes, and the model's weights for good."""
        twin = copy.copy(self)
        twin.layers, twin._budget = copy.deepcopy(self.layers), copy.copy(self._budget)
        return twin

    def _paged_layers(self) -> list[PagedLayer]:
        return [layer for layer in self.layers if isinstance(layer, PagedLayer)]

    def _full_layers(self) -> list[PagedLayer]:
        return [layer for layer in self._paged_layers() if not layer.is_sliding]

    def _budget_for(self, model: torch.nn.Module, config: Any, tokens: int) -> Budget:
        tokens, head = values.integer("budget", tokens, LEAST_TOKENS), model.get_output_embeddings()
        if head is None or not self._full_layers():
            raise ArgumentError(
                "budget needs a model with a language-model head and a full-attention layer; "
                "a sliding window bounds its own layers"
            )
        # A model whose last layers share keys runs them only for the tokens that it has to.
        if len(self._paged_layers()) < len(self.layers):
            raise ArgumentError("budget needs a model in which every layer holds keys of its own")
        # A cache never sees logits. One hook serves all of the model's caches, and holds none.
        decoder = model.get_decoder()
        if _after_decoder not in decoder._forward_hooks.values():
            decoder.register_forward_hook(_after_decoder, with_kwargs=True)
        return Budget(tokens, head, config)


def _decoder_config(model: torch.nn.Module) -> Any:
    if not hasattr(model, "get_decoder"):
        raise ArgumentTypeError(f"model is {values.describe(model)}; give a transformers model")
    if model.config.is_encoder_decoder:
        raise ArgumentError("model has an encoder, and must be decoder-only")
    config = model.config.get_text_config(decoder=True)
    if config._attn_implementation != "anyattn":
        raise ArgumentError(
            f'model runs on "{config._attn_implementation}" attention, '
            'and a PagedCache needs attn_implementation="anyattn"'
        )
    arguments = (inspect.signature(module.forward).parameters for module in model.modules())
    takes_cache = any("cache" in names or "past_key_values" in names for names in arguments)
    if not takes_cache or not getattr(model, "_supports_default_dynamic_cache", lambda: True)():
        raise ArgumentError(f"{config.model_type} models take no cache, or only one of their own")
    return config


def _tokens_remembered(layer: Any) -> float:
    return (layer.window or math.inf) if isinstance(layer, PagedLayer) else 0


def _after_decoder(decoder: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    for cache in (*args, *kwargs.values()):
        if isinstance(cache, PagedCache) and cache._budget is not None:
            cache._budget.after_call(cache._full_layers(), output[0])
            return
