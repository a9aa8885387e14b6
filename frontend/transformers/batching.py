"""transformers' continuous batching, as in `generate_batch`, on our kernels.

It packs the requests' tokens into one row, and gives their bounds in place of a mask.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
)

from ..backend_api import ArgumentError
from ..torch.functional import attention_by_token
from .held import Held, StandIn, as_tensor, untouched


def allow_continuous_batching() -> None:
    """transformers admits a closed list of attentions, and copies their keys out of its pages."""
    their_switch = ContinuousBatchingManager.switch_to_cb_friendly_attn
    their_update = PagedAttentionCache.update

    @functools.wraps(their_switch)
    def switch(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != "anyattn":
            their_switch(manager, model, *args, **kwargs)
        elif not model._supports_flash_attn:  # That flag says that a model can do without a mask.
            raise ArgumentError(
                f"{model.config.model_type} models need a dense mask, which continuous batching "
                'doesn\'t make for "anyattn"; load this one with sdpa or eager'
            )

    @functools.wraps(their_update)
    def update(
        cache: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: Any
    ) -> Any:
        if cache.config._attn_implementation != "anyattn":
            return their_update(cache, key_states, value_states, layer_idx, kwargs)
        allocator, reads = cache.layer_to_allocator[layer_idx], kwargs["read_index"]
        kwargs["anyattn_window"] = getattr(allocator, "sliding_window", None)
        slots = reads[allocator.index]
        if not allocator.supports_block_table or not slots.numel():
            return their_update(cache, key_states, value_states, layer_idx, kwargs)
        kwargs["read_index"] = [x[:0] for x in reads]  # With nothing to read, it only writes.
        their_update(cache, key_states, value_states, layer_idx, kwargs)
        kwargs["read_index"] = reads
        keys, values = allocator.get_cache_for_block_table(layer_idx)
        return _TheirPages(keys, values, slots).stand_ins()

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch
    PagedAttentionCache.update = update


class _TheirPages(Held):
    """The pages are `[pages, page_size, H, D]`, and `slots` lists each request's in turn."""

    def __init__(self, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        self._pages, self._slots = (keys, values), slots

    def copied(self) -> tuple[Tensor, Tensor]:
        k, v = (x.flatten(0, 1)[self._slots].transpose(0, 1)[None] for x in self._pages)
        return k, v

    def attend(self, query: Tensor, options: dict[str, Any]) -> Tensor:
        bounds, page_size = options.pop("cu_seqlens_k"), self._pages[0].shape[1]
        lengths = bounds.diff()
        firsts = torch.arange(0, int(lengths.max()), page_size, device=bounds.device)
        # Entries past a request's last page are never read, so any slot will do for them.
        where = (bounds[:-1, None] + firsts).clamp(max=len(self._slots) - 1)
        k, v = (x.transpose(1, 2) for x in self._pages)
        table = self._slots[where] // page_size
        return attention_by_token(query, k, v, block_table=table, kv_lengths=lengths, **options)


def attend_to_requests(
    query: Tensor,
    key: Tensor | StandIn,
    value: Tensor | StandIn,
    options: dict[str, Any],
    batch: dict[str, Any],
) -> Tensor:
    """`batch` has the keywords that the model passed on, as the cache's `update` left them."""
    if "anyattn_window" not in batch:
        raise ArgumentError(
            "a layer of the model doesn't store its keys in continuous batching's cache; "
            "use generate"
        )
    if (window := batch["anyattn_window"]) is not None:
        options["window"] = window - 1, 0
    options |= {
        "causal": True,
        "cu_seqlens_q": batch["cu_seq_lens_q"],
        "cu_seqlens_k": batch["cu_seq_lens_k"],
    }
    if (held := untouched(key, value)) is not None:
        return held.attend(query, options)
    return attention_by_token(query, as_tensor(key), as_tensor(value), **options)
