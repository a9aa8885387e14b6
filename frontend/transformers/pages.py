"""A `PagedCache`'s cache of the backend, and which of transformers' columns it holds."""

import copy
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backend_api import ArgumentError, KVCache
from ..backend_api.checks.arrays import MAX_POSITION
from ..backend_api.codes import CodecName
from ..backend_api.layers import KVLayer
from ..torch.bridge import bridge_for
from .layout import Layout
from .slots import Slots
from .step import ModelStep, array_maker

TOKEN = np.dtype(
    [
        ("column", np.int64),  # Its column in transformers' masks, which count padding too.
        ("is_real", np.bool_),  # False for padding.
        ("place", np.int64),  # Two keys' places differ as the positions that they are turned to.
        ("entropy", np.float32),  # The entropy of the distribution that predicted the token.
        ("next_entropy", np.float32),  # The entropy of the distribution that it predicts.
    ],
    align=True,
)
Row = NDArray[np.void]
"""A `TOKEN` for each token that the full-attention layers hold of a row."""


class Pages:
    """A step opens when a call of the model first stores something, and changes nothing until the
    call has stored everything. It ends with the call, or else at the next use of the cache.
    """

    def __init__(
        self, layout: Layout, codec: CodecName | None, max_bytes: int | None, rollback: int
    ) -> None:
        self.layout, self.codec, self.bridge = layout, codec, bridge_for(layout.device)
        self.cache: KVCache = self.bridge.be.create_model_cache(
            layout.records,
            MAX_POSITION,
            dtype=str(layout.dtype).removeprefix("torch."),
            codec=codec,
            max_bytes=max_bytes,
            rollback=rollback,
        )
        self.rollback = int(rollback)
        self.end = 0
        """The column after the latest token's."""
        self.floors = {x.window_size: 0 for x in layout.records if isinstance(x, KVLayer)}
        """For each window, and for None: the first column that its layers still hold."""
        self.floors[None] = 0
        self.rows: list[Row] | None = None
        """Only a budget has these."""
        self.first_keys: list[dict[int, Tensor] | None] = [None]
        """For each row whose keys a budget has moved: each layer's first ones, in float32."""
        self.evicted_at = 0
        """What `end` was when a budget last evicted a real token."""
        self.has_bias = self.has_padding = self.is_broken = False
        self.step: ModelStep | None = None

    def __getstate__(self) -> dict[str, Any]:
        self.settle()
        return vars(self)

    def __deepcopy__(self, memo: Any) -> Self:
        twin = copy.copy(self)
        twin.cache = self.bridge.be.clone_cache(self.cache)
        return twin

    def seen(self) -> int:
        """The tokens of the calls that are over."""
        if self.step is not None and self.step.step is not None and not self.step.missing:
            self._commit(self.step)
        return self.end

    def columns(self, window: int | None, tokens: int) -> list[NDArray[np.int64]]:
        """For each row: the columns that such layers hold, in a step of so many tokens."""
        if window is None and self.rows is not None:
            new = np.arange(self.end, self.end + tokens)
            return [np.concatenate([row["column"], new]) for row in self.rows]
        return [np.arange(self.floors[window], self.end + tokens)] * len(self.first_keys)

    def open(self, batch: int, tokens: int, rollback: int) -> ModelStep:
        """After this step, `crop` can take back so many tokens."""
        self.settle()
        self.refuse_if_broken()
        if batch != len(self.first_keys):
            if self.end:
                rows = len(self.first_keys)
                raise ArgumentError(f"the batch has {batch} rows, but the cache has {rows}")
            self.reorder(np.zeros(batch, int))
        self.cache.rollback = max(self.rollback, rollback)  # type: ignore[attr-defined]
        step = self.bridge.be.cache_step(self.cache, tokens)
        shape, array = (batch, tokens), array_maker(self.layout, self.bridge)
        # The step must not keep these pages alive, as a bound method would.
        common = shape, self.end + tokens, partial(Pages.columns, weakref.proxy(self)), array
        masks: Any = {
            x: Slots(x, *common, x is None and self.rows is not None) for x in self.floors
        }
        self.step = ModelStep(self.layout, self.bridge, step.__enter__(), shape, masks)
        return self.step

    def refuse_if_broken(self) -> None:
        if self.is_broken:
            raise ArgumentError("the cache was left half changed by a call that failed; reset it")

    def _commit(self, step: ModelStep) -> None:
        step.store_all()
        slots: Any = step.masks[None]
        self.is_broken, own, step.step = True, step.step, None
        own.__exit__(None, None, None)
        self.has_bias |= slots.has_bias
        self.advance(step.shape[1], slots.is_real)
        self.is_broken, step.read_after = False, partial(self.bridge.be.get_cache, self.cache)

    def advance(self, tokens: int, is_real: NDArray[np.bool_] | None = None) -> None:
        """Follow a step that has ended. `is_real` is `[B, held]`, if some tokens may be padding."""
        start, end = self.end, self.end + tokens
        kept = self.cache.rollback - 1  # type: ignore[attr-defined]
        self.floors = {x: max(y, end - x - kept) if x else 0 for x, y in self.floors.items()}
        if self.rows is not None:
            new = np.zeros(tokens, TOKEN)
            new["column"], new["is_real"] = np.arange(start, end), True
            self.rows = [np.concatenate([row, new], dtype=TOKEN) for row in self.rows]
            for row, own in zip(self.rows, () if is_real is None else is_real, strict=False):
                row["is_real"] = own[: len(row)]
        self.end = end

    def settle(self, failed: bool = False) -> None:
        """End the step, and keep its tokens if the call has stored them in every layer."""
        if not failed:
            self.seen()
        step, self.step = self.step, None
        if step is None:
            return
        own, step.step, step.read_after = step.step, None, None
        if own is not None:
            own.__exit__(ArgumentError, None, None)
            # Some of transformers' own layers may have taken the call's tokens.
            self.is_broken |= self.layout.own_state is not None

    def cropped(self, column: int) -> KVCache:
        """A clone of the cache without the tokens from there on, for `crop`."""
        self.settle()
        remedy = (
            "give the PagedCache a larger rollback, call activate_past_recording() before the "
            "calls that you may undo, or copy.deepcopy the cache"
        )
        if 0 < column < self.evicted_at:
            raise ArgumentError(
                f"crop would go back to {column} tokens, but the budget evicted older ones to "
                f"make room for those up to {self.evicted_at}; call activate_past_recording() "
                "before the call that you may undo, or copy.deepcopy the cache"
            )
        be = self.bridge.be
        cache = be.clone_cache(self.cache)
        try:
            be.truncate_cache(cache, (cache.next_positions - (self.end - column)) * bool(column))
        except ArgumentError as error:
            raise ArgumentError(
                f"crop would go back to {column} tokens, which needs a window's tokens or a "
                f"recurrent state that the cache has dropped; {remedy}"
            ) from error
        return cache

    def crop(self, column: int, cropped: KVCache) -> None:
        self.cache, self.end, self.evicted_at = cropped, column, min(self.evicted_at, column)
        self.floors = {window: min(floor, column) for window, floor in self.floors.items()}
        if self.rows is not None:
            self.rows = [row[: row["column"].searchsorted(column)] for row in self.rows]
        if column == 0:
            self.first_keys, self.has_padding = [None] * len(self.first_keys), False

    def reorder(self, order: NDArray[np.integer]) -> None:
        self.settle()
        self.bridge.be.reorder_cache(self.cache, order)
        self.first_keys = [self.first_keys[index] for index in order.tolist()]
        if self.rows is not None:
            self.rows = [self.rows[index] for index in order.tolist()]

    def keep(self, kept: list[NDArray[np.intp]]) -> None:
        """Evict all but these slots of each row, from the full-attention layers."""
        self.settle()
        self._evict(self.cache, kept)
        self.rows = [row[slots] for row, slots in zip(self.rows or (), kept, strict=True)]

    def _evict(self, cache: KVCache, kept: list[NDArray[np.intp]]) -> None:
        be, positions = self.bridge.be, cache.positions
        # `evict_cache` leaves all rows equally long, so the choice goes in as entropies of 0 and 1.
        firsts = positions[:, 0].clip(min=0)
        stays = np.zeros((len(kept), (cache.next_positions - firsts).max()), np.float32)
        for row, slots in enumerate(kept):
            stays[row, positions[row, slots] - firsts[row]] = 1
        be.set_cache_entropy(cache, stays, firsts)
        self.bridge.run(be.evict_by_entropy, cache, 0.5, 0, keep_first=0, keep_recent=0)

    def refill(self, contents: Callable[[int], list[Tensor]], lengths: NDArray[np.int64]) -> None:
        """Take new pages for `contents(index)`, which are each record's K and V `[B, H, S, D]`.

        The full-attention layers have `lengths` tokens, and the others those from their floors on.
        """
        self.settle()
        bridge, held = self.bridge, {x: self.end - y for x, y in self.floors.items() if x}
        count = max([int(lengths.max()), *held.values()])
        cache: Any = bridge.be.clone_cache(self.cache)
        bridge.be.clear_cache(cache)
        cache.rollback = max([0, *(tokens - window + 1 for window, tokens in held.items())])
        # A step gives every layer as many tokens, so the shorter ones repeat their first.
        with bridge.be.cache_step(cache, count) as step:
            for index, record in enumerate(self.layout.records):
                window = getattr(record, "window_size", None)
                own = torch.tensor(lengths * 0 + held[window] if window else lengths)
                slots = (torch.arange(-count, 0) + own[:, None]).clamp(min=0)[:, None, :, None]
                filled = (x.take_along_dim(slots.to(x.device), 2) for x in contents(index))
                packed = (bridge.array(x.transpose(0, 1).flatten(1, 2)[None]) for x in filled)
                bridge.run(step.store, *packed, layer=index)
        if self.rows is not None:
            self._evict(cache, [np.arange(count - length, count) for length in lengths])
        self.cache = cache
        kept = {window: min(count, window - 1 + cache.rollback) for window in held}
        self.floors = {None: 0} | {window: self.end - tokens for window, tokens in kept.items()}
