"""The attention function that transformers calls."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ..backend_api import ArgumentError
from ..torch import attention
from ..torch.functional import attention_by_token
from .batching import attend_to_requests
from .held import StandIn, as_tensor, untouched
from .indexer import mask_option
from .range_mask import for_attention
from .ranges import Ranges


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | StandIn,
    value: Tensor | StandIn,
    attention_mask: Tensor | StandIn | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """query `[B, Hq, L, D]`; the output is `[B, L, Hq, Dv]`.

    As in eager attention, windows and keys picked by index come only through the mask.
    """
    if output_attentions:
        warnings.warn(
            'output_attentions gives no weights with "anyattn", which never forms them; '
            'call the model\'s set_attn_implementation("eager") first',
            stacklevel=2,
        )
    # Only the options that are set go in, since each costs time in every layer.
    options: dict[str, Any] = {"scale": scaling}
    if softcap is not None:
        options["softcap"] = softcap
    if position_bias is not None:
        options["bias"] = position_bias
    if (sinks := s_aux if sinks is None else sinks) is not None:
        options["sinks"] = sinks
    if dropout:
        options["dropout_p"] = dropout
    held = None
    if type(key) is StandIn and not dropout and (sinks is None or sinks.ndim != 4):
        held = untouched(key, value)
    causal, out = False, None
    if type(attention_mask) is StandIn:
        options |= mask_option(attention_mask, held)
    elif attention_mask is not None:
        options["mask"] = attention_mask
    else:
        if "indices" in others or "block_indices" in others:
            _refuse_picked_keys(others)
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)

    if "write_index" in others:
        out = attend_to_requests(query, key, value, options, others)
    elif held is not None:
        out = held.attend(query, {"causal": causal and query.shape[2] > 1, **options})
    if out is None:
        if type(key) is StandIn or type(value) is StandIn:
            key, value = as_tensor(key), as_tensor(value)
        out = _attend(query, key, value, options, causal, position_ids)
    return out.transpose(1, 2).contiguous(), None


def _refuse_picked_keys(others: dict[str, Any]) -> None:
    for name in ("indices", "block_indices"):
        if others.get(name) is not None:
            raise ArgumentError(
                f"the model picks keys by {name}, and gives no mask; load it with sdpa"
            )


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: dict[str, Any],
    causal: bool,
    position_ids: Tensor | None,
) -> Tensor:
    (batch, _, queries, _), (key_batch, _, keys, _) = query.shape, key.shape
    if causal and (first := _slot_of_first_query(queries, keys, position_ids)) is not None:
        options["causal"] = True
        if first + queries != keys:
            options["q_offset"] = first
    if "mask" in options:
        mask = options["mask"] = for_attention(options["mask"], queries, keys)
        if isinstance(mask, Ranges):
            options |= {"key_range": (mask.starts, mask.stops), "mask": mask.is_real}
    if batch == 1 and key_batch != 1:  # Learned queries serve a whole batch.
        query = query.expand(key_batch, -1, -1, -1)
    if "sinks" in options and options["sinks"].ndim == 4:
        # Each query has a sink of its own, which takes its share of the softmax afterwards.
        sinks = options.pop("sinks")
        out, lse = attention(query, key, value, return_lse=True, **options)
        return (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)
    return attention_by_token(query, key, value, **options)


def _slot_of_first_query(queries: int, keys: int, position_ids: Tensor | None) -> int | None:
    """Where a causal mask was left out. None if a lone query sees every key.

    That happens for one new token, or for several that start at slot 0. More keys than queries
    are then a static cache's spare slots, or tokens whose queries the model has dropped because
    their logits aren't wanted. Only the count of the call's tokens tells these apart.
    """
    tokens = queries
    if position_ids is not None and queries < position_ids.shape[-1] <= keys:
        tokens = position_ids.shape[-1]
    return None if tokens == 1 else tokens - queries
