"""Models whose indexer picks each query's keys, as DeepSeek-V3.2's does."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .held import Held, Lazy, StandIn


class _PickedKeys(Lazy):
    """The mask that `indices` stand for. It is made only for a model that looks at it."""

    def __init__(self, indices: Tensor, keys: int, dense: Callable[[], Tensor]) -> None:
        self.indices, self.keys, self._dense = indices, keys, dense

    def copied(self) -> tuple[Tensor]:
        return (self._dense(),)


def lazy_mask(
    theirs: Callable[..., Any], config: Any, topk_indices: Tensor, query_states: Any, kv_length: int
) -> Any:
    dense = functools.partial(theirs, config, topk_indices, query_states, kv_length)
    is_ours = config._attn_implementation == "anyattn"
    if not is_ours or topk_indices.ndim != 3 or torch.compiler.is_compiling():
        return dense()
    return StandIn(_PickedKeys(topk_indices, kv_length, dense), 0)


def mask_option(mask: StandIn, held: Held | None) -> dict[str, Tensor]:
    """The option of attention for what `lazy_mask` gave."""
    picked = mask.held
    if isinstance(picked, _PickedKeys) and picked.tensors is None:
        # Where no key is left out, tiles are faster than a gather for each query.
        is_sparse = picked.keys > picked.indices.shape[2]
        if is_sparse if held is None else held.takes_indices and (is_sparse or held.is_packed):
            return {"key_indices": picked.indices[:, None]}
    return {"mask": mask.tensor()}


def by_column(keys: Tensor, counts: Tensor) -> Tensor:
    """A call's indexer keys `[B, T, D]` have their padding taken out. This puts it back.

    `counts` `[B, S + 1]` is transformers' count of the real tokens before each column.
    """
    counts = counts[:, -keys.shape[1] - 1 :]
    return keys.take_along_dim((counts[:, 1:] - counts[:, :1] - 1).clamp(min=0)[..., None], 1)


def without_padding(keys: Tensor, counts: Tensor) -> Tensor:
    """The reverse, for all the held keys. The indexer never picks what follows a row's last."""
    wanted = torch.arange(1, keys.shape[1] + 1, device=keys.device).expand(len(keys), -1)
    columns = torch.searchsorted(counts[:, 1:].contiguous(), wanted.contiguous())
    return keys.take_along_dim(columns.clamp(max=keys.shape[1] - 1)[..., None], 1)


class _OneRequest:
    """The cache that an indexer is given for one request of a packed call."""

    new: Tensor

    def __init__(self, held: Tensor) -> None:
        self._held = held

    def update_compressed_states(self, states: Tensor, *others: Any) -> Tensor:
        self.new = states
        return torch.cat([self._held.to(states), states], 1)


def for_each_request(theirs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An indexer scores all its keys at once, so in a packed call it runs once for each request."""
    signature = inspect.signature(theirs)

    @functools.wraps(theirs)
    def forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
        packed = next((x for x in (*args, *kwargs.values()) if hasattr(x, "indexer_keys")), None)
        if packed is None:
            return theirs(module, *args, **kwargs)
        bound, picked, new = signature.bind(module, *args, **kwargs), [], []
        given = dict(bound.arguments)
        for tokens, held in packed.indexer_keys(module.layer_idx):
            own = functools.partial(_tokens_of, tokens, packed.tokens)
            bound.arguments |= tree_map_only(Tensor, own, given)
            keys, cache = held.shape[1] + tokens.stop - tokens.start, _OneRequest(held)
            counts = torch.arange(keys + 1, device=given["attention_mask"].device)[None]
            bound.arguments |= {"attention_mask": counts, "cache": cache}
            picked.append(theirs(*bound.args, **bound.kwargs))
            new.append(cache.new)
        packed.store_indexer_keys(module.layer_idx, torch.cat(new, 1))
        return torch.cat(picked, 1)

    return forward


def _tokens_of(tokens: slice, total: int, x: Tensor) -> Tensor:
    return x[:, tokens] if x.shape[:2] == (1, total) else x
