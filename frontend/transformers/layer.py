"""What transformers sees as one layer of a `PagedCache`."""

from collections.abc import Hashable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCompressedLayer, DynamicLayer, LinearAttentionLayer

from ..backend_api import ArgumentError, ArgumentTypeError
from ..torch.bridge import Underivable
from .group import LayerGroup
from .held import Held
from .range_mask import RangeMask, for_attention
from .ranges import Ranges
from .slots import last_query_sees

_NO_GRADIENT = "no gradient flows through a PagedCache; train without one"
_NOT_A_TENSOR = (
    "the keys and values of a PagedCache's layer were used as tensors, but they lie in pages; "
    "use transformers' own cache"
)
BUDGET_NEEDS_PAGES = (
    "budget needs a model that hands its cached keys straight to attention, "
    "and this one computes on them first"
)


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
    """The layers of one `kind` form a group, when the first of them shows the sizes of its keys."""

    supports_early_init = False

    def __init__(self, kind: Hashable, sliding_window: int | None = None) -> None:
        super().__init__()
        self.kind, self.sliding_window = (kind, sliding_window), sliding_window
        self.is_sliding = sliding_window is not None
        self.record_past = False
        """While it is set, a window drops nothing that the next `crop` could need."""
        self.group: LayerGroup | None = None
        self.index = 0
        """Which of its group's layers it is."""

    def join(self, group: LayerGroup, index: int) -> None:
        self.group, self.index, self.is_initialized = group, index, True
        self.keys: _NoTensor | None = _NoTensor()
        self.values: _NoTensor | None = _NoTensor()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.group is None:
            raise ArgumentError("a PagedCache's layers are filled only through its own update")
        self.group.add(self.index, key_states, value_states, self.record_past)
        return _OurPages(self.group, self.index, key_states, value_states).stand_ins()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        window, seen = self.sliding_window, self.get_seq_length()
        first = 0 if window is None else max(seen - window + 1, 0)
        return seen + query_length - first, first

    def get_seq_length(self) -> int:
        """The tokens seen, and not those held: transformers takes the next position from it."""
        return 0 if self.group is None else self.group.seen[self.index]

    def activate_past_recording(self, **options: Any) -> None:
        self.record_past = True

    def reset(self) -> None:
        self.group = self.keys = self.values = None
        self.is_initialized = False

    def crop(self, tokens_to_remove: int) -> None:
        column = cropped_length(self.get_seq_length(), tokens_to_remove)
        if self.group is not None:
            self.group.crop(self.index, column)

    # transformers reorders every layer in turn, and a group's first layer does it for them all.
    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.group is not None and self.index == 0:
            self.group.reorder(self.group.bridge.integers(torch.as_tensor(beam_idx).cpu()))


def cropped_length(seen: int, tokens_to_remove: int) -> int:
    if tokens_to_remove > 0:
        raise ArgumentError(f"crop was given {tokens_to_remove}; give minus the tokens to drop")
    return max(0, seen + int(tokens_to_remove))


class PagedHybridLayer(LinearAttentionLayer, PagedLayer):  # type: ignore[misc]
    """Attention beside a convolution or a recurrence, whose state stays transformers' own."""

    is_compileable = False
    get_seq_length = PagedLayer.get_seq_length

    def __init__(self, kind: Hashable, sliding_window: int | None = None, **state: Any) -> None:
        PagedLayer.__init__(self, kind, sliding_window)
        LinearAttentionLayer.__init__(self, **state)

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


class _OurPages(Held):
    """A layer's keys and values, up to the `key` and `value` that an update has just given it."""

    def __init__(self, group: LayerGroup, layer: int, key: Tensor, value: Tensor) -> None:
        self._group, self._layer, self._new, self._seen = group, layer, (key, value), group.end

    def copied(self) -> tuple[Tensor, Tensor]:
        group = self._current_group()
        if group.has_budget:  # The model's masks would still have columns for the evicted tokens.
            raise ArgumentError(BUDGET_NEEDS_PAGES)
        copies = group.copies(self._layer, self._new)
        k, v = (self._underivable(x[:, :, -self._columns() :]) for x in copies)
        return k, v

    def attend(self, query: Tensor, options: dict[str, Any]) -> Tensor | None:
        group, queries = self._current_group(), query.shape[2]
        if isinstance(options.get("mask"), RangeMask):
            options["mask"] = for_attention(options["mask"], queries, self._columns())
        if group.window is not None and self._seen > group.window and queries > 1:
            _refuse_beyond_window(group.window, options.get("mask"))
        inputs = query, options.get("bias"), options.get("sinks")
        out = group.attend(self._layer, query, options)
        if out is None or not torch.is_grad_enabled():
            return out
        return self._underivable(out, *inputs)

    def _columns(self) -> int:
        """How many keys a mask for this update has. The last of them is the latest token."""
        window, tokens = self._group.window, self._new[0].shape[2]
        return self._seen if window is None else min(self._seen, window - 1 + tokens)

    def _current_group(self) -> LayerGroup:
        if self._group.end != self._seen:
            raise ArgumentError(
                "keys from a PagedCache's update were used after the layer changed again; "
                "use transformers' own cache"
            )
        return self._group

    def _underivable(self, x: Tensor, *inputs: Tensor | None) -> Tensor:
        return Underivable.apply(_NO_GRADIENT, lambda *_: x, *inputs, *self._new)


def _refuse_beyond_window(window: int, mask: Ranges | Tensor | None) -> None:
    """transformers' cache shows such a model more keys in a long call than in single steps."""
    if isinstance(mask, Ranges):
        reaches_beyond = (
            mask.starts[:, -1] < mask.stops[:, -1].clamp(max=mask.keys - window)
        ).any()
    else:
        reaches_beyond = mask is None or last_query_sees(mask)[..., :-window].any()
    if reaches_beyond:
        raise ArgumentError(
            f"the model's config has a sliding window of {window} tokens, but its mask shows "
            "keys beyond it, which a PagedCache drops; use transformers' own cache"
        )
