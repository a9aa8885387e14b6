"""What a model keeps in a cache, and where."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from ..backend_api.layers import Layer

IN_MODULES = "state in its own modules"
"""As a `Layout`'s `own_state`: such state is in no cache, so nothing can reorder its rows."""
Name = tuple[int, str]
"""A layer of the model, and "keys", "indexer", "delta", or "conv" and its number."""


@dataclass(frozen=True, eq=False)
class Layout:
    """Each pool has its own, so two caches share a pool just when they share this object."""

    model_type: str
    records: tuple[Layer, ...]
    indices: dict[Name, int]
    """Which record keeps each thing. What has no record stays transformers' own."""
    dtype: torch.dtype
    device: torch.device
    is_spread: bool
    """Whether some layers run on another device than the pool's."""
    own_state: str | None
    """The name of some state that stays transformers' own, if any does."""
    extra_windows: tuple[int | None, ...] = ()
    """A model that loops adds layers to its cache. These are their windows."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self
