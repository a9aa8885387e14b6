"""One layer's keys and values on our pages, as a model is given them."""

from typing import Any

import torch
from torch import Tensor

from ..backend_api.layers import LatentLayer
from .held import Held
from .step import ModelStep, underivable


class PagedKeys(Held):
    """They end with the `key` and `value` that an update has just given to the step."""

    def __init__(self, step: ModelStep, index: int, key: Tensor, value: Tensor) -> None:
        self._step, self._index, self._new = step, index, (key, value)
        record = step.layout.records[index]
        self.is_latent, self.is_packed = type(record) is LatentLayer, step.is_packed
        self._window = getattr(record, "window_size", None)
        self.takes_indices = self._window is None
        step.waiting[index] = (torch.cat([key, value], 3), None) if self.is_latent else self._new

    def shape(self, side: int) -> torch.Size:
        batch, heads, _, dim = self._new[side].shape
        return torch.Size((batch, heads, self._step.masks[self._window].columns(), dim))

    def copied(self) -> tuple[Tensor, Tensor]:
        held = self._step.read(self._index, self._new[1])
        if self.is_latent:
            held = held[0].split([x.shape[3] for x in self._new], 3)
        columns = self._step.masks[self._window].columns()
        k, v = (
            underivable(x[:, :, -columns:].to(new.dtype), *self._new)
            for x, new in zip(held, self._new, strict=True)
        )
        return k, v

    def attend(self, query: Tensor, options: dict[str, Any]) -> Tensor | None:
        return None if self.is_latent else self.attend_in_place(query, options)

    def attend_in_place(self, query: Tensor, options: dict[str, Any]) -> Tensor | None:
        step, (batch, _, queries, _) = self._step, query.shape
        if step.step is None or (batch, queries) != step.shape:
            return None
        inputs = query, options.get("bias"), options.get("sinks")
        out = step.attend(self._index, query, step.masks[self._window].options(options, queries))
        return underivable(out, *inputs, *self._new) if torch.is_grad_enabled() else out
