"""Finds out what a model keeps in a cache, by running its decoder on a few tokens."""

import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, LinearAttentionLayer

from ..backend_api import AnyAttnError, ArgumentError
from ..backend_api.layers import ConvLayer, DeltaLayer, KVLayer, LatentLayer, Layer, TokenLayer
from .adapters import adapt
from .layout import IN_MODULES, Layout, Name
from .recurrent import PagedState
from .rotation import follows_the_length

_SURVEY_TOKENS = 3


class _Noted(PagedState):
    def __init__(self, survey: "_Survey", name: Name) -> None:
        self._survey, self._name = survey, name

    def causal_conv1d(self, x: Tensor, *weights: Any, activation: str | None) -> Tensor:
        self._survey.note(self._name, ConvLayer(*weights[0].shape), x)
        return x

    def gated_delta_rule(self, *operands: Tensor, normalize: bool) -> Tensor:
        _, k, v, *_ = operands
        self._survey.note(self._name, DeltaLayer(v.shape[1], k.shape[3], v.shape[3]), v)
        return v


class _Survey(DynamicCache):  # type: ignore[misc]
    def __init__(self, decoder: torch.nn.Module, config: Any) -> None:
        super().__init__(config=config)
        self.records: dict[Name, Layer] = {}
        self.tensors: dict[Name, Tensor] = {}
        modules = [x for x in decoder.modules() if hasattr(x, "layer_idx")]
        self._delta_layers = {x.layer_idx for x in modules if getattr(x, "has_delta_rule", False)}
        self._ranks = {x.layer_idx: x.kv_lora_rank for x in modules if hasattr(x, "kv_lora_rank")}
        self._kinds = getattr(config, "layer_types", None) or []

    def note(self, name: Name, record: Layer, x: Tensor) -> None:
        if name in self.records:
            raise ArgumentError(
                f"the model stores its {name[1]} twice in layer {name[0]} of a cache; "
                "use transformers' own cache"
            )
        self.records[name], self.tensors[name] = record, x

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        (_, heads, _, dim), value_dim = key.shape, value.shape[3]
        window = getattr(self.layers[layer_idx], "sliding_window", None)
        record: Layer = KVLayer(heads, dim, value_dim, window)
        if heads == 1 and window is None and self._ranks.get(layer_idx) == dim:
            record = LatentLayer(dim + value_dim, dim)
        self.note((layer_idx, "keys"), record, value)
        return super().update(key, value, layer_idx, *args, **kwargs)

    def update_compressed_states(
        self, states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Tensor:
        if len(args) > 2 or kwargs or states.ndim != 3:  # Its tokens are pooled in groups.
            return super().update_compressed_states(states, layer_idx, *args, **kwargs)
        self.note((layer_idx, "indexer"), TokenLayer(states.shape[2]), states)
        return states

    def paged_state(self, layer: int, name: str) -> PagedState | None:
        is_ours = layer in self._delta_layers or self._kinds[layer : layer + 1] == ["conv"]
        is_alone = type(self.layers[layer]) is LinearAttentionLayer
        return _Noted(self, (layer, name)) if is_ours and is_alone else None

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Any:
        theirs = super().get_recurrent_state(layer_idx, state_idx)
        return (state_idx == 0 and self.paged_state(layer_idx, "delta")) or theirs

    def update_recurrent_state(self, states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if states is None:
            return None
        return super().update_recurrent_state(states, layer_idx, *args, **kwargs)

    def own_state(self) -> str | None:
        for index, layer in enumerate(self.layers):
            for flags, name in (
                ("is_recurrent_states_initialized", "recurrent state"),
                ("is_conv_states_initialized", "convolution's state"),
            ):
                if any(getattr(layer, flags, {}).values()):
                    return f"{name} in layer {index}"
            if getattr(layer, "compressed_states", None):
                return f"compressed keys in layer {index}"
        return None


_known: weakref.WeakKeyDictionary[torch.nn.Module, tuple[Any, Layout]] = weakref.WeakKeyDictionary()


def layout_of(decoder: torch.nn.Module, config: Any) -> Layout:
    """A new `Layout`. The decoder runs again only once its weights have other forms."""
    weights = [(x.shape, x.dtype, x.device) for x in decoder.parameters()]
    forms = weights, torch._C._is_any_autocast_enabled(), config.num_hidden_layers
    if decoder not in _known or _known[decoder][0] != forms:
        _known[decoder] = forms, _surveyed(decoder, config)
    return replace(_known[decoder][1])


def _loose_tensors(decoder: torch.nn.Module) -> dict[tuple[str, str], Tensor]:
    """Those that are plain attributes of its modules, which is where some models keep a state."""
    return {
        (path, name): x
        for path, module in decoder.named_modules()
        if not follows_the_length(module)  # It keeps only frequencies, and `forward` sees to those.
        for name, x in vars(module).items()
        if isinstance(x, Tensor)
    }


@torch.no_grad()  # type: ignore[untyped-decorator]
def _surveyed(decoder: torch.nn.Module, config: Any) -> Layout:
    adapt(decoder)
    survey, before = _Survey(decoder, config), _loose_tensors(decoder)
    layers, training = len(survey.layers), [x for x in decoder.modules() if x.training]
    tokens = torch.ones(1, _SURVEY_TOKENS, dtype=torch.long, device=decoder.device)
    try:
        for module in training:  # Dropout would draw numbers, and checkpointing drops the cache.
            module.training = False
        decoder(input_ids=tokens, cache=survey, use_cache=True)
    except AnyAttnError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"{config.model_type} models can't run on text alone with a cache ({error}); "
            "use transformers' own cache"
        ) from error
    finally:
        for module in training:
            module.training = True
    keys = [x for name, x in survey.tensors.items() if name[1] == "keys"]
    if not keys:
        raise ArgumentError("model has no layer that holds keys; use transformers' own cache")
    extra = range(layers, len(survey.layers))
    if any((index, "keys") not in survey.records for index in extra):
        raise ArgumentError(f"{config.model_type} models add layers of their own kind to a cache")
    is_changed = any(x is not before.get(name) for name, x in _loose_tensors(decoder).items())
    return Layout(
        config.model_type,
        tuple(survey.records.values()),
        {name: index for index, name in enumerate(survey.records)},
        keys[0].dtype,
        keys[0].device,
        any(x.device != keys[0].device for x in survey.tensors.values()),
        IN_MODULES if is_changed else survey.own_state(),
        tuple(getattr(survey.layers[index], "sliding_window", None) for index in extra),
    )
