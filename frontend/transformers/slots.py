"""transformers' masks have a column for each token seen, and ours one for each token held."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backend_api import ArgumentError
from .range_mask import for_attention
from .ranges import Ranges

BUDGET_NEEDS_PAGES = (
    "budget needs a model that hands its cached keys straight to attention, "
    "and this one computes on them first"
)


def _last_query_sees(mask: Ranges | Tensor) -> Tensor:
    """Bool `[B, H, S]`, from any form of mask."""
    row = (mask.dense(-1) if isinstance(mask, Ranges) else mask)[:, :, -1]
    return row > torch.finfo(row.dtype).min if row.is_floating_point() else row


class Slots:
    """Implements `Masks`, for the layers of one window in a call of `shape` `(B, T)`.

    `end` is the column after the call's last, and `held_columns` is `Pages.columns`.
    """

    def __init__(
        self,
        window: int | None,
        shape: tuple[int, int],
        end: int,
        held_columns: Callable[[int | None, int], list[NDArray[np.int64]]],
        array: Callable[[Tensor], Any],
        has_budget: bool,
    ) -> None:
        self._window, self._shape, self._end = window, shape, end
        self._held_columns, self._array, self._has_budget = held_columns, array, has_budget
        self._width = end if window is None else min(end, window - 1 + shape[1])
        self._indices: dict[int, Tensor] = {}
        self._ranges: tuple[Ranges | None, dict[str, Any]] = None, {}
        self.has_bias = False
        self.is_real: NDArray[np.bool_] | None = None
        """`[B, held]`, under a budget: what the last query sees, which is all but padding."""

    def columns(self) -> int:
        if self._has_budget:  # The model's masks would still have columns for the evicted tokens.
            raise ArgumentError(BUDGET_NEEDS_PAGES)
        return self._width

    @cached_property
    def _held(self) -> list[NDArray[np.int64]]:
        return self._held_columns(self._window, self._shape[1])

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._held))

    def options(self, given: dict[str, Any], queries: int) -> dict[str, Any]:
        mask, bias, window = given.get("mask"), given.get("bias"), self._window
        if mask is not None:
            mask = for_attention(mask, queries, self._width)
        if window is not None and self._end > window and queries > 1:
            _refuse_beyond_window(window, mask)
        if mask is None and bias is None:
            return given
        options = {name: x for name, x in given.items() if name != "mask"}
        if bias is not None:
            options["bias"], self.has_bias = self._dense(bias), True
        if isinstance(mask, Ranges):
            if self._ranges[0] is not mask:
                self._ranges = mask, self._range_options(mask)
            options |= self._ranges[1]
        elif mask is not None:
            options["mask"] = self._dense(mask)
        if self._has_budget and mask is not None and self.is_real is None:
            seen = self._by_slot(_last_query_sees(mask)[:, :1, None])[:, 0, 0].cpu().numpy()
            self.is_real = np.broadcast_to(seen, (self._shape[0], self._longest))
        return options

    def _range_options(self, ranges: Ranges) -> dict[str, Any]:
        def slots_before(side: Tensor) -> NDArray[np.intp]:
            columns = side.expand(self._shape).numpy() + (self._end - ranges.keys)
            return np.concatenate(list(map(np.searchsorted, self._held, columns)))[None]

        options: dict[str, Any] = {"key_range": tuple(map(slots_before, ranges[:2]))}
        if ranges.is_real is not None:
            options["mask"] = self._dense(ranges.is_real)
        return options

    def _dense(self, x: Tensor) -> Any:
        x, (batch, queries) = self._by_slot(x[(None,) * (4 - x.ndim)]), self._shape
        # A step takes a mask that is the same for all of a row's queries as it is.
        if batch != 1 and x.shape[2] != 1:
            x = x.expand(batch, -1, queries, -1).transpose(0, 1).flatten(1, 2)[None]
        return self._array(x)

    def _by_slot(self, x: Tensor) -> Tensor:
        """A mask or a bias whose last column is the latest token's, as one over the held slots."""
        width = x.shape[-1]
        if all(len(row) == width and row[0] == self._end - width for row in self._held):
            return x
        if width not in self._indices:
            # Any column will do for a slot that the window hides, or that is past its row's end.
            indices = np.zeros((len(self._held), 1, 1, self._longest), np.int64)
            for row, columns in zip(indices, self._held, strict=True):
                row[..., : len(columns)] = np.maximum(columns - (self._end - width), 0)
            self._indices[width] = torch.from_numpy(indices).to(x.device)
        return torch.take_along_dim(x, self._indices[width].to(x.device), 3)


def _refuse_beyond_window(window: int, mask: Ranges | Tensor | None) -> None:
    """transformers' cache shows such a model more keys in a long call than in single steps."""
    if isinstance(mask, Ranges):
        is_beyond = (mask.starts[:, -1] < mask.stops[:, -1].clamp(max=mask.keys - window)).any()
    else:
        is_beyond = mask is None or _last_query_sees(mask)[..., :-window].any()
    if is_beyond:
        raise ArgumentError(
            f"the model's config has a sliding window of {window} tokens, but its mask shows "
            "keys beyond it, which a PagedCache drops; use transformers' own cache"
        )
