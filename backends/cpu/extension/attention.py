"""Hands attention, its derivatives and its mass to the SIMD extension."""

from functools import partial
from typing import Any, SupportsIndex

import numpy as np

from ....backend_api import Kernel, dropout
from ....backend_api.calls import (
    AttentionCall,
    AttentionGradients,
    AttentionJvpCall,
    AttentionVjpCall,
)
from ....backend_api.plan import AttentionPlan, plan_of
from ....fallback.attention.tiling import pieces
from ....runtime.outputs import output_allocator
from ....runtime.prepared import Attend, Preparable
from ..blas_attention import saturated
from ..primitives import Array, name_of, quietly
from .calls import NO_FLOAT64, on_main_thread
from .elementwise import SimdPrimitives

_SUM_ELEMENTS = 2**24
"""Half-precision dk and dv are summed in float32, for so many elements at a time."""

_FEATURES = frozenset({
    "causal", "window", "mask", "bias", "extra_bias", "alibi_slopes", "softcap", "sinks",
    "q_offset", "q_lengths", "kv_lengths", "pages", "return_lse", "codes", "key_positions",
    "cu_seqlens_q", "cu_seqlens_k", "block_table", "key_centers",
    "key_range", "block_mask", "block_size", "dropout_p", "seed",
})  # fmt: skip


def kernels(extension: Any, build: int, threads: SupportsIndex) -> list[Kernel]:
    simd = _Attention(extension, build, threads)
    kernel = partial(Kernel, name="simd", features=_FEATURES)
    forward = Preparable(simd.forward)
    forward.prepare = simd.prepared
    return [
        kernel(op="attention", run=forward, check=_declines),
        kernel(op="cache_attention", run=simd.forward, check=_declines),
        kernel(op="attention_mass", run=simd.mass, check=_declines),
        kernel(
            op="attention_vjp",
            run=simd.vjp,
            check=lambda call: _declines(call.forward),
            features=_FEATURES | {"d_lse", "wants_dbias"},
        ),
        kernel(op="attention_jvp", run=simd.jvp, check=lambda call: _declines(call.forward)),
    ]


def _declines(call: AttentionCall) -> str | None:
    return NO_FLOAT64 if call.q.itemsize == 8 or call.k.itemsize == 8 else None


class _Attention:
    def __init__(self, extension: Any, build: int, threads: SupportsIndex) -> None:
        self._extension, self._build, self._threads = extension, build, threads
        self._simd = SimdPrimitives(extension, build, threads)

    def forward(self, call: AttentionCall) -> tuple[Array, Array | None]:
        batch, heads, _, queries, _, _, value_dim = call.sizes
        out = output_allocator.get()((batch, heads, queries, value_dim), call.q.dtype)
        lse = np.empty((batch, heads, queries), np.float32) if call.return_lse else None
        self._extension.attention(self._arguments(call, out, lse))
        return out, lse

    def prepared(self, call: AttentionCall) -> Attend:
        arguments = self._arguments(call._replace(q=None, k=None, v=None), None, None)
        batch, heads, _, queries, _, _, value_dim = call.sizes
        shape, run = (batch, heads, queries, value_dim), self._extension.attention
        is_long = "interruptible" in arguments

        def attend(q: Array, k: Array, v: Array, out: Array | None = None) -> Array:
            given = arguments.copy()
            out = output_allocator.get()(shape, q.dtype) if out is None else out
            given["q"], given["k"], given["v"], given["out"] = q, k, v, out
            if is_long:
                given["interruptible"] = on_main_thread()
            run(given)
            return out

        return attend

    def mass(self, call: AttentionCall) -> Array:
        plan, sizes = plan_of(call), call.sizes
        lines = sizes.batch if plan.page_table is None else len(plan.sequences)
        mass = np.zeros((lines, sizes.kv_heads, sizes.keys), np.float32)
        arguments = self._arguments(call, None, None) | {"v": None, "v_scales": None}
        self._extension.mass(**arguments, mass=mass)
        return mass

    def jvp(self, call: AttentionJvpCall) -> tuple[Array, Array]:
        forward = call.forward
        shape = *forward.q.shape[:3], forward.sizes.value_dim
        out, d_out = (np.zeros(shape, forward.q.dtype) for _ in range(2))
        arguments = self._arguments(forward, out, None)
        self._extension.jvp(**arguments, dq=call.dq, dk=call.dk, dv=call.dv, d_out=d_out)
        return out, d_out

    @quietly
    def vjp(self, call: AttentionVjpCall) -> AttentionGradients:
        forward, sizes = call.forward, call.forward.sizes
        q, k, v, sinks = forward.q, forward.k, forward.v, forward.sinks
        heads = range(sizes.batch * sizes.kv_heads)
        dq = np.zeros(q.shape, q.dtype)
        dk, dv = (np.empty((len(heads), *x.shape[2:]), q.dtype) for x in (k, v))
        by_row = None if sinks is None else np.zeros(q.shape[:3], np.float32)
        dbias = np.empty(forward.bias.shape, np.float32) if call.wants_dbias else None
        arguments = self._arguments(forward, call.out, call.lse)
        arguments.update(d_out=call.d_out, d_lse=call.d_lse, dq=dq, d_bias=dbias, d_sinks=by_row)
        if q.dtype == np.float32:
            self._extension.vjp(**arguments, dk=dk, dv=dv, first_head=0)
        else:
            each = sizes.keys * (sizes.head_dim + sizes.value_dim)
            for some in pieces(heads, max(1, _SUM_ELEMENTS // max(1, each))) or [heads]:
                part = slice(some.start, some.stop)
                sums = [np.empty(x[part].shape, np.float32) for x in (dk, dv)]
                self._extension.vjp(**arguments, dk=sums[0], dv=sums[1], first_head=some.start)
                self._simd.apply.fill(dk[part], "cast", sums[0])
                self._simd.apply.fill(dv[part], "cast", sums[1])
                del sums  # Or two sets would be held at once.
        dsinks = None if by_row is None else by_row.sum((0, 2), np.float64).astype(sinks.dtype)
        dbias = None if dbias is None else self._simd.cast(dbias, name_of(forward.bias.dtype))
        return AttentionGradients(dq, dk.reshape(k.shape), dv.reshape(v.shape), dbias, dsinks)

    def _arguments(
        self, call: AttentionCall, out: Array | None, lse: Array | None
    ) -> dict[str, Any]:
        """What problem_reader.h reads. It refuses a name that it has no use for."""
        plan, pages, codes = plan_of(call), call.pages, call.codes
        arguments = plan.derived(self, self._planned).copy()
        arguments["q"], arguments["k"], arguments["v"] = call.q, call.k, call.v
        arguments["q_dtype"] = arguments["kv_dtype"] = call.dtype
        arguments["out"], arguments["scale"] = out, call.scale
        if "interruptible" in arguments:
            arguments["interruptible"] = on_main_thread()
        if lse is not None:
            arguments["lse"] = lse
        if call.softcap is not None:
            arguments["softcap"] = call.softcap
        if call.mask is not None:
            arguments["mask"] = call.mask
        if call.block_size is not None:
            arguments["block_mask"] = call.block_mask
            arguments["block_queries"], arguments["block_keys"] = call.block_size
        if call.seed is not None:
            arguments["row_counter"], arguments["key_counter"] = dropout.counters(call.seed)
            arguments["threshold"] = dropout.threshold(call.dropout_p)
            arguments["kept_scale"] = dropout.kept_scale(call.dropout_p)
        if call.bias is not None:
            arguments.update(bias=call.bias, bias_dtype=name_of(call.bias.dtype))
        if (extra := call.extra_bias) is not None:
            arguments.update(extra_bias=extra, extra_bias_dtype=name_of(extra.dtype))
        if call.alibi_slopes is not None:
            arguments["slopes"] = saturated(call.alibi_slopes, np.float32)
        if call.sinks is not None:
            arguments["sinks"] = saturated(call.sinks, np.float32)[None]
        if pages is not None:
            arguments["kv_dtype"] = pages.dtype if codes is None else codes.codec
        if codes is not None:
            arguments["k_scales"], arguments["v_scales"] = codes.scales
        if call.key_centers is not None:
            names = "key_centers", "center_keys", "center_bounds"
            arguments.update(zip(names, call.key_centers, strict=True))
        return arguments

    def _planned(self, plan: AttentionPlan) -> dict[str, Any]:
        """The arguments that are the same for every call of a plan."""
        sizes, pages = plan.sizes, plan.pages
        is_long = sizes.batch * sizes.q_heads * sizes.queries * sizes.keys > 2**12
        arguments = {
            "build": self._build,
            "threads": self._threads,
            "interruptible": is_long or None,
            "keys": sizes.keys,
            "sequences": plan.sequences,
            "is_packed": plan.is_packed or None,
            "left": plan.left,
            "right": plan.right,
            "table": plan.page_table,
            "page_size": pages and pages.size,
            "key_positions": plan.key_positions,
            "key_range": plan.key_range,
        }
        given = {name: value for name, value in arguments.items() if value is not None}
        # With these already there, a call's copy of the dictionary needn't grow.
        return dict.fromkeys(("q", "k", "v", "q_dtype", "kv_dtype", "out", "scale")) | given
