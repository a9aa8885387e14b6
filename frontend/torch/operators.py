"""Attention and its derivatives as torch operators, and how autograd uses them."""

from typing import Any

import torch
from torch import Tensor

from ..backend_api import ArgumentError
from . import eager
from .arguments import (
    CONSTANT_ARRAYS,
    COUNT,
    DIFFERENTIABLE,
    SCHEMA,
    SCHEMA_WITH_DEFAULTS,
    TENSORS,
    Arguments,
    for_backend,
)
from .bridge import Underivable, bridge_for, new_output

_SECOND_ORDER = (
    "anyattn's attention has no second derivatives; the drop-in gives torch's if it is called "
    "under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)"
)


def _attention(*args: Any) -> Any:
    a, bridge = Arguments(*args), bridge_for(args[0].device)
    return bridge.attention(a.q, a.k, a.v, for_backend(a, bridge) | {"return_lse": True}, a.layout)


def _attention_shapes(*args: Any) -> tuple[Tensor, Tensor]:
    a = Arguments(*args)
    lse = a.q.new_empty(a.q.shape[:3], dtype=torch.promote_types(a.q.dtype, torch.float32))
    return new_output(a.q, a.v, a.layout), lse


def _vjp(*args: Any) -> tuple[Tensor, ...]:
    a, (*results, wants_dbias, d_lse) = Arguments(*args[:COUNT]), args[COUNT:]
    if a.bias is not None and not wants_dbias:  # As a mask it gets no gradient, which is faster.
        hidden = a.bias if a.mask is None else torch.where(a.mask, a.bias, -torch.inf)
        a = a._replace(mask=hidden, bias=None)
    bridge = bridge_for(a.q.device)
    arrays, options = map(bridge.array, (*a[:3], *results)), for_backend(a, bridge)
    gradients = bridge.run(bridge.be.attention_vjp, *arrays, d_lse=bridge.array(d_lse), **options)
    return tuple(a.q.new_empty(0) if x is None else bridge.tensor(x) for x in gradients)


def _vjp_shapes(*args: Any) -> tuple[Tensor, ...]:
    q, k, v, bias, sinks = args[: len(DIFFERENTIABLE)]
    likes = q, k, v, bias if args[-2] else None, sinks
    return tuple(q.new_empty(0) if x is None else x.new_empty(x.shape) for x in likes)


def _jvp(*args: Any) -> Tensor:
    bridge = bridge_for(args[0].device)
    options = for_backend(args[:COUNT], bridge)
    *arrays, dbias, dsinks = map(bridge.array, (*args[:3], *args[COUNT:]))
    _, d_out = bridge.run(bridge.be.attention_jvp, *arrays, dbias=dbias, dsinks=dsinks, **options)
    return bridge.tensor(d_out)


def _jvp_shapes(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
    return new_output(q, v, None)


def _operator(name: str, schema: str, run: Any, shapes: Any) -> Any:
    # Lengths and seeds are read on the host, so a captured CUDA graph would freeze them.
    torch.library.define(f"anyattn::{name}", schema, tags=torch.Tag.cudagraph_unsafe)
    torch.library.impl(f"anyattn::{name}", "default", run)
    torch.library.register_fake(f"anyattn::{name}", shapes)
    return getattr(torch.ops.anyattn, name).default


attention = _operator(
    "attention", f"({SCHEMA_WITH_DEFAULTS}) -> (Tensor, Tensor)", _attention, _attention_shapes
)
attention_vjp = _operator(
    "attention_vjp",
    f"({SCHEMA}, Tensor out, Tensor lse, Tensor d_out, bool wants_dbias, Tensor? d_lse) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _vjp,
    _vjp_shapes,
)
attention_jvp = _operator(
    "attention_jvp",
    f"({SCHEMA}, Tensor dq, Tensor dk, Tensor dv, Tensor? dbias, Tensor? dsinks) -> Tensor",
    _jvp,
    _jvp_shapes,
)


class Attention(torch.autograd.Function):  # type: ignore[misc]
    """The operator's derivatives, in both modes."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return attention(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.set_materialize_grads(False)
        given = Arguments(*inputs)
        tensors = [_savable(getattr(given, name)) for name in TENSORS]
        ctx.save_for_backward(*tensors, *output)
        ctx.save_for_forward(*tensors, *output)
        ctx.scalars = given._replace(**dict.fromkeys(TENSORS))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        a, out, lse = _saved(ctx)
        wanted = Arguments(*ctx.needs_input_grad)
        _refuse_constants(wanted)
        d_out = torch.zeros_like(out) if d_out is None else d_out
        d_lse = d_lse if a.lse_is_used else None
        arguments = *a, out, lse, d_out, wanted.bias, d_lse
        if _is_plain_backward(out, d_out, d_lse):
            gradients = _vjp(*arguments)
        else:
            gradients = Underivable.apply(_SECOND_ORDER, attention_vjp, *arguments)
        kept = (x if is_wanted else None for x, is_wanted in zip(gradients, wanted, strict=False))
        return *kept, *[None] * (len(ctx.needs_input_grad) - len(DIFFERENTIABLE))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, Tensor]:
        (a, _, lse), t = _saved(ctx), Arguments(*tangents)
        _refuse_constants(Arguments(*[x is not None for x in t]))
        if a.lse_is_used:
            raise ArgumentError(
                "return_lse is set, but lse has no forward derivative; use backward"
            )
        given = (
            torch.zeros_like(x) if dx is None else dx for x, dx in zip(a[:3], t[:3], strict=True)
        )
        d_out = Underivable.apply(_SECOND_ORDER, attention_jvp, *a, *given, t.bias, t.sinks)
        return d_out, torch.zeros_like(lse)


class EagerAttention(torch.autograd.Function):  # type: ignore[misc]
    """`Attention` for a call that only autograd watches, which spares it the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        output = _attention(*args)
        Attention.setup_context(ctx, args, output)
        return output

    backward = staticmethod(Attention.backward)


def _is_plain_backward(*tensors: Tensor | None) -> bool:
    """Whether it is neither recorded nor batched, and so can skip the dispatcher."""
    is_batched = torch._C._functorch.is_legacy_batchedtensor
    return (
        eager.is_unwatched()
        and not torch.is_grad_enabled()
        and all(
            x is None or (type(x) is Tensor and not (x.is_meta or is_batched(x))) for x in tensors
        )
    )


def _savable(x: Tensor | None) -> Tensor | None:
    """autograd won't keep a tensor made under `inference_mode`, as a cached mask may be."""
    is_refused = x is not None and x.is_inference() and not torch.is_inference_mode_enabled()
    return x.clone() if is_refused else x  # type: ignore[union-attr]


def _saved(ctx: Any) -> tuple[Any, Tensor, Tensor]:
    """The call's `Arguments`, its output and its lse."""
    *tensors, out, lse = ctx.saved_tensors
    return ctx.scalars._replace(**dict(zip(TENSORS, tensors, strict=True))), out, lse


def _refuse_constants(differentiated: Any) -> None:
    for name in CONSTANT_ARRAYS:
        if getattr(differentiated, name):
            raise ArgumentError(
                f"{name} has no derivative; detach it, or give learned ones as bias"
            )


# An exported graph calls the operator itself. With register_autograd, it would drop tangents.
torch.library.impl(
    "anyattn::attention", "Autograd", lambda *args: Attention.apply(*Arguments(*args))
)
