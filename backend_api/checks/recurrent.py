"""Checks of the gated delta rule and the causal convolution."""

from typing import Any

from ..calls import (
    CausalConvCall,
    CausalConvVjpCall,
    DeltaCall,
    DeltaSizes,
    DeltaVjpCall,
    HostInts,
)
from ..dtypes import FLOAT32_MAX, FLOATS, working_dtype
from ..errors import ArgumentError
from ..primitives import AllPrimitives, Shape
from . import Builder, arrays, packing, values


def _sequences(
    p: AllPrimitives, cu_seqlens: Any, name: str, batch: int, tokens: int
) -> tuple[HostInts | None, int]:
    """The checked bounds, if there are any, and the number of sequences."""
    if cu_seqlens is None:
        return None, batch
    if batch != 1:
        raise ArgumentError(f"{name} has a batch of {batch}; with cu_seqlens that must be 1")
    bounds = arrays.host_ints(p, "cu_seqlens", cu_seqlens, 0, tokens)
    if bounds.ndim != 1 or not bounds.size:
        raise ArgumentError(
            f"cu_seqlens has shape {bounds.shape}; it must be N + 1 integers for N sequences"
        )
    packing.expect_running_sum("cu_seqlens", bounds)
    return bounds, len(bounds) - 1


def _expect(p: AllPrimitives, name: str, x: Any, dtypes: set[str], shape: Shape, why: str) -> None:
    arrays.expect_shape(name, arrays.array(p, name, x, dtypes)[0], shape, why)


def _delta_state(p: AllPrimitives, name: str, x: Any, sizes: DeltaSizes, dtype: str) -> None:
    if x is not None:
        why = "[sequences, Hv, Dk, Dv]"
        _expect(p, name, x, {"float32", working_dtype(dtype)}, sizes.state_shape, why)


def delta(
    p: AllPrimitives,
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    state: Any,
    cu_seqlens: Any,
    scale: Any,
    normalize: Any,
) -> Builder[DeltaCall]:
    shape, dtype = arrays.array(p, "q", q, FLOATS, ("B", "Hk", "T", "Dk"))
    batch, key_heads, tokens, key_dim = shape
    arrays.expect_shape("k", arrays.matching(p, "k", k, dtype, "q"), shape, "like q")
    v_shape = arrays.matching(p, "v", v, dtype, "q", ("B", "Hv", "T", "Dv"))
    _, heads, _, value_dim = v_shape
    arrays.expect_shape("v", v_shape, (batch, heads, tokens, value_dim), "with the B and T of q")
    if key_heads == 0 or heads % key_heads:
        raise ArgumentError(f"v has {heads} heads; that must be a multiple of q's {key_heads}")
    gates, _ = arrays.array(p, "g", g, {dtype, "float32"})
    per_channel = gates == (batch, heads, tokens, key_dim)
    if not per_channel:
        why = f"or {(batch, heads, tokens, key_dim)} for a gate on each channel"
        arrays.expect_shape("g", gates, (batch, heads, tokens), why)
    _expect(p, "beta", beta, {dtype, "float32"}, (batch, heads, tokens), "[B, Hv, T]")
    bounds, count = _sequences(p, cu_seqlens, "q", batch, tokens)
    sizes = DeltaSizes(count, key_heads, heads, tokens, key_dim, value_dim)
    arrays.allocatable(sizes.state_shape)
    _delta_state(p, "state", state, sizes, dtype)
    if scale is None:
        scale = max(key_dim, 1) ** -0.5
    scale = values.finite("scale", scale, -FLOAT32_MAX, FLOAT32_MAX)
    normalize = values.flag("normalize", normalize)
    fixed = sizes, dtype, scale, normalize, per_channel, bounds, None, False
    return lambda q, k, v, g, beta, state, cu_seqlens: tuple.__new__(
        DeltaCall, (q, k, v, g, beta, state, *fixed)
    )


def delta_vjp(p: AllPrimitives, d_out: Any, d_state: Any, *arguments: Any) -> Builder[DeltaVjpCall]:
    """`arguments` are those of `delta`."""
    build = delta(p, *arguments)
    forward = build(*arguments[:7])
    _expect(p, "d_out", d_out, {forward.dtype}, p.shape(forward.v), "like v")
    _delta_state(p, "d_state", d_state, forward.sizes, forward.dtype)
    return lambda d_out, d_state, *operands: DeltaVjpCall(build(*operands), d_out, d_state)


def activation_name(value: object) -> str | None:
    if not (value is None or (isinstance(value, str) and value == "silu")):
        raise ArgumentError(f"activation is {values.describe(value)}; it must be None or 'silu'")
    return None if value is None else "silu"


def causal_conv(
    p: AllPrimitives, x: Any, weight: Any, bias: Any, state: Any, cu_seqlens: Any, activation: Any
) -> Builder[CausalConvCall]:
    (batch, tokens, channels), dtype = arrays.array(p, "x", x, FLOATS, ("B", "T", "C"))
    taps, stored = arrays.array(p, "weight", weight, {dtype, "float32"}, ("C", "W"))
    width = max(taps[1], 1)
    arrays.expect_shape("weight", taps, (channels, width), "a line of taps for each channel of x")
    if bias is not None:
        shape = arrays.matching(p, "bias", bias, stored, "weight")
        arrays.expect_shape("bias", shape, (channels,), "one entry for each channel")
    bounds, count = _sequences(p, cu_seqlens, "x", batch, tokens)
    if state is not None:
        shape = arrays.matching(p, "state", state, dtype, "x")
        arrays.expect_shape("state", shape, (count, width - 1, channels), "[sequences, W - 1, C]")
    fixed = activation_name(activation), bounds, None
    return lambda x, weight, bias, state, cu_seqlens: tuple.__new__(
        CausalConvCall, (x, weight, bias, state, *fixed)
    )


def causal_conv_vjp(
    p: AllPrimitives, d_out: Any, d_state: Any, *arguments: Any
) -> Builder[CausalConvVjpCall]:
    """`arguments` are those of `causal_conv`."""
    build = causal_conv(p, *arguments)
    forward = build(*arguments[:5])
    dtypes = {p.dtype_of(forward.x)}
    _expect(p, "d_out", d_out, dtypes, p.shape(forward.x), "like x")
    if d_state is not None:
        shape = forward.state_shape(p.shape(forward.x), p.shape(forward.weight))
        _expect(p, "d_state", d_state, dtypes, shape, "like the state")
    return lambda d_out, d_state, *operands: CausalConvVjpCall(build(*operands), d_out, d_state)
