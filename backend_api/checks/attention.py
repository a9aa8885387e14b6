"""Checks of attention and its helpers."""

from collections.abc import Collection, Mapping
from typing import Any

from ..calls import (
    AttentionCall,
    AttentionJvpCall,
    AttentionReshapeCall,
    AttentionSizes,
    AttentionVjpCall,
    MaskedSoftmaxCall,
    MergeCall,
    Window,
)
from ..dtypes import FLOAT32_MAX, FLOATS, working_dtype
from ..errors import ArgumentError, ArgumentTypeError
from ..primitives import AllPrimitives, Shape
from . import arrays, values
from .arrays import MAX_POSITION

OPTIONS = (
    "scale",
    "causal",
    "window",
    "mask",
    "bias",
    "alibi_slopes",
    "softcap",
    "sinks",
    "q_offset",
    "q_lengths",
    "kv_lengths",
    "return_lse",
)
Q_LAYOUT = ("B", "Hq", "L", "D")
_K_LAYOUT = ("B", "Hkv", "S", "D")
_V_LAYOUT = ("B", "Hkv", "S", "Dv")
_record = tuple.__new__  # From all fields in order. A small call would notice the constructor.


def option_names(op: str, options: Mapping[str, object], without: Collection[str] = ()) -> None:
    for name in options:
        if name not in OPTIONS or name in without:
            usable = ", ".join(option for option in OPTIONS if option not in without)
            raise ArgumentTypeError(f"{op} has no option {name!r}; it takes {usable}")


def sizes_of(q: Shape, k: Shape, v: Shape, keys_name: str = "k") -> AttentionSizes:
    batch, q_heads, queries, head_dim = q
    k_batch, kv_heads, keys, k_dim = k
    if k_batch != batch or k_dim != head_dim:
        raise ArgumentError(
            f"q has shape {q} and {keys_name} {k}; their batch and head sizes (B and D) must agree"
        )
    if k[:3] != v[:3]:
        raise ArgumentError(
            f"k has shape {k} and v {v}; their batch, heads and length (B, Hkv and S) must agree"
        )
    if kv_heads == 0 or q_heads % kv_heads:
        raise ArgumentError(
            f"q has {q_heads} heads and {keys_name} has {kv_heads}; "
            "there must be at least one KV head, and their count must divide q's"
        )
    if batch * q_heads * queries * v[3] >= arrays.MAX_ELEMENTS:
        arrays.allocatable((*q[:3], v[3]))
    return _record(AttentionSizes, (batch, q_heads, kv_heads, queries, keys, head_dim, v[3]))


def operands(p: AllPrimitives, q: Any, k: Any, v: Any) -> tuple[AttentionSizes, str]:
    if p.owns(q) and p.owns(k) and p.owns(v):  # A small call spends much of its time here.
        dtype, q_shape, k_shape, v_shape = p.dtype_of(q), p.shape(q), p.shape(k), p.shape(v)
        if (
            dtype == p.dtype_of(k) == p.dtype_of(v)
            and dtype in FLOATS
            and len(q_shape) == len(k_shape) == len(v_shape) == 4
        ):
            return sizes_of(q_shape, k_shape, v_shape), dtype
    # The same checks one by one, which name what is wrong.
    q_shape, dtype = arrays.array(p, "q", q, FLOATS, Q_LAYOUT)
    k_shape = arrays.matching(p, "k", k, dtype, "q", _K_LAYOUT)
    v_shape = arrays.matching(p, "v", v, dtype, "q", _V_LAYOUT)
    return sizes_of(q_shape, k_shape, v_shape), dtype


def call(
    p: AllPrimitives,
    q: Any,
    k: Any,
    v: Any,
    sizes: AttentionSizes,
    dtype: str,
    scale: Any = None,
    causal: Any = False,
    window: Any = None,
    mask: Any = None,
    bias: Any = None,
    alibi_slopes: Any = None,
    softcap: Any = None,
    sinks: Any = None,
    q_offset: Any = None,
    q_lengths: Any = None,
    kv_lengths: Any = None,
    return_lse: Any = False,
) -> AttentionCall:
    """Check the options of an attention call whose operands have been checked."""
    batch, q_heads, _, queries, keys, head_dim, _ = sizes
    scores = (batch, q_heads, queries, keys)
    extra_bias = None
    if scale is None:
        scale = (head_dim or 1) ** -0.5
    else:
        scale = values.finite("scale", scale, -FLOAT32_MAX, FLOAT32_MAX)
    if window is not None:
        window = window_of(window)
    if bias is not None:
        arrays.expect_broadcast("bias", arrays.array(p, "bias", bias)[0], scores)
        bias = _with_rank(p, bias, 4)
    if mask is not None:
        is_float = arrays.mask_dtype(p, mask, scores) != "bool"
        mask = _with_rank(p, mask, 4)
        if is_float:
            bias, extra_bias = (mask, None) if bias is None else (bias, mask)
            mask = None
    if alibi_slopes is not None:
        shape, _ = arrays.array(p, "alibi_slopes", alibi_slopes)
        if shape not in ((q_heads,), (1, q_heads)):
            why = f"or {(q_heads,)}: one slope a query head"
            arrays.expect_shape("alibi_slopes", shape, (batch, q_heads), why)
        alibi_slopes = _with_rank(p, alibi_slopes, 2)
    if softcap is not None:
        # Both the cap and its reciprocal must be ordinary float32 numbers.
        softcap = values.finite("softcap", softcap, 1e-30, 1e30)
    if sinks is not None:
        shape, _ = arrays.array(p, "sinks", sinks)
        arrays.expect_shape("sinks", shape, (q_heads,), "one logit a query head")
    if q_offset is not None:
        q_offset = arrays.per_row(p, "q_offset", q_offset, batch, -MAX_POSITION, MAX_POSITION)
    if q_lengths is not None:
        q_lengths = arrays.per_row(p, "q_lengths", q_lengths, batch, 0, queries)
    if kv_lengths is not None:
        kv_lengths = arrays.per_row(p, "kv_lengths", kv_lengths, batch, 0, keys)
    if type(causal) is not bool or type(return_lse) is not bool:
        causal, return_lse = values.flag("causal", causal), values.flag("return_lse", return_lse)
    return _record(AttentionCall, (
        q, k, v, sizes, dtype, scale, causal, window, mask, bias, extra_bias, alibi_slopes,
        softcap, sinks, q_offset, q_lengths, kv_lengths, None, return_lse, None, None,
    ))  # fmt: skip


def window_of(window: Any) -> Window | None:
    if not values.is_sequence(window) or len(window) != 2:
        kind = ArgumentError if values.is_sequence(window) else ArgumentTypeError
        raise kind(
            f"window is {values.describe(window)}; it must be (left, right), each a count or None"
        )
    left, right = (
        # No two positions are further apart than the bound, so clamping hides nothing.
        None if side is None else min(values.integer("a side of window", side, 0), 4 * MAX_POSITION)
        for side in window
    )
    return None if left is None and right is None else (left, right)


def _with_rank(p: AllPrimitives, x: Any, rank: int) -> Any:
    shape = p.shape(x)
    return x if len(shape) == rank else p.reshape(x, (1,) * (rank - len(shape)) + shape)


def _differentiated(
    p: AllPrimitives, op: str, q: Any, k: Any, v: Any, options: Mapping[str, Any]
) -> AttentionCall:
    option_names(op, options, without=("return_lse",))
    return call(p, q, k, v, *operands(p, q, k, v), **options)


def vjp(
    p: AllPrimitives,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    d_out: Any,
    options: Mapping[str, Any],
) -> AttentionVjpCall:
    forward = _differentiated(p, "attention_vjp", q, k, v, options)
    rows, why = p.shape(q)[:3], "as attention gives it"
    for name, x in (("out", out), ("d_out", d_out)):
        shape = arrays.matching(p, name, x, forward.dtype, "q")
        arrays.expect_shape(name, shape, (*rows, forward.sizes.value_dim), why)
    shape, _ = arrays.array(p, "lse", lse, (working_dtype(forward.dtype),))
    arrays.expect_shape("lse", shape, rows, why)
    return AttentionVjpCall(forward, out, lse, d_out, options.get("bias") is not None)


def jvp(
    p: AllPrimitives,
    q: Any,
    k: Any,
    v: Any,
    dq: Any,
    dk: Any,
    dv: Any,
    dbias: Any,
    dsinks: Any,
    options: Mapping[str, Any],
) -> AttentionJvpCall:
    forward = _differentiated(p, "attention_jvp", q, k, v, options)
    for name, x, tangent in (("q", q, dq), ("k", k, dk), ("v", v, dv)):
        shape = arrays.matching(p, f"d{name}", tangent, forward.dtype, name)
        arrays.expect_shape(f"d{name}", shape, p.shape(x), f"like {name}")
    for name, tangent in (("bias", dbias), ("sinks", dsinks)):
        if tangent is not None:
            if options.get(name) is None:
                raise ArgumentError(f"d{name} is given without {name}; give both or neither")
            shape, _ = arrays.array(p, f"d{name}", tangent)
            arrays.expect_shape(f"d{name}", shape, p.shape(options[name]), f"like {name}")
    dbias = None if dbias is None else _with_rank(p, dbias, 4)
    return AttentionJvpCall(forward, dq, dk, dv, dbias, dsinks)


def masked_softmax(p: AllPrimitives, scores: Any, scale: Any, mask: Any) -> MaskedSoftmaxCall:
    shape, _ = arrays.array(p, "scores", scores)
    arrays.expect_axes("scores", shape, 1)
    scale = values.finite("scale", scale, -FLOAT32_MAX, FLOAT32_MAX)
    if mask is not None and arrays.mask_dtype(p, mask, shape) != "bool":
        return MaskedSoftmaxCall(scores, scale, bias=mask)
    return MaskedSoftmaxCall(scores, scale, mask=mask)


def merge(p: AllPrimitives, out_a: Any, lse_a: Any, out_b: Any, lse_b: Any) -> MergeCall:
    shape, dtype = arrays.array(p, "out_a", out_a)
    arrays.expect_axes("out_a", shape, 1)
    other = arrays.matching(p, "out_b", out_b, dtype, "out_a")
    arrays.expect_shape("out_b", other, shape, "like out_a")
    for name, lse in (("lse_a", lse_a), ("lse_b", lse_b)):
        lse_shape, _ = arrays.array(p, name, lse, (working_dtype(dtype),))
        arrays.expect_shape(name, lse_shape, shape[:-1], "out_a's without its last axis")
    return MergeCall(out_a, lse_a, out_b, lse_b)


def reshape(p: AllPrimitives, qkv: Any, past_key: Any, past_value: Any) -> AttentionReshapeCall:
    shape, dtype = arrays.array(p, "qkv", qkv, FLOATS, ("S", "3*H*D"))
    heads, dim, past = arrays.matching(p, "past_key", past_key, dtype, "qkv", ("H", "D", "P"))
    value_shape = arrays.matching(p, "past_value", past_value, dtype, "qkv", ("H", "P", "D"))
    why = f"as past_key is [H, D, P] = {(heads, dim, past)}"
    arrays.expect_shape("past_value", value_shape, (heads, past, dim), why)
    arrays.expect_shape("qkv", shape, (shape[0], 3 * heads * dim), why)
    return AttentionReshapeCall(qkv, past_key, past_value)
