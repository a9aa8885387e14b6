"""Attention and its derivatives as torch operators, and how autograd uses them."""

from typing import Any

import torch
from torch import Tensor

from ..backend_api import ArgumentError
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
from .bridge import Bridge, Underivable

_SECOND_ORDER = "anyattn's attention has no second derivatives"


def _attention(*args: Any) -> tuple[Tensor, Tensor]:
    bridge = Bridge(args[0].device)
    operands, options = for_backend(Arguments(*args[:COUNT]), bridge)
    out, lse = bridge.be.attention(*operands, return_lse=True, **options)
    return bridge.tensor(out), bridge.tensor(lse)


def _attention_shapes(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    lse = q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))
    return _jvp_shapes(q, k, v), lse


def _vjp(*args: Any) -> tuple[Tensor, ...]:
    a, (*results, wants_dbias, d_lse) = Arguments(*args[:COUNT]), args[COUNT:]
    if a.bias is not None and not wants_dbias:  # As a mask it gets no gradient, which is faster.
        hidden = a.bias if a.mask is None else torch.where(a.mask, a.bias, -torch.inf)
        a = a._replace(mask=hidden, bias=None)
    bridge = Bridge(a.q.device)
    operands, options = for_backend(a, bridge)
    gradients = bridge.be.attention_vjp(
        *operands, *map(bridge.array, results), d_lse=bridge.array(d_lse), **options
    )
    return tuple(a.q.new_empty(0) if x is None else bridge.tensor(x) for x in gradients)


def _vjp_shapes(*args: Any) -> tuple[Tensor, ...]:
    q, k, v, bias, sinks = args[: len(DIFFERENTIABLE)]
    likes = q, k, v, bias if args[-2] else None, sinks
    return tuple(q.new_empty(0) if x is None else x.new_empty(x.shape) for x in likes)


def _jvp(*args: Any) -> Tensor:
    bridge = Bridge(args[0].device)
    operands, options = for_backend(Arguments(*args[:COUNT]), bridge)
    *tangents, dbias, dsinks = map(bridge.array, args[COUNT:])
    _, d_out = bridge.be.attention_jvp(*operands, *tangents, dbias=dbias, dsinks=dsinks, **options)
    return bridge.tensor(d_out)


def _jvp_shapes(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
    return q.new_empty(*q.shape[:3], v.shape[-1])


def _operator(name: str, schema: str, run: Any, shapes: Any) -> Any:
    torch.library.define(f"anyattn::{name}", schema)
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
        tensors = [getattr(given, name) for name in TENSORS]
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
        gradients = Underivable.apply(
            _SECOND_ORDER, attention_vjp, *a, out, lse, d_out, wanted.bias, d_lse
        )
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
