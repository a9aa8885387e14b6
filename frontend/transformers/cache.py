"""A transformers cache on our pages."""

import inspect
import math
from contextlib import nullcontext
from typing import Any

import torch
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING, Cache, get_layer_types_and_kwargs

from ..backend_api import ArgumentError, ArgumentTypeError
from ..backend_api.checks import values
from .budget import LEAST_TOKENS, Budget, next_token_entropy
from .layer import BUDGET_NEEDS_PAGES, PagedHybridLayer, PagedIndexedLayer, PagedLayer

_PAGED_LAYERS = {
    "full_attention": PagedLayer,
    "sliding_attention": PagedLayer,
    "chunked_attention": PagedLayer,
    "hybrid": PagedHybridLayer,
    "hybrid_sliding": PagedHybridLayer,
    "indexed_attention": PagedIndexedLayer,
}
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
        if others := [kind for kind in kinds if kind not in (*_PAGED_LAYERS, *_KINDS_WITHOUT_KEYS)]:
            raise ArgumentError(f"model has {others[0]} layers; use transformers' own cache")
        super().__init__(
            layers=[
                _PAGED_LAYERS[kind](codec=codec, **setting)
                if kind in _PAGED_LAYERS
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

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if self._budget is not None and not self._budget.is_watched:
            raise ArgumentError(
                "the cache's budget needs a hook that this model lacks, as in a new process; "
                f"call PagedCache(model, budget={self._budget.tokens}) once to add it"
            )
        return self.layers[layer_idx].update(key_states, value_states)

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
        if getattr(config, "kv_lora_rank", None) or PagedIndexedLayer in map(type, self.layers):
            raise ArgumentError(BUDGET_NEEDS_PAGES)
        for layer in self._full_layers():
            layer.has_budget = True
        _DecoderHook.add(model.get_decoder(), head, config)
        return Budget(tokens)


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
    return (layer.sliding_window or math.inf) if type(layer) is PagedLayer else 0


class _DecoderHook:
    """A cache never sees logits. One hook serves all of a model's caches, and holds none."""

    head: torch.nn.Module
    config: Any

    @classmethod
    def add(cls, decoder: torch.nn.Module, head: torch.nn.Module, config: Any) -> None:
        hook = next((x for x in decoder._forward_hooks.values() if isinstance(x, cls)), None)
        if hook is None:
            hook = cls()
            decoder.register_forward_pre_hook(hook.before, with_kwargs=True)
            decoder.register_forward_hook(hook, with_kwargs=True)
        hook.head, hook.config = head, config

    def before(self, decoder: Any, args: Any, kwargs: dict[str, Any]) -> None:
        for _, budget in _budgeted(args, kwargs):
            budget.is_watched = True

    def __call__(self, decoder: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        for cache, budget in _budgeted(args, kwargs):
            entropy = next_token_entropy(self.head, self.config, output[0])
            budget.after_call(cache._full_layers(), entropy)


def _budgeted(args: Any, kwargs: dict[str, Any]) -> list[tuple[PagedCache, Budget]]:
    caches = {id(x): x for x in (*args, *kwargs.values()) if isinstance(x, PagedCache)}
    return [(x, x._budget) for x in caches.values() if x._budget is not None]
