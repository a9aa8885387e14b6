"""One layer's keys and values on our pages."""

import copy
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from ..backend_api import ArgumentError, ArgumentTypeError, KVCache
from ..backend_api.checks.arrays import MAX_POSITION
from ..torch.bridge import Bridge, Underivable

_NO_GRADIENT = "no gradient flows through a PagedCache; train without one"
_NOT_A_TENSOR = (
    "a PagedCache's keys and values were used as tensors; it needs "
    'attn_implementation="anyattn", and a model that hands them straight to attention'
)


def is_visible(mask: Tensor) -> Tensor:
    """A bool mask, from a bool or an additive one."""
    return mask > torch.finfo(mask.dtype).min if mask.is_floating_point() else mask


class NoTensor:
    """Stands where a model expects K or V, and says so when it is used as a tensor."""

    def _refuse(self, *args: Any) -> NoReturn:
        raise _NotATensorError(_NOT_A_TENSOR)

    __getattr__ = __getitem__ = __mul__ = __rmul__ = __truediv__ = __add__ = __matmul__ = _refuse

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentTypeError(_NOT_A_TENSOR)


class HeldTokens(NoTensor):
    """What `update` returns in place of K and V, so that our attention reads the pages in place."""

    def __init__(self, layer: "PagedLayer") -> None:
        self.layer = layer


class _NotATensorError(ArgumentTypeError, AttributeError):
    pass


class PagedLayer(CacheLayerMixin):  # type: ignore[misc]
    """Holds padding too, so a token's position is its column in transformers' masks."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, codec: str | None, window: int | None) -> None:
        super().__init__()
        self.codec, self.window, self.is_sliding = codec, window, window is not None
        self.sliding_window = window
        """The model's, which stays when the pages stop applying `window`."""
        self.seen = 0
        self.visible: Tensor | None = None
        """`[B, held]`: the last query's mask, which tells tokens from padding."""

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.bridge = Bridge(key_states.device)
        be, (batch, heads, _, dim) = self.bridge.be, key_states.shape
        self.pages: KVCache = be.create_cache(
            batch,
            heads,
            MAX_POSITION,
            dim,
            dtype=str(value_states.dtype).removeprefix("torch."),
            value_dim=value_states.shape[3],
            window_size=self.window,
        )
        if self.codec is not None:
            getattr(be, f"quantize_cache_{self.codec}")(self.pages)
        # Some models look here, and should learn that there are no tensors to see.
        self.keys: NoTensor | None = NoTensor()
        self.values: NoTensor | None = NoTensor()
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        bridge = self.bridge
        bridge.be.update_cache(self.pages, bridge.array(key_states), bridge.array(value_states))
        self.seen += key_states.shape[2]
        self._tracked = [x for x in (key_states, value_states) if x.requires_grad]
        held = HeldTokens(self)
        return held, held

    def attend(
        self,
        query: Tensor,
        mask: Tensor | None,
        bias: Tensor | None,
        sinks: Tensor | None,
        options: dict[str, Any],
    ) -> Tensor:
        self._refuse_beyond_window(query.shape[2], mask)
        bridge, (mask, bias) = self.bridge, (self._by_slot(x) for x in (mask, bias))
        self.visible = None if mask is None else is_visible(mask[:, 0, -1]).clone()
        arrays = {"mask": mask, "bias": bias, "sinks": sinks}
        options = options | {name: bridge.array(x) for name, x in arrays.items()}
        out = bridge.tensor(bridge.be.cache_attention(bridge.array(query), self.pages, **options))
        tracked, self._tracked = self._tracked, []
        if torch.is_grad_enabled():
            out = Underivable.apply(_NO_GRADIENT, lambda *_: out, query, bias, sinks, *tracked)
        return out

    def _refuse_beyond_window(self, queries: int, mask: Tensor | None) -> None:
        """transformers' cache shows such a model more keys in a long call than in single steps."""
        window = self.sliding_window
        if window is None or self.seen <= window or (queries == 1 and self.window is not None):
            return
        if mask is None or is_visible(mask[..., -1, :-window]).any():
            raise ArgumentError(
                f"the model's config has a sliding window of {window} tokens, but its mask shows "
                "keys beyond it, which a PagedCache drops; use transformers' own cache"
            )

    def _by_slot(self, x: Tensor | None) -> Tensor | None:
        """A mask or bias whose columns end at the latest position, as one over the held slots."""
        if x is None or x.shape[-1] == self.bridge.be.cache_length(self.pages):
            return x
        columns = torch.from_numpy(self.pages.positions - (self.seen - x.shape[-1])).to(x.device)
        return torch.take_along_dim(x, columns[:, None, None, :], 3)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = 0 if self.window is None else max(self.seen - self.window + 1, 0)
        return self.seen + query_length - first, first

    def get_seq_length(self) -> int:
        """The tokens seen, and not those held: transformers takes the next position from it."""
        return self.seen

    def get_max_length(self) -> int:
        return -1

    def activate_past_recording(self, **options: Any) -> None:
        """Cropping may then go back any distance, so the mask alone applies the window."""
        if not self.is_initialized:
            self.window = None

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
            self.seen = position
            if self.visible is not None:
                self.visible = self.visible[:, : self.bridge.be.cache_length(self.pages)]

    def reorder_cache(self, beam_idx: Any) -> None:
        if self.is_initialized:
            rows = torch.arange(len(self.pages.lengths))[torch.as_tensor(beam_idx).cpu()]
            self.bridge.be.reorder_cache(self.pages, rows.numpy())
            if self.visible is not None and len(self.visible) > 1:
                self.visible = self.visible[rows]

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.reorder_cache(np.arange(len(self.pages.lengths)).repeat(repeats))

    def __deepcopy__(self, memo: Any) -> Self:
        twin = copy.copy(self)
        if self.is_initialized:
            twin.pages = self.bridge.be.clone_cache(self.pages)
        return twin
