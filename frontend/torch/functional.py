"""Our attention on tensors, by the cheapest route that serves the call."""

from typing import Any, Literal, Unpack, overload

import torch
from torch import Tensor

from ..backend_api.checks.options import MOD_OPTIONS, AttentionOptions, check_names, spells_out
from . import direct, eager, modded
from .arguments import Arguments, checked_tensor, flattened, seeded
from .autograd import Attention, EagerAttention
from .bridge import CPU
from .layouts import Layout


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _as_operator(*args: Any) -> Any:
    """Dynamo can't follow a Function that has a jvp, but the stage after it can."""
    return Attention.apply(*seeded(Arguments(*args)))


def autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    applies = kind != "meta" and torch.is_autocast_enabled(kind)
    if applies and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(kind))
    return x


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    layout: Layout,
    deterministic: bool = False,
) -> Any:
    """`attention`, with no autocast, and with its output laid out in memory as `layout` says.

    With `deterministic`, the gradients of q, k and v have the same bits in every run.
    """
    given = q, k, v, *options.values()
    is_unwatched = eager.is_unwatched() and (q.is_cpu or q.is_cuda)
    if is_unwatched and eager.are_constants(given):
        return eager.attention(q, k, v, options, layout)
    args = *flattened(q, k, v, options), layout, deterministic
    if is_unwatched and eager.are_plain(given):
        out, lse = EagerAttention.apply(*seeded(Arguments(*args)))
    else:
        out, lse = _as_operator(*args)
    return (out, lse) if options.get("return_lse") else out


def _checked(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], layout: Layout) -> Any:
    check_names("attention", options)
    q, k, v = (
        checked_tensor("q", q, False),
        checked_tensor("k", k, False),
        checked_tensor("v", v, False),
    )
    if torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    if not MOD_OPTIONS.isdisjoint(options.keys()):
        return modded.attend(q, k, v, options)
    return attend(q, k, v, options, layout)


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    return_max: Literal[False] = False,
    **options: Unpack[AttentionOptions[Tensor]],
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[True],
    return_max: Literal[False] = False,
    **options: Unpack[AttentionOptions[Tensor]],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool = False,
    return_max: bool = False,
    **options: Unpack[AttentionOptions[Tensor]],
) -> Any: ...
@spells_out()
def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`Backend.attention` on tensors, differentiable in q, k, v, bias, a float mask and sinks.

    The shapes, options and errors are those of `Backend.attention`. Lengths and tables may be
    tensors. Without a `seed`, dropout draws one from torch's generator. Differentiating through
    `alibi_slopes` or beside a `block_table` is an error. Mods may also use torch's functions and
    close over tensors, which get gradients as `mod_arrays` do.
    """
    return _checked(q, k, v, options, None)


def attention_by_token(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`attention`, with an output whose `transpose(1, 2)` is contiguous."""
    if not eager.is_simple_inference(q, k, v, None):
        return _checked(q, k, v, options, "by_token")
    if q.is_cpu and (out := direct.with_options(CPU.be, q, k, v, options, "by_token")) is not None:
        return out
    # One query lies alike in both layouts, and the backend's own needs no copy.
    return _checked(q, k, v, options, None if q.shape[2:3] == (1,) else "by_token")
