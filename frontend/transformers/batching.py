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
        requests = kwargs["anyattn_requests"] = _requests(cache, allocator, kwargs)
        slots = reads[allocator.index]
        if not allocator.supports_block_table or not slots.numel():
            return their_update(cache, key_states, value_states, layer_idx, kwargs)
        kwargs["read_index"] = [x[:0] for x in reads]  # With nothing to read, it only writes.
        their_update(cache, key_states, value_states, layer_idx, kwargs)
        kwargs["read_index"] = reads
        keys, values = allocator.get_cache_for_block_table(layer_idx)
        return _TheirPages(keys, values, slots, requests).stand_ins()

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch
    PagedAttentionCache.update = update


class _Requests:
    """Where the requests of one call of the model lie, in all the layers of one kind.

    A backend needs these on the host, and each copy from a GPU waits for the work before it.
    """

    def __init__(self, allocator: Any, batch: dict[str, Any]) -> None:
        self.window: int | None = getattr(allocator, "sliding_window", None)
        self.query_bounds: Tensor = batch["cu_seq_lens_q"].cpu()
        self.key_bounds: Tensor = batch["cu_seq_lens_k"][allocator.layer_type].cpu()
        self._pages: dict[str, Tensor] | None = None

    def pages(self, slots: Tensor, page_size: int) -> dict[str, Tensor]:
        """The options that say where each request's keys lie."""
        if self._pages is None:
            lengths = self.key_bounds.diff()
            firsts = torch.arange(0, int(lengths.max()), page_size, device="cpu")
            # Entries past a request's last page are never read, so any slot will do for them.
            where = (self.key_bounds[:-1, None] + firsts).clamp(max=len(slots) - 1)
            self._pages = {"block_table": slots[where].cpu() // page_size, "kv_lengths": lengths}
        return self._pages


def _requests(cache: Any, allocator: Any, batch: dict[str, Any]) -> _Requests:
    # transformers refills its tensors in place, but makes this list anew for each call.
    call = batch["read_index"]
    latest: tuple[Any, dict[int, _Requests]] = getattr(cache, "_anyattn_requests", (None, {}))
    by_kind = latest[1] if latest[0] is call else {}
    if allocator.index not in by_kind:
        by_kind[allocator.index] = _Requests(allocator, batch)
        cache._anyattn_requests = call, by_kind
    return by_kind[allocator.index]


class _TheirPages(Held):
    """The pages are `[pages, page_size, H, D]`, and `slots` lists each request's in turn."""

    def __init__(self, keys: Tensor, values: Tensor, slots: Tensor, requests: _Requests) -> None:
        self._pages, self._slots, self._requests = (keys, values), slots, requests

    def copied(self) -> tuple[Tensor, Tensor]:
        k, v = (x.flatten(0, 1)[self._slots].transpose(0, 1)[None] for x in self._pages)
        return k, v

    def attend(self, query: Tensor, options: dict[str, Any]) -> Tensor:
        k, v = (x.transpose(1, 2) for x in self._pages)
        pages = self._requests.pages(self._slots, k.shape[2])
        return attention_by_token(query, k, v, **pages, **options)


def attend_to_requests(
    query: Tensor,
    key: Tensor | StandIn,
    value: Tensor | StandIn,
    options: dict[str, Any],
    batch: dict[str, Any],
) -> Tensor:
    """`batch` has the keywords that the model passed on, as the cache's `update` left them."""
    if (requests := batch.get("anyattn_requests")) is None:
        raise ArgumentError(
            "a layer of the model doesn't store its keys in continuous batching's cache; "
            "use generate"
        )
    if requests.window is not None:
        options["window"] = requests.window - 1, 0
    options |= {"causal": True, "cu_seqlens_q": requests.query_bounds}
    if (held := untouched(key, value)) is not None:
        return held.attend(query, options)
    k, v = as_tensor(key), as_tensor(value)
    return attention_by_token(query, k, v, cu_seqlens_k=requests.key_bounds, **options)
