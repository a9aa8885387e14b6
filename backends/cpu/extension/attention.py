"""Hands attention, its derivatives and its mass to the SIMD extension."""

from collections.abc import Callable
from threading import get_ident
from typing import Any

import numpy as np

from ....backend_api import Kernel, dropout
from ....backend_api.calls import (
    AttentionCall,
    AttentionGradients,
    AttentionJvpCall,
    AttentionVjpCall,
    MergeCall,
    ModGradients,
)
from ....backend_api.codes import sides_of
from ....backend_api.plan import AttentionPlan
from ....fallback.attention.forward import refuse_faults
from ....fallback.attention.mod_arrays import packed_floats, unpacked
from ....fallback.attention.tiling import pieces
from ....runtime.outputs import output_allocator
from ..blas_attention import saturated
from ..primitives import Array, name_of, quietly
from . import mods
from .calls import INVARIANT, NO_FLOAT64, Run, Simd, as_matrix, main_thread
from .primitives import SimdPrimitives

_SUM_ELEMENTS = 2**24
"""Half-precision dk and dv are summed in float32, for so many elements at a time."""

_FEATURES = frozenset({
    "causal", "window", "mask", "bias", "extra_bias", "alibi_slopes", "softcap", "sinks",
    "q_offset", "q_lengths", "kv_lengths", "pages", "return_lse", "codes", "key_positions",
    "cu_seqlens_q", "cu_seqlens_k", "block_table", "key_centers",
    "key_range", "block_mask", "block_size", "dropout_p", "seed", "key_indices",
    "mods", "mod_origins",
})  # fmt: skip


def kernels(simd: Simd) -> list[Kernel]:
    return [
        simd.kernel("attention", _forward, _FEATURES | INVARIANT | {"return_max"}),
        simd.kernel("cache_attention", _forward, _FEATURES | INVARIANT | {"return_max"}),
        simd.kernel("attention_mass", _mass, _FEATURES),
        simd.kernel(
            "attention_vjp", _vjp, _FEATURES | {"d_lse", "wants_dbias", "wants_dmod_arrays"}
        ),
        simd.kernel("attention_jvp", _jvp, _FEATURES | {"dmod_arrays"}),
        simd.kernel("merge_attention", _merge, INVARIANT),
    ]


def _forward(simd: Simd, call: AttentionCall) -> Run | str:
    if reason := _declines(call):
        return reason
    batch, heads, _, queries, _, _, value_dim = call.sizes
    shape, dtype, wants_lse = (batch, heads, queries, value_dim), call.q.dtype, call.return_lse
    attend, has_options = _bound(simd, "attention", call), bool(_options(call))
    lse_shape = call.lse_shape

    def run(call: AttentionCall, out: Any = None) -> tuple[Any, Array | None]:
        """Given `out`, that and q, k and v may be a framework's tensors on the CPU."""
        out = output_allocator.get()(shape, dtype) if out is None else out
        lse = np.empty(lse_shape, np.float32) if wants_lse else None
        if has_options:
            attend(**_operands(call), out=out, lse=lse)
            if call.mods is not None:
                _refuse_faults(call, out[..., :1] if lse is None else lse)
        else:
            is_main = get_ident() == main_thread.ident
            attend(q=call.q, k=call.k, v=call.v, out=out, lse=lse, interruptible=is_main)
        return out, lse

    run.takes_tensors = True  # type: ignore[attr-defined]
    return run


def _mass(simd: Simd, call: AttentionCall) -> Run | str:
    if reason := _declines(call):
        return reason
    table = call.block_table if call.pages is None else call.pages.table
    sizes, add_mass = call.sizes, _bound(simd, "mass", call)
    shape = sizes.batch if table is None else len(table), sizes.kv_heads, sizes.keys

    def run(call: AttentionCall) -> Array:
        mass = np.zeros(shape, np.float32)
        add_mass(**_operands(call) | {"v": None, "v_scales": None}, mass=mass)
        _refuse_faults(call, mass)
        return mass

    return run


def _jvp(simd: Simd, call: AttentionJvpCall) -> Run | str:
    if reason := _declines(call.forward):
        return reason
    shape = *call.forward.q.shape[:3], call.forward.sizes.value_dim
    jvp = _bound(simd, "jvp", call.forward)

    def run(call: AttentionJvpCall) -> tuple[Array, Array]:
        out, d_out = (np.zeros(shape, call.forward.q.dtype) for _ in range(2))
        arguments, given = _operands(call.forward), call.forward.mods
        if given is not None and call.dmod_arrays:
            tangents = packed_floats(mods.PRIMITIVES, given.arrays, "float32", call.dmod_arrays)
            arguments["mod_tangents"] = tangents
        jvp(**arguments, dq=call.dq, dk=call.dk, dv=call.dv, out=out, d_out=d_out)
        _refuse_faults(call.forward, out[..., :1])
        return out, d_out

    return run


def _vjp(simd: Simd, call: AttentionVjpCall) -> Run | str:
    if reason := _declines(call.forward):
        return reason
    vjp, p, sizes = _bound(simd, "vjp", call.forward), SimdPrimitives(simd), call.forward.sizes
    heads = range(sizes.batch * sizes.kv_heads)
    heads_at_once = max(1, _SUM_ELEMENTS // max(1, sizes.keys * (sizes.head_dim + sizes.value_dim)))

    @quietly
    def run(call: AttentionVjpCall) -> AttentionGradients | ModGradients:
        forward = call.forward
        q, k, v, sinks = forward.q, forward.k, forward.v, forward.sinks
        dq = np.zeros(q.shape, q.dtype)
        dk, dv = (np.empty((len(heads), *x.shape[2:]), q.dtype) for x in (k, v))
        by_row = None if sinks is None else np.zeros(q.shape[:3], np.float32)
        dbias = np.empty(forward.bias.shape, np.float32) if call.wants_dbias else None
        arguments = _operands(forward) | {"out": call.out, "lse": call.lse}
        arguments.update(d_out=call.d_out, d_lse=call.d_lse, dq=dq, d_bias=dbias, d_sinks=by_row)
        if call.wants_dmod_arrays:
            arguments["mod_sums"] = np.zeros(len(arguments["mod_floats"]))
        if q.dtype == np.float32:
            vjp(**arguments, dk=dk, dv=dv, first_head=0)
        else:
            for some in pieces(heads, heads_at_once) or [heads]:
                part = slice(some.start, some.stop)
                sums = [np.empty(x[part].shape, np.float32) for x in (dk, dv)]
                vjp(**arguments, dk=sums[0], dv=sums[1], first_head=some.start)
                p.fill(dk[part], "cast", sums[0])
                p.fill(dv[part], "cast", sums[1])
                del sums  # Or two sets would be held at once.
        dsinks = None if by_row is None else by_row.sum((0, 2), np.float64).astype(sinks.dtype)
        dbias = None if dbias is None else p.cast(dbias, name_of(forward.bias.dtype))
        _refuse_faults(forward, dq[..., :1])
        gradients = AttentionGradients(dq, dk.reshape(k.shape), dv.reshape(v.shape), dbias, dsinks)
        if forward.mods is None or not call.wants_dmod_arrays:
            return gradients
        each = unpacked(mods.PRIMITIVES, forward.mods.arrays, arguments["mod_sums"])
        return ModGradients(*gradients, each)

    return run


def _merge(simd: Simd, call: MergeCall) -> Run | str:
    if call.out_a.itemsize == 8 or call.lse_a.itemsize == 8:
        return NO_FLOAT64
    merge = simd.bound("merge", dtype=name_of(call.out_a.dtype))

    def run(call: MergeCall) -> tuple[Array, Array]:
        out, lse = (
            np.empty(call.out_a.shape, call.out_a.dtype),
            np.empty(call.lse_a.shape, np.float32),
        )
        if out.ndim > 4:
            flat = run(
                MergeCall(
                    as_matrix(call.out_a),
                    call.lse_a.ravel(),
                    as_matrix(call.out_b),
                    call.lse_b.ravel(),
                )
            )
            return flat[0].reshape(out.shape), flat[1].reshape(lse.shape)
        lses = {
            "lse_a": call.lse_a[..., None],
            "lse_b": call.lse_b[..., None],
            "lse": lse[..., None],
        }
        merge(out_a=call.out_a, out_b=call.out_b, out=out, **lses)
        return out, lse

    return run


def _refuse_faults(call: AttentionCall, by_row: Array) -> None:
    """The kernel marks a fault with NaN, and the fallback finds out whether that was the cause."""
    if call.mods is not None and call.mods.program.fault is not None and np.isnan(by_row).any():
        refuse_faults(mods.PRIMITIVES, call)


def _declines(call: AttentionCall) -> str | None:
    for name in () if call.key_indices is None else ("mask", "bias", "block_mask", "dropout_p"):
        if getattr(call, "seed" if name == "dropout_p" else name) is not None:
            return f"does not handle {name} beside key_indices"
    return NO_FLOAT64 if call.q.itemsize == 8 or call.k.itemsize == 8 else None


def _bound(simd: Simd, function: str, call: AttentionCall) -> Callable[..., None]:
    """problem_reader.h reads these and the operands. It refuses a name that it has no use for."""
    plan, pages, codes = AttentionPlan(call), call.pages, call.codes
    constants = {
        "q_dtype": call.dtype,
        "kv_dtype": sides_of(codes.codec)[0] if codes else pages.dtype if pages else call.dtype,
        "keys": call.sizes.keys,
        "scale": call.scale,
        "softcap": call.softcap,
        "sequences": plan.sequences,
        "is_packed": plan.is_packed,
        "is_invariant": call.invariant or None,
        "wants_max": call.return_max or None,
        "left": plan.left,
        "right": plan.right,
        "table": plan.page_table,
        "page_size": pages and pages.size,
        "key_positions": plan.key_positions,
        "key_range": plan.key_range,
    }
    if codes is not None and call.v is not None:
        constants |= {"v_codec": sides_of(codes.codec)[1], "value_dim": call.sizes.value_dim}
    if call.mods is not None:
        constants |= mods.code_of(call.mods.program) | {"mod_lines": plan.mod_lines}
    if call.block_size is not None:
        constants["block_queries"], constants["block_keys"] = call.block_size
    if call.seed is not None:
        constants["threshold"] = dropout.threshold(call.dropout_p)
        constants["kept_scale"] = dropout.kept_scale(call.dropout_p)
    if call.key_indices is not None:
        constants["has_long_indices"] = call.key_indices.itemsize == 8
    if call.bias is not None:
        constants["bias_dtype"] = name_of(call.bias.dtype)
    if call.extra_bias is not None:
        constants["extra_bias_dtype"] = name_of(call.extra_bias.dtype)
    return simd.bound(function, **{name: x for name, x in constants.items() if x is not None})


def _operands(call: AttentionCall) -> dict[str, Any]:
    is_main = get_ident() == main_thread.ident
    return {"q": call.q, "k": call.k, "v": call.v, "interruptible": is_main, **_options(call)}


def _options(call: AttentionCall) -> dict[str, Any]:
    """What may differ between the calls of a bound kernel, beside q, k and v."""
    found = {} if call.mods is None else mods.operands_of(call.mods)
    for name in ("mask", "block_mask", "bias", "extra_bias", "key_indices"):
        if (array := getattr(call, name)) is not None:
            found[name] = array
    if call.seed is not None:
        found["row_counter"], found["key_counter"] = dropout.counters(call.seed)
    if call.alibi_slopes is not None:
        found["slopes"] = saturated(call.alibi_slopes, np.float32)
    if call.sinks is not None:
        found["sinks"] = saturated(call.sinks, np.float32)[None]
    if call.codes is not None:
        found["k_scales"], found["v_scales"] = call.codes.scales
    if call.key_centers is not None:
        found["key_centers"], found["center_keys"], found["center_bounds"] = call.key_centers
    return found
