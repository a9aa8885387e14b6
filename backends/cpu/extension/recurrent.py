"""Hands the gated delta rule, the causal convolution and their vjps to the SIMD extension."""

from collections.abc import Callable
from threading import get_ident

import numpy as np

from ....backend_api import Kernel
from ....backend_api.calls import (
    CausalConvCall,
    CausalConvGradients,
    CausalConvVjpCall,
    DeltaCall,
    DeltaGradients,
    DeltaVjpCall,
    HostInts,
)
from ....fallback.recurrent.sequences import sequence_table
from ..primitives import Array, name_of
from .calls import INVARIANT, NO_FLOAT64, Run, Simd, main_thread

_DELTA_FEATURES = frozenset({"normalize", "per_channel", "cu_seqlens"})
_CONV_FEATURES = frozenset({"bias", "state", "activation", "cu_seqlens"})
_MAX_WIDTH, _MAX_HEADS = 2**16, 2**12  # As in recurrent_methods.cpp.


def kernels(simd: Simd) -> list[Kernel]:
    return [
        simd.kernel("gated_delta_rule", _delta, _DELTA_FEATURES | INVARIANT | {"slots"}),
        simd.kernel("gated_delta_rule_vjp", _delta_vjp, _DELTA_FEATURES | {"d_state"}),
        simd.kernel("causal_conv1d", _conv, _CONV_FEATURES | INVARIANT | {"slots"}),
        simd.kernel("causal_conv1d_vjp", _conv_vjp, _CONV_FEATURES | {"d_state"}),
    ]


def _allocator(cu_seqlens: HostInts | None, tokens: int) -> Callable[..., Array]:
    """The extension writes nothing for tokens past the last sequence."""
    return np.empty if cu_seqlens is None or cu_seqlens[-1] == tokens else np.zeros


def _laid_out_like(x: Array, allocate: Callable[..., Array]) -> Array:
    """Models keep `[B, T, H, D]`, and then need no copy to join the result's heads."""
    if x.ndim == 4 and x.strides[2] > x.strides[1]:
        return allocate(x.swapaxes(1, 2).shape, x.dtype).swapaxes(1, 2)
    return allocate(x.shape, x.dtype)


def _bound_delta(simd: Simd, function: str, call: DeltaCall) -> Run | str:
    _, _, heads, tokens, *widths = call.sizes
    if call.dtype == "float64":
        return NO_FLOAT64
    if not (0 < heads <= _MAX_HEADS and min(widths) > 0 and max(widths) <= _MAX_WIDTH):
        return f"takes 1 to {_MAX_HEADS} heads, of sizes from 1 to {_MAX_WIDTH}"
    return simd.bound(
        function,
        dtype=call.dtype,
        g_dtype=name_of(call.g.dtype),
        beta_dtype=name_of(call.beta.dtype),
        scale=call.scale,
        normalize=call.normalize,
        per_channel=call.per_channel,
        is_invariant=call.invariant or None,
        sequences=sequence_table(call, len(call.q), tokens),
    )


def _delta(simd: Simd, call: DeltaCall) -> Run | str:
    if isinstance(fill := _bound_delta(simd, "delta_rule", call), str):
        return fill
    state_shape, tokens = call.sizes.state_shape, call.sizes.tokens
    allocate = _allocator(call.cu_seqlens, tokens)

    def run(call: DeltaCall) -> tuple[Array, Array]:
        q, k, v, g, beta, state = call[:6]
        out = allocate(v.shape, v.dtype) if tokens == 1 else _laid_out_like(v, allocate)
        last = np.empty(state_shape, np.float32) if call.slots is None else state
        listens = tokens > 1 and get_ident() == main_thread.ident
        fill(
            q=q,
            k=k,
            v=v,
            g=g,
            beta=beta,
            state=state,
            out=out,
            last_state=last,
            interruptible=listens,
        )
        return out, last

    return run


def _delta_vjp(simd: Simd, call: DeltaVjpCall) -> Run | str:
    if isinstance(fill := _bound_delta(simd, "delta_rule_vjp", call.forward), str):
        return fill
    sizes = call.forward.sizes
    allocate = _allocator(call.forward.cu_seqlens, sizes.tokens)

    def run(call: DeltaVjpCall) -> DeltaGradients:
        operands = dict(zip(DeltaCall._fields, call.forward[:5], strict=False))
        gradients = {f"d{name}": _laid_out_like(x, allocate) for name, x in operands.items()}
        gradients["dstate"] = np.empty(sizes.state_shape, np.float32)
        given = {"state": call.forward.state, "d_out": call.d_out, "d_last_state": call.d_state}
        fill(**operands, **given, **gradients, interruptible=get_ident() == main_thread.ident)
        return DeltaGradients(**gradients)

    return run


def _bound_conv(simd: Simd, function: str, call: CausalConvCall) -> Run | str:
    x, weight, state = call.x, call.weight, call.x if call.state is None else call.state
    if x.itemsize == 8 or state.itemsize == 8:
        return NO_FLOAT64
    if not len(weight) or weight.shape[1] > _MAX_WIDTH:
        return f"takes at least one channel, and at most {_MAX_WIDTH} taps"
    return simd.bound(
        function,
        dtype=name_of(x.dtype),
        weight_dtype=name_of(weight.dtype),
        state_dtype=name_of(state.dtype),
        silu=call.activation is not None,
        sequences=sequence_table(call, *x.shape[:2]),
    )


def _conv(simd: Simd, call: CausalConvCall) -> Run | str:
    if isinstance(fill := _bound_conv(simd, "causal_conv", call), str):
        return fill
    allocate = _allocator(call.cu_seqlens, call.x.shape[1])
    state_shape = call.state_shape(call.x.shape, call.weight.shape)

    def run(call: CausalConvCall) -> tuple[Array, Array]:
        x, weight, bias, state = call[:4]
        out = allocate(x.shape, x.dtype)
        last = np.empty(state_shape, x.dtype) if call.slots is None else state
        fill(x=x, weight=weight, bias=bias, state=state, out=out, last_state=last)
        return out, last

    return run


def _conv_vjp(simd: Simd, call: CausalConvVjpCall) -> Run | str:
    forward = call.forward
    if isinstance(fill := _bound_conv(simd, "causal_conv_vjp", forward), str):
        return fill
    allocate = _allocator(forward.cu_seqlens, forward.x.shape[1])
    state_shape = forward.state_shape(forward.x.shape, forward.weight.shape)

    def run(call: CausalConvVjpCall) -> CausalConvGradients:
        x, weight, bias, state = call.forward[:4]
        gradients = CausalConvGradients(
            dx=allocate(x.shape, x.dtype),
            dweight=np.empty(weight.shape, weight.dtype),
            dbias=None if bias is None else np.empty(bias.shape, bias.dtype),
            dstate=np.empty(state_shape, x.dtype),
        )
        given = {"state": state, "d_out": call.d_out, "d_last_state": call.d_state}
        listens = get_ident() == main_thread.ident
        fill(x=x, weight=weight, bias=bias, **given, **gradients._asdict(), interruptible=listens)
        return gradients

    return run
