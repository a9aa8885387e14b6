"""The part of transformers' cache interface through which a model stores things, on a step."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache

from . import indexer
from .keys import PagedKeys
from .layout import Layout
from .recurrent import PagedState
from .step import ModelStep


class _State(PagedState):
    def __init__(self, cache: "SteppingCache", index: int) -> None:
        self._cache, self._index = cache, index

    def causal_conv1d(self, x: Tensor, *weights: Any, activation: str | None) -> Tensor:
        step = self._cache.step_for(self._index, *x.shape[:2])
        return step.causal_conv1d(self._index, x, *weights, activation=activation)

    def gated_delta_rule(self, *operands: Tensor, normalize: bool) -> Tensor:
        batch, _, tokens, _ = operands[0].shape
        step = self._cache.step_for(self._index, batch, tokens)
        return step.gated_delta_rule(self._index, *operands, normalize=normalize)


class SteppingCache(Cache):  # type: ignore[misc]
    """What its layout has no record for goes to transformers' own layers."""

    layout: Layout

    def step_for(self, index: int, batch: int, tokens: int) -> ModelStep:
        """The step of this call of the model, which is about to be given that record's tokens."""
        raise NotImplementedError

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if (index := self.layout.indices.get((layer_idx, "keys"))) is None:
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        batch, _, tokens, _ = key_states.shape
        step = self.step_for(index, batch, tokens)
        return PagedKeys(step, index, key_states, value_states).stand_ins()

    def update_compressed_states(
        self, states: Tensor, layer_idx: int, attention_mask: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        if (index := self.layout.indices.get((layer_idx, "indexer"))) is None:
            theirs = super().update_compressed_states
            return theirs(states, layer_idx, attention_mask, *args, **kwargs)
        step = self.step_for(index, *states.shape[:2])
        step.waiting[index] = indexer.by_column(states, attention_mask)[:, None], None
        return indexer.without_padding(step.read(index, states)[0][:, 0], attention_mask)

    def paged_state(self, layer: int, name: str) -> PagedState | None:
        index = self.layout.indices.get((layer, name))
        return None if index is None else _State(self, index)

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Any:
        state = self.paged_state(layer_idx, "delta") if state_idx == 0 else None
        return state or super().get_recurrent_state(layer_idx, state_idx)

    def update_recurrent_state(self, states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if states is None:  # The step has written it.
            return None
        return super().update_recurrent_state(states, layer_idx, *args, **kwargs)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """A layer that is told of none gives the step all its tokens at once."""
        if layer_idx is not None and (layer_idx, "delta") in self.layout.indices:
            return 0
        count: int = super().get_recurrent_states_to_keep(layer_idx)
        return count
