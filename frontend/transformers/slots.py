"""transformers' masks have a column for each token seen, and ours one for each token held."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..torch.bridge import Bridge
from .ranges import Ranges

Packing = tuple[int, int] | None
"""The batch size and the number of queries, where a step takes the rows' queries end to end."""


def last_query_sees(mask: Ranges | Tensor) -> Tensor:
    """Bool `[B, H, S]`, from any form of mask."""
    row = (mask.dense(-1) if isinstance(mask, Ranges) else mask)[:, :, -1]
    return row > torch.finfo(row.dtype).min if row.is_floating_point() else row


class Slots:
    """Maps masks from columns to slots, for all the layers in one call of the model.

    `columns` has those of each row's held tokens. A mask's last column is the one before `end`.
    """

    def __init__(self, columns: list[NDArray[np.int64]], end: int, bridge: Bridge) -> None:
        self._columns, self._end, self._bridge = columns, end, bridge
        self._held = held = max(map(len, columns), default=0)
        self._are_latest = all(len(x) == held and x[0] == end - held for x in columns)
        self._indices: dict[int, Tensor] = {}
        self._ranges: tuple[Ranges | None, Packing, dict[str, Any]] = None, None, {}

    def options(self, given: dict[str, Any], packing: Packing) -> dict[str, Any]:
        """The given options, with their mask and bias as the backend takes them."""
        options = dict(given)
        for name in "mask", "bias":
            if isinstance(x := options.pop(name, None), Ranges):
                if self._ranges[0] is not x or self._ranges[1] != packing:
                    self._ranges = x, packing, self._range_options(x, packing)
                options |= self._ranges[2]
            elif x is not None:
                options[name] = self._dense(x, packing)
        return options

    def seen_by_last_query(self, mask: Ranges | Tensor) -> NDArray[np.bool_]:
        """`[B, held]`, which tells tokens from padding."""
        seen = self._by_slot(last_query_sees(mask)[:, :1, None])[:, 0, 0]
        return np.broadcast_to(seen.cpu().numpy(), (len(self._columns), self._held))

    def _range_options(self, ranges: Ranges, packing: Packing) -> dict[str, Any]:
        def slots_before(side: Tensor) -> NDArray[np.intp]:
            columns = side.expand(len(self._columns), -1).numpy() + (self._end - ranges.keys)
            slots = np.stack(list(map(np.searchsorted, self._columns, columns)))
            return slots if packing is None else slots.reshape(1, -1)

        options: dict[str, Any] = {"key_range": tuple(map(slots_before, ranges[:2]))}
        if ranges.is_real is not None:
            options["mask"] = self._dense(ranges.is_real, packing)
        return options

    def _dense(self, x: Tensor, packing: Packing) -> Any:
        x = self._by_slot(x[(None,) * (4 - x.ndim)])
        # A step takes a mask that is the same for all of a row's queries as it is.
        if packing is not None and packing[0] != 1 and x.shape[2] != 1:
            x = x.expand(packing[0], -1, packing[1], -1).transpose(0, 1).flatten(1, 2)[None]
        return self._bridge.array(x)

    def _by_slot(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        if width == self._held and self._are_latest:
            return x
        if width not in self._indices:
            # Any column will do for a slot that the window hides, or that is past its row's end.
            indices = np.zeros((len(self._columns), 1, 1, self._held), np.int64)
            for row, columns in zip(indices, self._columns, strict=True):
                row[..., : len(columns)] = np.maximum(columns - (self._end - width), 0)
            self._indices[width] = torch.from_numpy(indices).to(x.device)
        return torch.take_along_dim(x, self._indices[width], 3)
