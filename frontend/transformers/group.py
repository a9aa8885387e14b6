"""A model's layers of one kind, in one cache of the backend that takes one step for each call."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backend_api import ArgumentError, KVCache
from ..backend_api.checks.arrays import MAX_POSITION
from ..torch.bridge import bridge_for
from .slots import Slots

TOKEN = np.dtype(
    [
        ("column", np.int64),  # Its column in transformers' masks, which count padding too.
        # Only a budget fills in the other fields.
        ("is_real", np.bool_),  # False for padding.
        ("place", np.int64),  # Two keys' places differ as the positions that they are turned to.
        ("entropy", np.float32),  # The entropy of the distribution that predicted the token.
        ("next_entropy", np.float32),  # The entropy of the distribution that it predicts.
    ],
    align=True,
)
Row = NDArray[np.void]
"""A `TOKEN` for each token that a row holds."""

_SPARE_TOKENS = 64
"""A window drops its old tokens when they fill a page, since fewer would free nothing."""


class LayerGroup:
    """The layers agree in heads, head sizes, dtype, device and window.

    transformers gives a layer's K and V to `update`, and its queries to attention later, while a
    step takes all three at once. So K and V wait here. The step opens at a call's first `add`, and
    ends when every layer is stored.
    """

    def __init__(
        self, layers: int, key: Tensor, value: Tensor, codec: str | None, window: int | None
    ) -> None:
        self.bridge, self.window = bridge_for(key.device), window
        self.form = key.shape[1], key.shape[3], value.shape[3], value.dtype, key.device
        self._codec = codec
        self.seen = [0] * layers
        """How many tokens each layer has been given. Within a call, later layers are behind."""
        self.end = 0
        """The column after the latest token's."""
        self.rows: list[Row] = [np.zeros(0, TOKEN)] * len(key)
        self.pages = self._new_pages()
        self.has_budget = False
        self.evicted_at = 0
        """What `end` was when a budget last evicted a real token."""
        self.first_keys: list[list[Tensor] | None] = [None] * len(key)
        """For each row whose keys a budget has moved: each layer's first ones, in float32."""
        self.has_bias = False
        self._window_floor = 0
        self._awaits_crop = False
        self._step: Any = None
        self._shape = 0, 0
        """The batch size and the number of new tokens, in the latest call."""
        self._unstored: dict[int, tuple[Tensor, Tensor] | None] = {}
        """The layers that the open step lacks, each with its K and V once those have come."""
        self._slots: Slots | None = None

    def __getstate__(self) -> dict[str, Any]:
        self.finish_step()
        return {**vars(self), "_slots": None}

    def _new_pages(self) -> KVCache:
        heads, key_dim, value_dim, dtype, _ = self.form
        return self.bridge.be.create_cache(
            len(self.rows),
            heads,
            MAX_POSITION,
            key_dim,
            dtype=str(dtype).removeprefix("torch."),
            value_dim=value_dim,
            num_layers=len(self.seen),
            codec=self._codec,
        )

    def add(self, layer: int, key: Tensor, value: Tensor, records_past: bool) -> None:
        """key is `[B, H, T, D]`. With `records_past`, a window keeps what a `crop` could need."""
        batch, heads, tokens, dim = key.shape
        if (heads, dim, value.shape[3], value.dtype, key.device) != self.form:
            raise ArgumentError(
                f"a layer gave keys {tuple(key.shape)} and {value.dtype} values on {key.device}, "
                "unlike those that the cache holds for its kind of layer; use a new cache"
            )
        is_in_step = self._unstored.get(layer, ()) is None
        start = self.end - self._shape[1] if is_in_step else self.end
        if self.seen[layer] != start or (is_in_step and (batch, tokens) != self._shape):
            raise ArgumentError(
                "the cache's layers have been given different tokens, as after a call that failed "
                f"partway; crop it to {min(self.seen)} tokens, or reset it"
            )
        if not is_in_step:
            self._open_step(batch, tokens, records_past)
        self._unstored[layer] = key, value
        self.seen[layer] = self.end

    def _open_step(self, batch: int, tokens: int, records_past: bool) -> None:
        if batch != len(self.rows):
            raise ArgumentError(f"the batch has {batch} rows, but the cache has {len(self.rows)}")
        self.finish_step()
        if self.pages.lengths.tolist() != list(map(len, self.rows)):
            raise ArgumentError("the cache was interrupted while its pages changed; reset it")
        if self.window is not None and not (records_past and self._awaits_crop):
            self._slide(self.window)
        step = self.bridge.be.cache_step(self.pages, tokens)
        new = np.zeros(tokens, TOKEN)
        new["column"], new["is_real"] = np.arange(self.end, self.end + tokens), True
        self.rows = [np.concatenate([row, new], dtype=TOKEN) for row in self.rows]
        self.end += tokens
        self._shape, self._slots, self._awaits_crop = (batch, tokens), None, records_past
        self._step, self._unstored = step.__enter__(), dict.fromkeys(range(len(self.seen)))

    def _slide(self, window: int) -> None:
        """The backend's own window would also drop the tokens that a later `crop` needs."""
        self._window_floor = max(self._window_floor, self.end - window + 1)
        if self.rows and (held := len(self.rows[0])) >= window - 1 + _SPARE_TOKENS:
            self.keep([np.arange(held - window + 1, held)] * len(self.rows))

    def attend(self, layer: int, query: Tensor, options: dict[str, Any]) -> Tensor | None:
        """query is `[B, Hq, L, D]`. The result is None if only a copy of the keys can serve it."""
        bridge, (batch, _, queries, _) = self.bridge, query.shape
        waiting = self._unstored.get(layer)
        is_step = waiting is not None and (batch, queries) == self._shape
        if not is_step:
            self.store(layer)
            if self._unstored:  # A step's tokens can be read again only after it has ended.
                return None
        if "mask" in options or "bias" in options:
            options = self._by_slot(options, (batch, queries) if is_step else None)
        if "sinks" in options:
            options["sinks"] = bridge.array(options["sinks"])
        if self.window is not None:
            options["window"] = self.window - 1, None
        if waiting is None or not is_step:
            q, attention = bridge.array(query), bridge.be.cache_attention
            return bridge.tensor(bridge.run(attention, q, self.pages, layer=layer, **options))
        out = bridge.tensor(self._step_attention(layer, query, *waiting, options))
        return out if batch == 1 else out[0].unflatten(1, (batch, queries)).transpose(0, 1)

    def _by_slot(self, options: dict[str, Any], packed: tuple[int, int] | None) -> dict[str, Any]:
        self.has_bias |= "bias" in options
        if self._slots is None:
            self._slots = Slots([row["column"] for row in self.rows], self.end, self.bridge)
            if self.has_budget and "mask" in options:
                is_real = self._slots.seen_by_last_query(options["mask"])
                for row, own in zip(self.rows, is_real, strict=True):
                    row["is_real"] = own[: len(row)]
        return self._slots.options(options, packed)

    def _step_attention(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> Any:
        if self._shape[0] != 1:
            q, k, v = (x.transpose(0, 1).flatten(1, 2)[None] for x in (q, k, v))
        array, step = self.bridge.array, self._step
        out = self.bridge.run(step.attention, array(q), array(k), array(v), layer=layer, **options)
        del self._unstored[layer]
        if not self._unstored:
            self._step = None
            step.__exit__(None, None, None)
        return out

    def store(self, layer: int) -> None:
        """Store the K and V that are waiting, with an attention that sees no key."""
        if (waiting := self._unstored.get(layer)) is not None:
            self._step_attention(layer, waiting[0], *waiting, {"kv_lengths": 0})

    def finish_step(self) -> None:
        """A layer that the call left out gets zeros, and `add` refuses it until a `crop`."""
        (batch, tokens), (heads, key_dim, value_dim, dtype, device) = self._shape, self.form
        for layer in list(self._unstored):
            if self._unstored[layer] is None:
                k = torch.zeros(batch, heads, tokens, key_dim, dtype=dtype, device=device)
                self._unstored[layer] = k, k.new_zeros(batch, heads, tokens, value_dim)
            self.store(layer)

    def copies(self, layer: int, new: tuple[Tensor, Tensor]) -> list[Tensor]:
        """All of a layer's K and V, where `new` is what the latest `add` gave it."""
        held = map(self.bridge.tensor, self.bridge.be.get_cache(self.pages, layer=layer))
        copies = [x.to(own.dtype) for x, own in zip(held, new, strict=True)]
        if self._unstored:  # Until the step ends, the pages are read as they were before it.
            copies = [torch.cat([x, own.detach()], 2) for x, own in zip(copies, new, strict=True)]
        self.store(layer)
        return copies

    def refuse_crop(self, column: int) -> None:
        if self.window and max(0, column - self.window + 1) < min(self._window_floor, column):
            raise ArgumentError(
                f"crop would go back to {column} tokens, but a window has dropped those before "
                f"{self._window_floor}; call activate_past_recording() before the calls that you "
                "may undo, or copy.deepcopy the cache"
            )
        if 0 < column < self.evicted_at:
            raise ArgumentError(
                f"crop would go back to {column} tokens, but the budget evicted older ones to "
                f"make room for those up to {self.evicted_at}; call activate_past_recording() "
                "before the call that you may undo, or copy.deepcopy the cache"
            )

    def crop(self, layer: int, column: int) -> None:
        """transformers crops a layer at a time, and the pages follow when no layer is further."""
        if column < self.seen[layer]:
            self.refuse_crop(column)
        self.finish_step()
        self.seen[layer], self._awaits_crop = column, False
        if (end := max(self.seen)) == self.end:
            return
        rows = [row[: row["column"].searchsorted(end)] for row in self.rows]
        held = zip(self.pages.positions, rows, strict=True)
        ends = [positions[len(row) - 1] + 1 if len(row) else 0 for positions, row in held]
        self.bridge.be.truncate_cache(self.pages, np.array(ends, np.int64))
        self.rows, self.end, self._slots = rows, end, None
        if end == 0:
            self.first_keys = [None] * len(rows)
        self._window_floor, self.evicted_at = (
            min(self._window_floor, end),
            min(self.evicted_at, end),
        )

    def reorder(self, order: NDArray[np.integer]) -> None:
        self.finish_step()
        self.bridge.be.reorder_cache(self.pages, order)
        self.rows, self._slots = [self.rows[index] for index in order.tolist()], None
        self.first_keys = [self.first_keys[index] for index in order.tolist()]

    def keep(self, kept: list[NDArray[np.intp]]) -> None:
        """Evict all but these slots of each row."""
        self.finish_step()
        be, positions = self.bridge.be, self.pages.positions
        # `evict_cache` leaves all rows equally long, so the choice goes in as entropies of 0 and 1.
        firsts = positions[:, 0].clip(min=0)
        stays = np.zeros((len(kept), (self.pages.next_positions - firsts).max()), np.float32)
        for row, slots in enumerate(kept):
            stays[row, positions[row, slots] - firsts[row]] = 1
        be.set_cache_entropy(self.pages, stays, firsts)
        self.bridge.run(be.evict_by_entropy, self.pages, 0.5, 0, keep_first=0, keep_recent=0)
        self.rows = [row[slots] for row, slots in zip(self.rows, kept, strict=True)]
        self._slots = None

    def rewrite_keys(self, changed: Callable[[int, Tensor], Tensor]) -> None:
        """`changed(layer, keys)` maps `[B, H, held, D]`. New pages take the result."""
        self.finish_step()
        bridge, pages, lengths = self.bridge, self._new_pages(), self.pages.lengths

        def packed(x: Tensor) -> Any:
            rows = zip(x, lengths.tolist(), strict=True)
            return bridge.array(torch.cat([row[:, :length] for row, length in rows], 1)[None])

        with bridge.be.cache_step(pages, lengths) as step:
            for layer in range(len(self.seen)):
                k, v = map(bridge.tensor, bridge.be.get_cache(self.pages, layer=layer))
                k = packed(changed(layer, k))
                bridge.run(step.attention, k, k, packed(v), layer=layer, kv_lengths=0)
        self.pages = pages
