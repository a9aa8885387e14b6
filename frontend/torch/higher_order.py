"""Derivatives of attention's derivatives, on torch's plain ops and in quadratic memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backend_api import ArgumentError
from . import operators
from .arguments import COUNT, DIFFERENTIABLE, TENSORS, Arguments, refuse_constants

Formula = Callable[..., Any]


def _change(x: Tensor) -> Tensor:
    """Zeros that have the derivatives of `x`."""
    return torch.where(x.isfinite(), x - x.detach(), 0)


def _attention(a: Any) -> tuple[Tensor, Tensor]:
    """Values whose derivatives, of every order, are those of the output and of the lse.

    The backend gives the weights as constants, so its masks, positions and dropout aren't written
    again here. Each weight is multiplied by the exponential of its score's change, which is 1.
    """
    if a.cu_seqlens_q is not None or a.cu_seqlens_k is not None:
        raise ArgumentError(
            "packed sequences have no second derivatives; give key_range in place of cu_seqlens"
        )
    wide = torch.promote_types(a.q.dtype, torch.float32)
    a = a._replace(q=a.q.to(wide), k=a.k.to(wide))
    fixed = a._replace(**{n: x.detach() for n in TENSORS if (x := getattr(a, n)) is not None})
    weights = operators.attention_weights(*fixed._replace(dropout_p=None, seed=None))
    kept = operators.attention_weights(*fixed) if a.dropout_p else weights

    # What isn't finite may be hidden. Where it is seen, the weights carry the NaN.
    k, v = (x.to(wide).repeat_interleave(a.q.shape[1] // x.shape[1], 1) for x in (a.k, a.v))
    kept = torch.where((kept == 0) | v.isfinite().all(3)[:, :, None], kept, torch.nan)
    q, k, v = (torch.where(x.isfinite(), x, 0) for x in (a.q, k, v))
    scores = q @ k.mT * ((q.shape[3] or 1) ** -0.5 if a.scale is None else a.scale)
    if a.softcap is not None:
        scores = a.softcap * torch.tanh(scores / a.softcap)
    change = _change(scores) if a.bias is None else _change(scores) + _change(a.bias).to(wide)
    total = 1 + (weights * change.expm1()).sum(3)
    if a.sinks is not None:
        total = total + (1 - weights.sum(3)) * _change(a.sinks).to(wide).expm1()[:, None]
    return ((kept * change.exp()) @ v / total[..., None]).to(a.v.dtype), total.log()


def _holding(formula: Formula, args: Sequence[Any], free: Sequence[int]) -> Formula:
    """`formula` as a function of the arguments at the indices `free` alone."""

    def partial(*values: Tensor) -> Any:
        given = dict(zip(free, values, strict=True))
        return formula(*(given.get(index, x) for index, x in enumerate(args)))

    return partial


def _pulled(formula: Formula, args: Sequence[Any], free: Sequence[int], d_results: Any) -> Any:
    """The gradient of each argument, or None for one that isn't `free`."""
    _, pull = torch.func.vjp(_holding(formula, args, free), *(args[index] for index in free))
    gradients = dict(zip(free, pull(d_results), strict=True))
    return [gradients.get(index) for index in range(len(args))]


def _pushed(formula: Formula, args: Sequence[Any], tangents: Sequence[Tensor | None]) -> Any:
    """The results' tangents, by transposing the vjp, since torch's forward mode doesn't nest."""
    free = [index for index, x in enumerate(tangents) if x is not None]
    results, pull = torch.func.vjp(_holding(formula, args, free), *(args[index] for index in free))
    _, push = torch.func.vjp(pull, tuple(map(torch.zeros_like, results)))
    return push(tuple(tangents[index] for index in free))[0]


def _plain_vjp(*args: Any) -> tuple[Tensor, ...]:
    a, (_, lse, d_out, wants_dbias, d_lse) = Arguments(*args[:COUNT]), args[COUNT:]
    wanted = a if wants_dbias else a._replace(bias=None)
    free = [index for index in range(len(DIFFERENTIABLE)) if wanted[index] is not None]
    d_lse = torch.zeros_like(lse) if d_lse is None else torch.where(lse == -torch.inf, 0, d_lse)
    gradients = _pulled(lambda *x: _attention(Arguments(*x)), a, free, (d_out, d_lse))
    return tuple(a.q.new_empty(0) if x is None else x for x in gradients[: len(DIFFERENTIABLE)])


def _plain_jvp(*args: Any) -> tuple[Tensor]:
    return (_pushed(lambda *x: _attention(Arguments(*x)), args[:COUNT], args[COUNT:])[0],)


class _Derivative(torch.autograd.Function):  # type: ignore[misc]
    """`apply(fused, plain, *args)` is `fused(*args)`, and has the derivatives of `plain(*args)`.

    So a first derivative takes linear memory even where its graph is kept, as `torch.func` does.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(fused: Formula, plain: Formula, *args: Any) -> Any:
        return fused(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, ctx.plain, *args = inputs
        tensors = [x if isinstance(x, Tensor) else None for x in args]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.scalars = [None if isinstance(x, Tensor) else x for x in args]

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> tuple[Any, ...]:
        wanted = ctx.needs_input_grad[2:]
        refuse_constants(Arguments(*wanted[:COUNT]))
        free = [index for index, is_wanted in enumerate(wanted) if is_wanted]
        return None, None, *_pulled(ctx.plain, _saved(ctx), free, d_results)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        plain, count = ctx.plain, len(ctx.scalars)

        def pushed(*args: Any) -> Any:
            return _pushed(plain, args[:count], args[count:])

        # An outer forward mode sees no plain op that runs here, but it does see a Function.
        return _Derivative.apply(pushed, pushed, *_saved(ctx), *tangents[2:])


def _saved(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.scalars, strict=True)
    return [scalar if tensor is None else tensor for tensor, scalar in pairs]


def attention_vjp(*args: Any) -> Any:
    """The operator of this name, with derivatives of its own."""
    return _Derivative.apply(operators.attention_vjp, _plain_vjp, *args)


def attention_jvp(*args: Any) -> Any:
    """The operator of this name, with derivatives of its own."""
    return _Derivative.apply(lambda *x: (operators.attention_jvp(*x),), _plain_jvp, *args)[0]
