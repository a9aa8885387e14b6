"""A transformers cache on our pages."""

import inspect
from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING, Cache, get_layer_types_and_kwargs

from ..backend_api import ArgumentError, ArgumentTypeError
from ..backend_api.checks import values
from .budget import LEAST_TOKENS, Budget, keep_within_reach
from .group import LayerGroup
from .layer import (
    BUDGET_NEEDS_PAGES,
    PagedHybridLayer,
    PagedIndexedLayer,
    PagedLayer,
    cropped_length,
)
from .logits import Head, split
from .rotation import Rotation, find_rotations, trained_length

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
        self._codec, forms = codec, _attention_forms(model)
        super().__init__(
            layers=[
                _PAGED_LAYERS[kind](kind=forms.get(index, index), **setting)
                if kind in _PAGED_LAYERS
                else DYNAMIC_LAYER_TYPE_MAPPING[kind](**setting)
                for index, (kind, setting) in enumerate(zip(kinds, settings, strict=True))
            ]
        )
        if not self._paged_layers():
            raise ArgumentError("model has no layer that holds keys; use transformers' own cache")
        self._budget = None if budget is None else self._budget_for(model, config, budget)

    @property
    def nbytes(self) -> int:
        """Of the pages that it refers to."""
        for group in self._groups():
            group.finish_step()
        return sum(group.pages.nbytes for group in self._groups())

    def activate_past_recording(self, **options: Any) -> None:
        """Says that each call may end in drafts, and that a `crop` follows it."""
        super().activate_past_recording(**options)
        if self._budget is not None:
            self._budget.expect_drafts()

    def crop(self, tokens_to_remove: int) -> None:
        seen = max(layer.get_seq_length() for layer in self._paged_layers())
        length = cropped_length(seen, tokens_to_remove)
        for group in self._groups():
            group.refuse_crop(length)
        # transformers' own state may refuse too, so its layers go first.
        for layer in sorted(self.layers, key=lambda layer: type(layer) is PagedLayer):
            # After a call that failed partway, some layers are behind the others.
            is_paged = isinstance(layer, PagedLayer) and layer.group is not None
            layer.crop(min(length - layer.get_seq_length(), 0) if is_paged else tokens_to_remove)
        if self._budget is not None:
            self._budget.after_crop(self._full_groups())

    def batch_select_indices(self, indices: Any) -> None:
        if groups := self._groups():
            self.reorder_cache(torch.arange(len(groups[0].rows))[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if groups := self._groups():
            self.reorder_cache(torch.arange(len(groups[0].rows)).repeat_interleave(repeats))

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
        layer = self.layers[layer_idx]
        if isinstance(layer, PagedLayer) and layer.group is None:
            alike = [x for x in self._paged_layers() if x.group is None and x.kind == layer.kind]
            window = layer.sliding_window
            group = LayerGroup(len(alike), key_states, value_states, self._codec, window)
            group.has_budget = self._budget is not None and window is None
            for index, each in enumerate(alike):
                each.join(group, index)
        return layer.update(key_states, value_states)

    def _paged_layers(self) -> list[PagedLayer]:
        return [layer for layer in self.layers if isinstance(layer, PagedLayer)]

    def _groups(self) -> list[LayerGroup]:
        return [x.group for x in self._paged_layers() if x.group is not None and x.index == 0]

    def _full_groups(self) -> list[LayerGroup]:
        return [group for group in self._groups() if group.window is None]

    def _budget_for(self, model: torch.nn.Module, config: Any, tokens: int) -> Budget:
        tokens = values.integer("budget", tokens, LEAST_TOKENS)
        if all(layer.is_sliding for layer in self._paged_layers()):
            raise ArgumentError(
                "budget needs a model with a full-attention layer; "
                "a sliding window bounds its own layers"
            )
        # A model whose last layers share keys runs them only for the tokens that it has to.
        if len(self._paged_layers()) < len(self.layers):
            raise ArgumentError("budget needs a model in which every layer holds keys of its own")
        if getattr(config, "kv_lora_rank", None) or PagedIndexedLayer in map(type, self.layers):
            raise ArgumentError(BUDGET_NEEDS_PAGES)
        _DecoderHook.add(*split(model), config)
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


def _attention_forms(model: torch.nn.Module) -> dict[int, Hashable]:
    """For each layer whose attention can be found: a value that layers with like keys share.

    Configs name their sizes in many ways, but attentions whose weights are alike give like keys.
    """
    forms: dict[int, list[Hashable]] = defaultdict(list)
    for module in model.modules():
        kind, index = type(module).__name__, getattr(module, "layer_idx", None)
        if "Attention" in kind and type(index) is int:
            forms[index] += kind, *((x.shape, x.dtype, x.device) for x in module.parameters())
            # accelerate may leave the weights on the meta device, and say here where they run.
            forms[index].append(
                getattr(getattr(module, "_hf_hook", None), "execution_device", None)
            )
    return {index: tuple(form) for index, form in forms.items()}


class _DecoderHook:
    """A cache never sees logits. One hook serves all of a model's caches, and holds none."""

    head: Head
    config: Any
    rotations: list[Rotation | None] | None = None

    @classmethod
    def add(cls, decoder: torch.nn.Module, head: Head, config: Any) -> None:
        hook = next((x for x in decoder._forward_hooks.values() if isinstance(x, cls)), None)
        if hook is None:
            hook = cls()
            decoder.register_forward_pre_hook(hook.before, with_kwargs=True)
            decoder.register_forward_hook(hook, with_kwargs=True)
        hook.head, hook.config, hook.rotations = head, config, None

    def before(self, decoder: Any, args: Any, kwargs: dict[str, Any]) -> None:
        inputs = kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *args
        for cache, budget in _budgeted(args, kwargs):
            tokens = next((x.shape[1] for x in inputs if isinstance(x, torch.Tensor)), 0)
            if (reach := trained_length(self.config)) is not None:
                for group in cache._full_groups():
                    rotations = partial(self._rotations_of, group, cache, decoder)
                    keep_within_reach(group, tokens, reach, rotations)
            budget.is_watched = True

    def __call__(self, decoder: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        for cache, budget in _budgeted(args, kwargs):
            budget.after_call(cache._full_groups(), self.head.entropy(output))

    def _rotations_of(
        self, group: LayerGroup, cache: PagedCache, decoder: torch.nn.Module
    ) -> list[Rotation | None]:
        if self.rotations is None:
            self.rotations = find_rotations(decoder, self.config)
        layers = zip(cache.layers, self.rotations, strict=False)
        return [rotation for layer, rotation in layers if layer.group is group]


def _budgeted(args: Any, kwargs: dict[str, Any]) -> list[tuple[PagedCache, Budget]]:
    caches = {id(x): x for x in (*args, *kwargs.values()) if isinstance(x, PagedCache)}
    return [(x, x._budget) for x in caches.values() if x._budget is not None]
