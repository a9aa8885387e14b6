"""One layer's keys and values on our pages."""

from typing import Any, NoReturn, cast

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCompressedLayer, DynamicLayer, LinearAttentionLayer

from ..backend_api import ArgumentError, ArgumentTypeError, KVCache
from ..backend_api.checks.arrays import MAX_POSITION
from ..runtime.cache.state import Cache
from ..torch.bridge import Underivable, bridge_for
from .held import Held
from .range_mask import RangeMask, for_attention
from .ranges import Ranges

_NO_GRADIENT = "no gradient flows through a PagedCache; train without one"
_NOT_A_TENSOR = (
    "the keys and values of a PagedCache's layer were used as tensors, but they lie in pages; "
    "use transformers' own cache"
)
BUDGET_NEEDS_PAGES = (
    "budget needs a model that hands its cached keys straight to attention, "
    "and this one computes on them first"
)


def _last_query_sees(mask: Ranges | Tensor) -> Tensor:
    """Bool `[B, H, S]`, from any form of mask."""
    row = (mask.dense(-1) if isinstance(mask, Ranges) else mask)[:, :, -1]
    return row > torch.finfo(row.dtype).min if row.is_floating_point() else row


class _NotATensorError(ArgumentTypeError, AttributeError):
    pass


class _NoTensor:
    """Stands where some models look for a layer's K or V. An edit of a copy would be lost."""

    def _refuse(self, *args: Any) -> NoReturn:
        raise _NotATensorError(_NOT_A_TENSOR)

    __getattr__ = __getitem__ = __mul__ = __rmul__ = __truediv__ = __add__ = __matmul__ = _refuse

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentTypeError(_NOT_A_TENSOR)


class PagedLayer(DynamicLayer):  # type: ignore[misc]
    """Holds padding too, so a token's position is its column in transformers' masks."""

    supports_early_init = False

    def __init__(self, codec: str | None, sliding_window: int | None = None) -> None:
        super().__init__()
        self.codec, self.sliding_window = codec, sliding_window
        self.is_sliding = sliding_window is not None
        self.seen = 0
        self.record_past = False
        """While it is set, a window drops nothing that the next `crop` could need."""
        self._awaits_crop = False
        self.has_budget = False
        self.visible: Tensor | None = None
        """`[B, held]`, under a budget: the last query's mask, which tells tokens from padding."""

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.bridge = bridge_for(key_states.device)
        batch, heads, _, dim = key_states.shape
        self.pages: KVCache = self.bridge.be.create_cache(
            batch,
            heads,
            MAX_POSITION,
            dim,
            dtype=str(value_states.dtype).removeprefix("torch."),
            value_dim=value_states.shape[3],
            window_size=self.sliding_window,
            codec=self.codec,
        )
        self.keys: _NoTensor | None = _NoTensor()
        self.values: _NoTensor | None = _NoTensor()
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        bridge, pages = self.bridge, cast(Cache, self.pages)
        if self.record_past and self._awaits_crop:
            pages.window_size = None
        try:
            k, v = bridge.array(key_states), bridge.array(value_states)
            bridge.run(bridge.be.update_cache, pages, k, v)
        finally:
            pages.window_size = self.sliding_window
        self._awaits_crop = self.record_past
        tokens = key_states.shape[2]
        columns, _ = self.get_mask_sizes(tokens)
        self.seen += tokens
        return _OurPages(self, columns, (key_states, value_states)).stand_ins()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        window = self.sliding_window
        first = 0 if window is None else max(self.seen - window + 1, 0)
        return self.seen + query_length - first, first

    def get_seq_length(self) -> int:
        """The tokens seen, and not those held: transformers takes the next position from it."""
        return self.seen

    def activate_past_recording(self, **options: Any) -> None:
        self.record_past = True

    def reset(self) -> None:
        if self.is_initialized:
            del self.pages
        self.keys = self.values = None
        self.is_initialized, self.seen, self.visible = False, 0, None

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ArgumentError(f"crop was given {tokens_to_remove}; give minus the tokens to drop")
        if self.is_initialized:
            position = max(0, self.seen + int(tokens_to_remove))
            self.bridge.be.truncate_cache(self.pages, position)
            self.seen, self._awaits_crop = position, False
            if self.visible is not None:
                self.visible = self.visible[:, : self.bridge.be.cache_length(self.pages)]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.is_initialized:
            rows = torch.as_tensor(beam_idx).cpu()
            self.bridge.be.reorder_cache(self.pages, rows.numpy())
            if self.visible is not None and len(self.visible) > 1:
                self.visible = self.visible[rows]

    def batch_select_indices(self, indices: Any) -> None:
        if self.is_initialized:
            rows = torch.arange(len(self.pages.lengths))
            self.reorder_cache(rows[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.batch_select_indices(np.arange(len(self.pages.lengths)).repeat(repeats))


class PagedHybridLayer(LinearAttentionLayer, PagedLayer):  # type: ignore[misc]
    """Attention beside a convolution or a recurrence, whose state stays transformers' own."""

    is_compileable = False
    get_seq_length = PagedLayer.get_seq_length

    def __init__(self, codec: str | None, sliding_window: int | None = None, **state: Any) -> None:
        PagedLayer.__init__(self, codec, sliding_window)
        LinearAttentionLayer.__init__(self, **state)

    def lazy_initialization(self, *keys_and_values: Tensor, **states: Any) -> None:
        if states:
            LinearAttentionLayer.lazy_initialization(self, **states)
        else:
            PagedLayer.lazy_initialization(self, *keys_and_values)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        PagedLayer.reset(self)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        PagedLayer.crop(self, tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        PagedLayer.reorder_cache(self, beam_idx)


class PagedIndexedLayer(DynamicCompressedLayer, PagedLayer):  # type: ignore[misc]
    """Attention beside an indexer that picks its keys, whose state stays transformers' own."""

    # transformers' own would select the indexer's rows, and then call `reorder_cache` on both.
    batch_select_indices = PagedLayer.batch_select_indices
    batch_repeat_interleave = PagedLayer.batch_repeat_interleave


class _OurPages(Held):
    """A mask for this update has `columns` keys, the last of which is the latest token."""

    def __init__(self, layer: PagedLayer, columns: int, sources: tuple[Tensor, Tensor]) -> None:
        self._layer, self._columns, self._sources, self._seen = layer, columns, sources, layer.seen

    def copied(self) -> tuple[Tensor, Tensor]:
        layer = self._current_layer()
        if layer.has_budget:  # The model's masks would still have columns for the evicted tokens.
            raise ArgumentError(BUDGET_NEEDS_PAGES)
        k, v = (
            self._underivable(layer.bridge.tensor(x)[:, :, -self._columns :].to(source.dtype))
            for x, source in zip(layer.bridge.be.get_cache(layer.pages), self._sources, strict=True)
        )
        return k, v

    def attend(self, query: Tensor, options: dict[str, Any]) -> Tensor:
        layer = self._current_layer()
        bridge, bias, sinks = layer.bridge, options.get("bias"), options.get("sinks")
        mask = options.pop("mask", None)
        if isinstance(mask, RangeMask):
            mask = for_attention(mask, query.shape[2], self._columns)
        if layer.is_sliding:
            self._refuse_beyond_window(query.shape[2], mask)
        if layer.has_budget:
            seen = None if mask is None else _last_query_sees(mask)[:, :1, None]
            layer.visible = None if seen is None else self._by_slot(seen)[:, 0, 0].clone()
        if isinstance(mask, Ranges):
            sides = (self._slots_before(side) for side in (mask.starts, mask.stops))
            options["key_range"], mask = tuple(map(bridge.integers, sides)), mask.is_real
        if mask is not None:
            options["mask"] = bridge.array(self._by_slot(mask))
        if bias is not None:
            options["bias"] = bridge.array(self._by_slot(bias))
        if sinks is not None:
            options["sinks"] = bridge.array(sinks)
        q = bridge.array(query)
        out = bridge.tensor(bridge.run(bridge.be.cache_attention, q, layer.pages, **options))
        return self._underivable(out, query, bias, sinks) if torch.is_grad_enabled() else out

    def _current_layer(self) -> PagedLayer:
        if self._layer.seen != self._seen:
            raise ArgumentError(
                "keys from a PagedCache's update were used after the layer changed again; "
                "use transformers' own cache"
            )
        return self._layer

    def _underivable(self, x: Tensor, *inputs: Tensor | None) -> Tensor:
        return Underivable.apply(_NO_GRADIENT, lambda *_: x, *inputs, *self._sources)

    def _refuse_beyond_window(self, queries: int, mask: Ranges | Tensor | None) -> None:
        """transformers' cache shows such a model more keys in a long call than in single steps."""
        window = self._layer.sliding_window
        if window is None or self._seen <= window or queries == 1:
            return
        if mask is None or _last_query_sees(mask)[..., :-window].any():
            raise ArgumentError(
                f"the model's config has a sliding window of {window} tokens, but its mask shows "
                "keys beyond it, which a PagedCache drops; use transformers' own cache"
            )

    def _columns_of_slots(self, columns: int, device: torch.device) -> Tensor:
        """`[B, held]`. Negative ones were kept for a `crop`, and the pages' window hides them."""
        return torch.from_numpy(self._layer.pages.positions - (self._seen - columns)).to(device)

    def _by_slot(self, x: Tensor) -> Tensor:
        """A mask or bias whose columns end at the latest position, as one over the held slots."""
        if x.shape[-1] == self._layer.bridge.be.cache_length(self._layer.pages):
            return x
        columns = self._columns_of_slots(x.shape[-1], x.device).clamp(min=0)
        return torch.take_along_dim(x, columns[:, None, None, :], 3)

    def _slots_before(self, columns: Tensor) -> Tensor:
        if self._columns == self._layer.bridge.be.cache_length(self._layer.pages):
            return columns
        held = self._columns_of_slots(self._columns, columns.device)
        return torch.searchsorted(held, columns.expand(len(held), -1).contiguous())
