"""How autograd uses attention's operators."""

from typing import Any

import torch
from torch import Tensor

from ..backend_api import ArgumentError
from . import eager, higher_order, operators
from .arguments import DIFFERENTIABLE, TENSORS, Arguments, refuse_constants


class Attention(torch.autograd.Function):  # type: ignore[misc]
    """The operator's derivatives, in both modes."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operators.attention(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.set_materialize_grads(False)
        given = Arguments(*inputs)
        tensors = [savable(getattr(given, name)) for name in TENSORS]
        ctx.save_for_backward(*tensors, *output)
        ctx.save_for_forward(*tensors, *output)
        ctx.scalars = given._replace(**dict.fromkeys(TENSORS))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        a, out, lse = _saved(ctx)
        wanted = Arguments(*ctx.needs_input_grad)
        refuse_constants(wanted)
        d_out = torch.zeros_like(out) if d_out is None else d_out
        d_lse = d_lse if a.lse_is_used else None
        others = d_out, wanted.bias, d_lse
        if _is_plain_backward(out, d_out, d_lse):
            gradients = operators.run_vjp(*a, out, lse, *others)
        else:
            gradients = higher_order.attention_vjp(*a, out.detach(), lse.detach(), *others)
        kept = (x if is_wanted else None for x, is_wanted in zip(gradients, wanted, strict=False))
        return *kept, *[None] * (len(ctx.needs_input_grad) - len(DIFFERENTIABLE))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, Tensor]:
        (a, _, lse), t = _saved(ctx), Arguments(*tangents)
        refuse_constants(Arguments(*[x is not None for x in t]))
        if a.lse_is_used:
            raise ArgumentError(
                "return_lse is set, but lse has no forward derivative; use backward"
            )
        given = (
            torch.zeros_like(x) if dx is None else dx for x, dx in zip(a[:3], t[:3], strict=True)
        )
        d_out = higher_order.attention_jvp(*a, *given, t.bias, t.sinks)
        return d_out, torch.zeros_like(lse)


class EagerAttention(torch.autograd.Function):  # type: ignore[misc]
    """`Attention` for a call that only autograd watches, which spares it the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        output = operators.run_attention(*args)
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


def savable(x: Tensor | None) -> Tensor | None:
    """autograd won't keep a tensor made under `inference_mode`, as a cached mask may be."""
    is_refused = x is not None and x.is_inference() and not torch.is_inference_mode_enabled()
    return x.clone() if is_refused else x  # type: ignore[union-attr]


def _saved(ctx: Any) -> tuple[Any, Tensor, Tensor]:
    """The call's `Arguments`, its output and its lse."""
    *tensors, out, lse = ctx.saved_tensors
    return ctx.scalars._replace(**dict(zip(TENSORS, tensors, strict=True))), out, lse


# An exported graph calls the operator itself. With register_autograd, it would drop tangents.
torch.library.impl("anyattn::attention", "Autograd", Attention.apply)
