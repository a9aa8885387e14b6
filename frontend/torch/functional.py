"""The two calls that users make."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.attention.bias import CausalBias, CausalVariant

from ..backend_api import ArgumentError
from ..backend_api.checks import values
from ..backend_api.checks.options import AttentionOptions, check_names, spells_out
from .arguments import checked_tensor, flattened
from .operators import Attention


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _attend(*args: Any) -> Any:
    """Dynamo can't follow a Function that has a jvp, but the stage after it can."""
    return Attention.apply(*args)


def _autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    applies = kind != "meta" and torch.is_autocast_enabled(kind)
    if applies and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(kind))
    return x


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[AttentionOptions[Tensor]],
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[AttentionOptions[Tensor]],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool,
    **options: Unpack[AttentionOptions[Tensor]],
) -> Any: ...
@spells_out()
def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`Backend.attention` on tensors, differentiable in q, k, v, bias, a float mask and sinks.

    The shapes, options and errors are those of `Backend.attention`. Lengths and tables may be
    tensors. Differentiating through `alibi_slopes` or beside a `block_table` is an error.
    """
    check_names("attention", options)
    q, k, v = (_autocast(checked_tensor(*each, False)) for each in (("q", q), ("k", k), ("v", v)))
    out, lse = _attend(*flattened(q, k, v, options))
    return (out, lse) if options.get("return_lse") else out


def _as_rank_4(x: Tensor, leading: Sequence[int]) -> Tensor:
    """`[..., H, M, N]` as `[B, H, M, N]`, where B is all of `leading` together."""
    x = x.reshape((1,) * (len(leading) + 3 - x.ndim) + tuple(x.shape))
    return x.expand(*leading, *x.shape[-3:]).flatten(0, -4)


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[1] in (1, heads):
        return x.expand(-1, heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[1], 1)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, whose `is_causal` is aligned top-left.

    With dropout, or on nested tensors, it is torch's own kernel that runs.
    """
    operands = {"query": query, "key": key, "value": value}
    if dropout_p != 0 or any(checked_tensor(*each, False).is_nested for each in operands.items()):
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    top_left = is_causal = values.flag("is_causal", is_causal)
    if isinstance(attn_mask, CausalBias):  # It stands for a mask, and holds none.
        top_left, is_causal = top_left or attn_mask.variant == CausalVariant.UPPER_LEFT, True
        attn_mask = None
    run = _fitted_when_run if torch.jit.is_tracing() else _fitted
    return run(
        _autocast(query),
        _autocast(key),
        _autocast(value),
        checked_tensor("attn_mask", attn_mask),
        None if scale is None else values.number("scale", scale),
        is_causal,
        top_left,
        bool(enable_gqa),
    )


def _fitted(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    top_left: bool,
    enable_gqa: bool,
) -> Tensor:
    """`attention` on torch's ranks and broadcasts. All that depends on a size is decided here."""
    operands = {"query": query, "key": key, "value": value}
    rank = max(query.ndim, key.ndim, value.ndim)
    for name, x in operands.items():
        if x.ndim < 2:
            raise ArgumentError(f"{name} has shape {tuple(x.shape)}; it needs at least 2 axes")
    try:
        leading = torch.broadcast_shapes((1,), *(x.shape[:-3] for x in operands.values()))
    except RuntimeError as error:
        raise ArgumentError(f"the batch axes of query, key and value differ: {error}") from None
    q, k, v = (_as_rank_4(x, leading) for x in operands.values())

    counts = q.shape[1], k.shape[1], v.shape[1]
    heads = counts[0] if enable_gqa or counts[0] != 1 else max(counts)
    for count in counts[1:]:
        if not (count in (1, heads) or (enable_gqa and count and heads % count == 0)):
            raise ArgumentError(
                f"query, key and value have {counts} heads; they must be equal or 1, "
                "or with enable_gqa divide query's"
            )
    q = _with_heads(q, heads)
    if counts[1] != counts[2] or not heads:
        k, v = _with_heads(k, heads), _with_heads(v, heads)

    if mask is not None and mask.ndim > 3 and len(leading) > 1:
        mask = _as_rank_4(mask, leading)
    # A plain comparison would tie an exported graph to equal lengths, or to unequal ones.
    q_offset = 0 if top_left and not statically_known_true(q.shape[2] == k.shape[2]) else None
    out = attention(q, k, v, mask=mask, scale=scale, causal=causal, q_offset=q_offset)
    return out.reshape((*leading, *out.shape[1:])[-rank:])


# torch.jit.trace keeps the side of a branch that it saw, with no guard. It records an operator
# whole, so this one's branches are taken anew each time that the graph runs.
torch.library.define(
    "anyattn::fitted_attention",
    "(Tensor query, Tensor key, Tensor value, Tensor? mask, float? scale, bool causal, "
    "bool top_left, bool enable_gqa) -> Tensor",
)
torch.library.impl("anyattn::fitted_attention", "CompositeImplicitAutograd", _fitted)
_fitted_when_run = torch.ops.anyattn.fitted_attention.default
