"""Attention and its derivatives as torch operators, and how autograd uses them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backend_api import ArgumentError
from ..torch_bridge import Bridge, Underivable


class Arguments(NamedTuple):
    """Those of every operator. A float mask has been added to `bias`."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    sinks: Tensor | None
    mask: Tensor | None
    alibi_slopes: Tensor | None
    q_offset: Tensor | None
    q_lengths: Tensor | None
    kv_lengths: Tensor | None
    scale: float | None
    causal: bool
    left: int | None
    right: int | None
    softcap: float | None

    def on(self, bridge: Bridge) -> tuple[list[Any], dict[str, Any]]:
        """The backend's q, k and v, and its options."""
        options = {
            "bias": bridge.array(self.bias),
            "sinks": bridge.array(self.sinks),
            "mask": bridge.array(self.mask),
            "alibi_slopes": bridge.array(self.alibi_slopes),
            "q_offset": bridge.integers(self.q_offset),
            "q_lengths": bridge.integers(self.q_lengths),
            "kv_lengths": bridge.integers(self.kv_lengths),
            "scale": self.scale,
            "causal": self.causal,
            "window": (self.left, self.right),
            "softcap": self.softcap,
        }
        return [bridge.array(x) for x in self[:3]], options


_COUNT, _TENSORS, _DIFFERENTIABLE = len(Arguments._fields), 10, 5
_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? mask, "
    "Tensor? alibi_slopes, Tensor? q_offset, Tensor? q_lengths, Tensor? kv_lengths, "
    "float? scale, bool causal, SymInt? left, SymInt? right, float? softcap"
)
_SECOND_ORDER = "anyattn's attention has no second derivatives"


def _attention(*args: Any) -> tuple[Tensor, Tensor]:
    bridge = Bridge(args[0].device)
    operands, options = Arguments(*args[:_COUNT]).on(bridge)
    out, lse = bridge.be.attention(*operands, return_lse=True, **options)
    return bridge.tensor(out), bridge.tensor(lse)


def _attention_shapes(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    lse = q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))
    return _jvp_shapes(q, k, v), lse


def _vjp(*args: Any) -> tuple[Tensor, ...]:
    a, (*results, wants_dbias) = Arguments(*args[:_COUNT]), args[_COUNT:]
    if a.bias is not None and not wants_dbias:  # As a mask it gets no gradient, which is faster.
        hidden = a.bias if a.mask is None else torch.where(a.mask, a.bias, -torch.inf)
        a = a._replace(mask=hidden, bias=None)
    bridge = Bridge(a.q.device)
    operands, options = a.on(bridge)
    gradients = bridge.be.attention_vjp(*operands, *map(bridge.array, results), **options)
    return tuple(a.q.new_empty(0) if x is None else bridge.tensor(x) for x in gradients)


def _vjp_shapes(*args: Any) -> tuple[Tensor, ...]:
    q, k, v, bias, sinks = args[:_DIFFERENTIABLE]
    likes = q, k, v, bias if args[-1] else None, sinks
    return tuple(q.new_empty(0) if x is None else x.new_empty(x.shape) for x in likes)


def _jvp(*args: Any) -> Tensor:
    bridge = Bridge(args[0].device)
    operands, options = Arguments(*args[:_COUNT]).on(bridge)
    *tangents, dbias, dsinks = map(bridge.array, args[_COUNT:])
    _, d_out = bridge.be.attention_jvp(*operands, *tangents, dbias=dbias, dsinks=dsinks, **options)
    return bridge.tensor(d_out)


def _jvp_shapes(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
    return q.new_empty(*q.shape[:3], v.shape[-1])


def _operator(name: str, rest_of_schema: str, run: Any, shapes: Any) -> Any:
    torch.library.define(f"anyattn::{name}", f"({_SCHEMA}, {rest_of_schema}")
    torch.library.impl(f"anyattn::{name}", "default", run)
    torch.library.register_fake(f"anyattn::{name}", shapes)
    return getattr(torch.ops.anyattn, name).default


attention = _operator(
    "attention", "bool lse_is_used) -> (Tensor, Tensor)", _attention, _attention_shapes
)
attention_vjp = _operator(
    "attention_vjp",
    "Tensor out, Tensor lse, Tensor d_out, bool wants_dbias) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _vjp,
    _vjp_shapes,
)
attention_jvp = _operator(
    "attention_jvp",
    "Tensor dq, Tensor dk, Tensor dv, Tensor? dbias, Tensor? dsinks) -> Tensor",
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
        ctx.save_for_backward(*inputs[:_TENSORS], *output)
        ctx.save_for_forward(*inputs[:_TENSORS], *output)
        *ctx.scalars, ctx.lse_is_used = inputs[_TENSORS:]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        *tensors, out, lse = ctx.saved_tensors
        a = Arguments(*tensors, *ctx.scalars)
        wanted = Arguments(*ctx.needs_input_grad[:_COUNT])
        _refuse_slopes(wanted.alibi_slopes)
        d_out = torch.zeros_like(out) if d_out is None else d_out
        if d_lse is not None and ctx.lse_is_used:
            # A score's gradient is its weight times (d_out . v - d_out . out + d_lse). One more
            # column, where v is 0, out is -d_lse and d_out is 1, brings in the last term.
            column = d_lse.unsqueeze(3).to(out.dtype)
            a = a._replace(v=torch.nn.functional.pad(a.v, (0, 1)))
            out, d_out = (
                torch.cat([out, -column], 3),
                torch.cat([d_out, torch.ones_like(column)], 3),
            )
        dq, dk, dv, *others = Underivable.apply(
            _SECOND_ORDER, attention_vjp, *a, out, lse, d_out, wanted.bias
        )
        gradients = dq, dk, dv[..., : tensors[2].shape[3]], *others
        kept = (x if is_wanted else None for x, is_wanted in zip(gradients, wanted, strict=False))
        return *kept, *[None] * (len(ctx.needs_input_grad) - _DIFFERENTIABLE)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, Tensor]:
        *tensors, _, lse = ctx.saved_tensors
        a, t = Arguments(*tensors, *ctx.scalars), Arguments(*tangents[:_COUNT])
        _refuse_slopes(t.alibi_slopes is not None)
        if ctx.lse_is_used:
            raise ArgumentError(
                "return_lse is set, but lse has no forward derivative; use backward"
            )
        given = (
            torch.zeros_like(x) if dx is None else dx for x, dx in zip(a[:3], t[:3], strict=True)
        )
        d_out = Underivable.apply(_SECOND_ORDER, attention_jvp, *a, *given, t.bias, t.sinks)
        return d_out, torch.zeros_like(lse)


def _refuse_slopes(is_differentiated: object) -> None:
    if is_differentiated:
        raise ArgumentError(
            "alibi_slopes has no derivative; detach it, or give learned ones as bias"
        )


# An exported graph calls the operator itself. With register_autograd, it would drop tangents.
torch.library.impl("anyattn::attention", "Autograd", Attention.apply)
