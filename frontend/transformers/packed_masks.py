"""The masks of a call in which several requests' tokens lie end to end."""

from typing import Any

import numpy as np
from torch import Tensor
from transformers.masking_utils import causal_mask_function

from .pages import Pages
from .ranges import MaskFunction, follows_distance, furthest, without_empty_blocks
from .step import CannotPackError


class PackedOffset(int):
    """The `q_offset` of such a call, since that is all that a mask function gets from a cache."""


class PackedMask:
    """It is no tensor, so a model that looks at its mask fails."""

    def __init__(self, function: MaskFunction) -> None:
        function = without_empty_blocks(function)
        if not follows_distance(function):
            raise CannotPackError("its mask depends on more than the positions of the tokens")
        self.function = function


class PackedSlots:
    """Implements `Masks`, for requests that take `counts` tokens at `positions` `[1, T]`."""

    def __init__(
        self, requests: list[Pages], counts: list[int], positions: Tensor, window: int | None
    ) -> None:
        self._requests, self._counts = requests, counts
        self._positions, self._window = positions, window
        self._ranges: dict[MaskFunction, dict[str, Any]] = {}

    def columns(self) -> int:
        return max(x.end + count for x, count in zip(self._requests, self._counts, strict=True))

    def options(self, given: dict[str, Any], queries: int) -> dict[str, Any]:
        options = given | {"causal": True}
        mask = options.pop("mask", None)
        if "bias" in options or not isinstance(mask, PackedMask | None):
            raise CannotPackError("it makes a mask or a bias of its own")
        if mask is None and not given["causal"] and queries > 1 and "key_indices" not in given:
            raise CannotPackError("its attention isn't causal")
        function = causal_mask_function if mask is None else mask.function
        if function is causal_mask_function and self._window is None:
            return options
        if function not in self._ranges:
            self._ranges[function] = self._key_range(function)
        return options | self._ranges[function]

    def _key_range(self, function: MaskFunction) -> dict[str, Any]:
        positions, zero = self._positions, self._positions.new_zeros(())

        def sees(keys: Tensor) -> Tensor:
            return function(zero, zero, positions, keys)

        if sees(positions + 1).any():
            raise CannotPackError("its attention isn't causal")
        oldest = (positions - (self._window or self.columns()) + 1).clamp(min=0)
        if (sees(oldest - 1) & (oldest > 0)).any():
            raise CannotPackError(f"its mask shows keys beyond its window of {self._window} tokens")
        if sees(oldest).all():  # The cache's own window is all there is to it.
            return {}
        starts = furthest(sees, positions, 0, -1)[0].cpu().split(self._counts)
        slots = [
            pages.columns(self._window, len(own))[0].searchsorted(own.numpy())
            for pages, own in zip(self._requests, starts, strict=True)
        ]
        return {"key_range": (np.concatenate(slots)[None], None)}
