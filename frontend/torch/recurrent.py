"""The gated delta rule and the causal convolution on tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..backend_api import ArgumentError
from ..backend_api.checks import recurrent, values
from . import eager
from .arguments import checked_tensor, integer_tensor
from .autograd import savable
from .bridge import Bridge, Underivable, bridge_for
from .functional import autocast
from .operators import operator


def _new_like(x: Tensor, by_token: bool) -> Tensor:
    """With `by_token`, `[B, H, T, D]` lies in memory as `[B, T, H, D]`."""
    if by_token and x.ndim == 4:
        return x.new_empty(x.transpose(1, 2).shape).transpose(1, 2)
    return x.new_empty(x.shape)


def _result(bridge: Bridge, x: Any, by_token: bool) -> Tensor:
    """Laid out as by `_new_like`. Autograd would forbid changing a view in place."""
    if by_token and x.ndim == 4:
        return bridge.tensor(x.swapaxes(1, 2)).transpose(1, 2).detach()
    return bridge.tensor(x)


def _run(op: str, names: Sequence[str], *args: Any) -> tuple[Tensor, ...]:
    """Calls a backend's op, whose last result is a state. `by_token` isn't passed on."""
    given, bridge = dict(zip(names, args, strict=True)), bridge_for(args[0].device)
    by_token, bounds = given.pop("by_token", False), bridge.integers(given.pop("cu_seqlens"))
    arrays = {name: bridge.array(x) if isinstance(x, Tensor) else x for name, x in given.items()}
    *results, state = bridge.run(getattr(bridge.be, op), **arrays, cu_seqlens=bounds)
    tensors = [args[0].new_empty(0) if x is None else _result(bridge, x, by_token) for x in results]
    return *tensors, bridge.tensor(state)


def _differentiable(
    op: str, schema: str, shapes: Callable[..., tuple[Tensor, Tensor]]
) -> Callable[..., tuple[Tensor, Tensor]]:
    """An op that gives `(out, state)`. Its schema has inputs, then `cu_seqlens`, then settings."""
    names = [argument.split()[1] for argument in schema.split(", ")]
    inputs = names.index("cu_seqlens")

    def run(*args: Any) -> Any:
        return _run(op, names, *args)

    def vjp_shapes(*args: Any) -> tuple[Tensor, ...]:
        by_token = "by_token" in names and args[names.index("by_token")]
        likes = (args[0].new_empty(0) if x is None else x for x in args[: inputs - 1])
        return *(_new_like(x, by_token) for x in likes), shapes(*args[:-2])[1]

    forward = operator(op, f"({schema}) -> (Tensor, Tensor)", run, shapes)
    vjp = operator(
        f"{op}_vjp",
        f"({schema}, Tensor d_out, Tensor? d_state) -> ({', '.join(['Tensor'] * inputs)})",
        lambda *args: _run(f"{op}_vjp", (*names, "d_out", "d_state"), *args),
        vjp_shapes,
    )

    class Function(torch.autograd.Function):  # type: ignore[misc]
        generate_vmap_rule = True

        @staticmethod
        def forward(*args: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return forward(*args)

        @staticmethod
        def setup_context(ctx: Any, args: tuple[Any, ...], output: Any) -> None:
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*map(savable, args[: inputs + 1]))
            ctx.settings = args[inputs + 1 :]

        @staticmethod
        def backward(ctx: Any, d_out: Tensor | None, d_state: Tensor | None) -> tuple[Any, ...]:
            args = *ctx.saved_tensors, *ctx.settings
            d_out = shapes(*args)[0].zero_() if d_out is None else d_out
            why = f"{op} has no second derivative"
            gradients = Underivable.apply(why, vjp, *args, d_out, d_state)
            wanted = ctx.needs_input_grad
            return (*(gradients[i] if wanted[i] else None for i in range(len(wanted))),)

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> NoReturn:
            raise ArgumentError(f"{op} has no forward derivative; use backward")

    # An exported graph calls the operator itself.
    torch.library.impl(f"anyattn::{op}", "Autograd", Function.apply)

    @torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
    def recorded(*args: Any) -> Any:
        """Dynamo can't follow a Function that has a jvp, but the stage after it can."""
        return Function.apply(*args)

    def call(*args: Any) -> Any:
        if (
            eager.is_unwatched()
            and (args[0].is_cpu or args[0].is_cuda)
            and eager.are_constants(args)
        ):
            return run(*args)
        bounds = integer_tensor("cu_seqlens", args[inputs])
        return recorded(*args[:inputs], bounds, *args[inputs + 1 :])

    return call


def _sequences(x: Tensor, cu_seqlens: Tensor | None) -> int:
    count: int = x.shape[0] if cu_seqlens is None else cu_seqlens.numel() - 1
    return count


def _delta_shapes(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, cu_seqlens, _, _, by_token = others
    shape = _sequences(q, cu_seqlens), *v.shape[1:2], *q.shape[3:], *v.shape[3:]
    state = q.new_empty(shape, dtype=torch.promote_types(q.dtype, torch.float32))
    return _new_like(v, by_token), state


def _conv_shapes(x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, cu_seqlens, _ = others
    shape = _sequences(x, cu_seqlens), weight.shape[-1] - 1, x.shape[-1]
    return x.new_empty(x.shape), x.new_empty(shape)


_delta = _differentiable(
    "gated_delta_rule",
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? state, Tensor? cu_seqlens, "
    "float? scale, bool normalize, bool by_token",
    _delta_shapes,
)
_conv = _differentiable(
    "causal_conv1d",
    "Tensor x, Tensor weight, Tensor? bias, Tensor? state, Tensor? cu_seqlens, str? activation",
    _conv_shapes,
)


def _autocasts() -> bool:
    return bool(torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled())


def _unless_float32(x: Tensor) -> Tensor:
    """Autocast for what the ops take in float32 too."""
    return x if x.dtype == torch.float32 else autocast(x)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    state: Tensor | None = None,
    scale: float | None = None,
    normalize: bool = False,
    cu_seqlens: Any = None,
) -> tuple[Tensor, Tensor]:
    """`Backend.gated_delta_rule` on tensors, differentiable in q, k, v, g, beta and the state.

    The shapes, options and errors are those of that op, and `cu_seqlens` may be a tensor. If v is
    a transposed `[B, T, Hv, Dv]`, the output is too. There is no forward or second derivative.
    """
    for name, x in (("q", q), ("k", k), ("v", v), ("g", g), ("beta", beta), ("state", state)):
        checked_tensor(name, x, name == "state")
    if _autocasts():
        q, k, v = autocast(q), autocast(k), autocast(v)
        g, beta = _unless_float32(g), _unless_float32(beta)
    scale = scale if scale is None or isinstance(scale, float) else values.number("scale", scale)
    by_token = v.ndim == 4 and bool(v.stride(2) > v.stride(1))
    normalize = values.flag("normalize", normalize)
    return _delta(q, k, v, g, beta, state, cu_seqlens, scale, normalize, by_token)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    state: Tensor | None = None,
    activation: str | None = None,
    cu_seqlens: Any = None,
) -> tuple[Tensor, Tensor]:
    """`Backend.causal_conv1d` on tensors, differentiable in x, the weight, the bias and the state.

    The shapes, options and errors are those of that op, and `cu_seqlens` may be a tensor. There is
    no forward or second derivative.
    """
    for name, given in (("x", x), ("weight", weight), ("bias", bias), ("state", state)):
        checked_tensor(name, given, name in ("bias", "state"))
    if _autocasts():
        x, weight = autocast(x), _unless_float32(weight)
        bias = None if bias is None else _unless_float32(bias)
        state = None if state is None else autocast(state)
    return _conv(x, weight, bias, state, cu_seqlens, recurrent.activation_name(activation))
