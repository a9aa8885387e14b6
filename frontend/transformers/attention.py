"""The attention and mask functions that transformers calls."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_MAPPING
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..backend_api import ArgumentError
from ..torch import attention
from .layer import HeldTokens


@functools.cache
def _has_own_attention(config_class: Any) -> bool:
    model = MODEL_MAPPING.get(config_class, None)
    return isinstance(model, type) and not model._can_set_attn_implementation()  # type: ignore[attr-defined]


def attention_mask(*args: Any, config: Any = None, **options: Any) -> Tensor | None:
    """A mask is complete. None means top-left causal for several queries, and all keys for one."""
    # Such a model would never call us, and would add our bool mask to its scores.
    if not torch.compiler.is_compiling() and _has_own_attention(config.__class__):
        raise ArgumentError(
            f"{config.model_type} models have attention code of their own; "
            'load this one without attn_implementation="anyattn"'
        )
    return sdpa_mask(*args, config=config, **options)


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | HeldTokens,
    value: Tensor | HeldTokens,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """query `[B, Hq, L, D]`; the output is `[B, L, Hq, Dv]`."""
    sinks = s_aux if sinks is None else sinks
    for name in ("indices", "block_indices"):
        if others.get(name) is not None:
            raise ArgumentError(f"the model picks keys by {name}; load it with eager attention")
    if dropout:
        if softcap is not None or sinks is not None or isinstance(key, HeldTokens):
            raise ArgumentError(
                f"attention dropout is {dropout}, which goes to torch's kernel, and that has no "
                "softcap, sinks or pages; set it to 0, or call the model's eval()"
            )
        return sdpa_attention_forward(  # type: ignore[no-any-return]
            module, query, key, value, attention_mask, dropout, scaling, is_causal, position_bias
        )

    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "causal": False}
    if attention_mask is None:
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
        options["causal"] = causal and bool(query.shape[2] > 1)
        if sliding_window is not None:  # It counts the query's own token.
            options["window"] = sliding_window - 1, None if causal else sliding_window - 1
    if isinstance(key, HeldTokens):
        out = key.layer.attend(query, attention_mask, position_bias, sinks, options)
    else:
        if options["causal"] and key.shape[2] != query.shape[2]:  # A static cache's spare slots.
            options["q_offset"] = 0
        if query.shape[0] == 1:  # Learned queries serve a whole batch.
            query = query.expand(key.shape[0], -1, -1, -1)
        out = attention(
            query, key, value, mask=attention_mask, bias=position_bias, sinks=sinks, **options
        )
    return out.transpose(1, 2).contiguous(), None
