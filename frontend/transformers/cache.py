"""A transformers cache on our pages."""

import inspect
from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING, get_layer_types_and_kwargs

from ..backend_api import ArgumentError, ArgumentTypeError
from ..backend_api.checks import values
from ..backend_api.codes import CodecName
from ..backend_api.layers import ConvLayer, DeltaLayer, KVLayer
from . import files
from .budget import LEAST_TOKENS, Budget
from .hook import Call, DecoderHook, Watched
from .layer import PagedHybridLayer, PagedIndexedLayer, PagedLayer, PagedStateLayer
from .logits import Head, decoder_of
from .pages import TOKEN, Pages
from .slots import BUDGET_NEEDS_PAGES
from .step import ModelStep
from .stepping import SteppingCache
from .survey import layout_of

_PAGED_LAYERS = {
    "full_attention": PagedLayer,
    "sliding_attention": PagedLayer,
    "chunked_attention": PagedLayer,
    "hybrid": PagedHybridLayer,
    "hybrid_sliding": PagedHybridLayer,
    "indexed_attention": PagedIndexedLayer,
    "conv": PagedStateLayer,
    "linear_attention": PagedStateLayer,
}
_KINDS_WITHOUT_KEYS = "dummy", "conv", "linear_attention"
"""A dummy has no attention, or reads another layer's keys."""


class PagedCache(SteppingCache, Watched):
    """For a decoder-only model loaded with `attn_implementation="anyattn"`.

    `codec` is that of `create_cache`. With a `budget`, full-attention layers hold at most that many
    tokens a row between calls of the model, and drop those that it found easiest to predict.
    `max_bytes` bounds the pool that the cache shares with its `copy.deepcopy`s. `crop` can always
    take back `rollback` tokens, in windowed and recurrent layers too.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        codec: CodecName | None = None,
        budget: int | None = None,
        max_bytes: int | None = None,
        rollback: int = 0,
    ) -> None:
        config = decoder_config(model)
        kinds, settings = get_layer_types_and_kwargs(config)
        if others := [kind for kind in kinds if kind not in (*_PAGED_LAYERS, "dummy")]:
            raise ArgumentError(f"model has {others[0]} layers; use transformers' own cache")
        if all(kind in _KINDS_WITHOUT_KEYS for kind in kinds):
            raise ArgumentError("model has no layer that holds keys; use transformers' own cache")
        decoder = decoder_of(model)
        self.layout = layout = layout_of(decoder, config)
        self.pages = pages = Pages(layout, codec, max_bytes, rollback)
        paged = {layer for layer, _ in layout.indices}
        layers = [
            _PAGED_LAYERS[kind](pages=pages, **setting)
            if index in paged
            else DYNAMIC_LAYER_TYPE_MAPPING[kind](**setting)
            for index, (kind, setting) in enumerate(zip(kinds, settings, strict=True))
        ]
        super().__init__(layers=layers + [PagedLayer(pages, x) for x in layout.extra_windows])
        self._start(None if budget is None else self._checked_budget(budget, kinds))
        hook = DecoderHook.on(decoder, config)
        if budget is not None:
            hook.head, pages.rows = Head(model), [np.zeros(0, TOKEN)]

    def _start(self, budget: Budget | None) -> None:
        self.budget = budget
        self.call: Call | None = None
        self._recorded = 0
        """How many of the tokens since the last `crop` the next one may take back."""
        self._states_to_keep: int | None = None

    def _checked_budget(self, tokens: int, kinds: list[str]) -> Budget:
        tokens, records = values.integer("budget", tokens, LEAST_TOKENS), self.layout.records
        # A model whose last layers share keys runs them only for the tokens that it has to.
        if any(kind in _KINDS_WITHOUT_KEYS for kind in kinds):
            raise ArgumentError("budget needs a model in which every layer holds keys of its own")
        if "indexed_attention" in kinds or not all(isinstance(x, KVLayer) for x in records):
            raise ArgumentError(BUDGET_NEEDS_PAGES)
        if all(getattr(x, "window_size", None) for x in records):
            raise ArgumentError(
                "budget needs a model with a full-attention layer; "
                "a sliding window bounds its own layers"
            )
        return Budget(tokens)

    @property
    def nbytes(self) -> int:
        """Of the pages that it refers to."""
        self.pages.seen()
        return self.pages.cache.nbytes

    @property
    def own_bytes(self) -> int:
        """What dropping it would give back to the pool."""
        self.pages.seen()
        return self.pages.cache.own_bytes

    @property
    def free_bytes(self) -> int | None:
        """What is left of `max_bytes`, or None without it."""
        return self.pages.cache.free_bytes

    @property
    def free_tokens(self) -> int | None:
        """A number of tokens that one new request can surely take, or None without `max_bytes`."""
        return self.pages.cache.free_tokens

    def save(self, path: str | PathLike[str]) -> None:
        """Write the cache to one safetensors file, atomically."""
        files.save(self.pages, None if self.budget is None else self.budget.tokens, path)

    @classmethod
    def load(
        cls, path: str | PathLike[str], model: torch.nn.Module, *, pool_of: Self | None = None
    ) -> Self:
        """The cache that `save` wrote, in a new pool that grows as needed.

        With `pool_of` it goes into that cache's pool instead, and shares the pages that they have
        in common.
        """
        cache = cls(model, **files.settings_of(path)["options"])
        if pool_of is not None:
            if not isinstance(pool_of, PagedCache):
                raise ArgumentTypeError(f"pool_of is {values.describe(pool_of)}; give a PagedCache")
            pool_of.pages.settle()
            cache.pages.cache = pool_of.pages.cache
            cache.layout = cache.pages.layout = pool_of.layout
        files.load(cache.pages, path)
        return cache

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "pages" not in state:
            self._take_over_release_0_1(self.__dict__.pop("_budget"))

    def _take_over_release_0_1(self, budget: Budget | None) -> None:
        self.pages = pages = files.pages_of_release_0_1(self.layers, budget is not None)
        self.layout = pages.layout
        self._start(budget)
        for layer in self.layers:
            if isinstance(layer, PagedLayer):
                layer.pages = pages

    def step_for(self, index: int, batch: int, tokens: int) -> ModelStep:
        step = self.pages.step
        if step is None or not step.missing:
            step = self._open(batch, tokens)
        if index not in step.missing or (batch, tokens) != step.shape:
            self.pages.settle()
            raise ArgumentError(
                "a PagedCache must be given the same tokens once in every layer, but the last call "
                "stopped partway; the cache is as it was before that call"
            )
        step.missing.remove(index)
        return step

    def _open(self, batch: int, tokens: int) -> ModelStep:
        if self.budget is not None and self.call is None:
            raise ArgumentError(
                "the cache's budget needs a hook that this model lacks, as in a new process; "
                f"call PagedCache(model, budget={self.budget.tokens}) once to add it"
            )
        # A window cheaply keeps a whole call for `crop`, but a state takes a copy for each token.
        kinds, is_recording = set(map(type, self.layout.records)), self._is_recording()
        if kinds.isdisjoint((ConvLayer, DeltaLayer)):
            undoable = tokens
        elif self._states_to_keep is not None or DeltaLayer in kinds:
            undoable = min(tokens, self._states_to_keep or 0) * is_recording
        else:
            undoable = tokens * is_recording
        self._recorded = undoable + self._recorded * is_recording
        return self.pages.open(batch, tokens, self._recorded)

    def _is_recording(self) -> bool:
        """transformers ends the recording by setting each layer's flag."""
        return any(getattr(layer, "record_past", False) for layer in self.layers)

    def activate_past_recording(self, **options: Any) -> None:
        """Says that each call may end in drafts, and that a `crop` follows it."""
        self._recorded *= self._is_recording()
        super().activate_past_recording(**options)
        self._states_to_keep = options.get("recurrent_states_to_keep")
        if self.budget is not None:
            self.budget.expect_drafts()

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ArgumentError(f"crop was given {tokens_to_remove}; give minus the tokens to drop")
        column = max(0, self.pages.seen() + int(tokens_to_remove))
        # The pages and transformers' own layers may both refuse, so neither changes before that.
        cropped = self.pages.cropped(column)
        super().crop(tokens_to_remove)
        self.pages.crop(column, cropped)
        self._recorded = 0
        if self.budget is not None:
            self.budget.after_crop(self.pages)

    def reset(self) -> None:
        super().reset()
        self.pages.crop(0, self.pages.cropped(0))
        self.pages.is_broken, self._recorded = False, 0
        if self.budget is not None:
            self.budget.reset()

    def reorder_cache(self, beam_idx: Any) -> None:
        rows = torch.as_tensor(beam_idx)
        if self.pages.seen():
            self.pages.reorder(self.pages.bridge.integers(rows.cpu()))
            super().reorder_cache(rows)

    def batch_select_indices(self, indices: Any) -> None:
        if self.pages.seen():
            rows = torch.arange(len(self.pages.first_keys))
            self.reorder_cache(rows[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self.pages.first_keys)).repeat_interleave(repeats))


def decoder_config(model: torch.nn.Module) -> Any:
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
