"""The attention function that transformers calls."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..backend_api import ArgumentError
from ..torch import attention
from .layer import HeldTokens


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | HeldTokens,
    value: Tensor | HeldTokens,
    attention_mask: Tensor | None,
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
    sinks = s_aux if sinks is None else sinks
    if output_attentions:
        warnings.warn(
            'output_attentions gives no weights with "anyattn", which never forms them; '
            'call the model\'s set_attn_implementation("eager") first',
            stacklevel=2,
        )
    causal = False
    if attention_mask is None:
        for name in ("indices", "block_indices"):
            if others.get(name) is not None:
                raise ArgumentError(
                    f"the model picks keys by {name}, and gives no mask; load it with sdpa"
                )
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if dropout and (softcap is not None or sinks is not None or isinstance(key, HeldTokens)):
        raise ArgumentError(
            f"attention dropout is {dropout}, which goes to torch's kernel, and that has no "
            "softcap, sinks or pages; set it to 0, or call the model's eval()"
        )

    options: dict[str, Any] = {"scale": scaling, "softcap": softcap}
    if isinstance(key, HeldTokens):
        options["causal"] = causal and bool(query.shape[2] > 1)
        out = key.layer.attend(query, attention_mask, position_bias, sinks, options)
        return out.transpose(1, 2).contiguous(), None

    queries, keys = query.shape[2], key.shape[2]
    first = _slot_of_first_query(queries, keys, position_ids) if causal else None
    if dropout:
        if first:  # torch's causal kernel starts at slot 0.
            attention_mask = query.new_ones(1, 1, queries, keys, dtype=torch.bool).tril(first)
        return sdpa_attention_forward(  # type: ignore[no-any-return]
            module, query, key, value, attention_mask, dropout, scaling, causal, position_bias
        )
    if first is not None:
        options |= {"causal": True, "q_offset": None if first + queries == keys else first}
    if query.shape[0] == 1:  # Learned queries serve a whole batch.
        query = query.expand(key.shape[0], -1, -1, -1)
    options |= {"mask": attention_mask, "bias": position_bias}
    if sinks is not None and sinks.ndim == 4:
        # Each query has a sink of its own, which takes its share of the softmax afterwards.
        out, lse = attention(query, key, value, return_lse=True, **options)
        out = (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)
    else:
        out = attention(query, key, value, sinks=sinks, **options)
    return out.transpose(1, 2).contiguous(), None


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
