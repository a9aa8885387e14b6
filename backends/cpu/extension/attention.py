"""Hands attention and its derivatives to the SIMD extension."""

import threading
from functools import partial
from typing import Any

import numpy as np

from ....backend_api import Kernel
from ....backend_api.calls import (
    AttentionCall,
    AttentionGradients,
    AttentionJvpCall,
    AttentionVjpCall,
)
from ....fallback.attention.tiling import pieces
from ..blas_attention import FEATURES, saturated
from ..primitives import Array, name_of, quietly

NO_FLOAT64 = "computes in float32, so float64 would lose precision"

_SUM_ELEMENTS = 2**24
"""Half-precision dk and dv are summed in float32, for so many elements at a time."""

# `Dtype` in problem.h.
CODES = {"float32": 0, "float16": 1, "bfloat16": 2, "float64": 3, "int8": 5, "fp8": 6}


def kernels(extension: Any, build: int, threads: int) -> list[Kernel]:
    simd = _Attention(extension, build, threads)
    kernel = partial(Kernel, name="simd", features=FEATURES)
    return [
        kernel(op="attention", run=simd.forward, check=_declines),
        kernel(op="cache_attention", run=simd.forward, check=_declines),
        kernel(op="attention_vjp", run=simd.vjp, check=lambda call: _declines(call.forward)),
        kernel(op="attention_jvp", run=simd.jvp, check=lambda call: _declines(call.forward)),
    ]


def _declines(call: AttentionCall) -> str | None:
    return NO_FLOAT64 if call.q.itemsize == 8 or call.k.itemsize == 8 else None


class _Attention:
    def __init__(self, extension: Any, build: int, threads: int) -> None:
        self._extension, self._build, self._threads = extension, build, threads

    def forward(self, call: AttentionCall) -> tuple[Array, Array | None]:
        batch, heads, _, queries, _, _, value_dim = call.sizes
        out = np.empty((batch, heads, queries, value_dim), call.q.dtype)
        lse = np.empty((batch, heads, queries), np.float32) if call.return_lse else None
        self._extension.attention(*self._arguments(call, out, lse))
        return out, lse

    def jvp(self, call: AttentionJvpCall) -> tuple[Array, Array]:
        forward = call.forward
        shape = *forward.q.shape[:3], forward.sizes.value_dim
        out, d_out = (np.zeros(shape, forward.q.dtype) for _ in range(2))
        arguments = self._arguments(forward, out, None)
        self._extension.jvp(*arguments, call.dq, call.dk, call.dv, d_out, None, 0)
        return out, d_out

    @quietly
    def vjp(self, call: AttentionVjpCall) -> AttentionGradients:
        forward, sizes = call.forward, call.forward.sizes
        q, k, v, sinks = forward.q, forward.k, forward.v, forward.sinks
        heads = range(sizes.batch * sizes.kv_heads)
        dq = np.zeros(q.shape, q.dtype)
        dk, dv = (np.zeros((len(heads), *x.shape[2:]), q.dtype) for x in (k, v))
        by_row = None if sinks is None else np.zeros(q.shape[:3], np.float32)
        arguments = self._arguments(forward, call.out, call.lse)
        if q.dtype == np.float32:
            self._extension.vjp(*arguments, dq, dk, dv, call.d_out, by_row, 0)
        else:
            each = sizes.keys * (sizes.head_dim + sizes.value_dim)
            for some in pieces(heads, max(1, _SUM_ELEMENTS // max(1, each))):
                part = slice(some.start, some.stop)
                sums = [np.zeros(x[part].shape, np.float32) for x in (dk, dv)]
                self._extension.vjp(*arguments, dq, *sums, call.d_out, by_row, some.start)
                dk[part], dv[part] = sums
                del sums  # Or two sets would be held at once.
        dsinks = None if by_row is None else by_row.sum((0, 2), np.float64).astype(sinks.dtype)
        return AttentionGradients(dq, dk.reshape(k.shape), dv.reshape(v.shape), None, dsinks)

    def _arguments(self, call: AttentionCall, out: Array, lse: Array | None) -> tuple[Any, ...]:
        """`Arguments` in problem_reader.h."""
        q, bias, extra_bias = call.q, call.bias, call.extra_bias
        pages, codes = call.pages, call.codes
        batch, heads, _, queries, keys, _, _ = call.sizes
        left, right = call.window or (None, None)
        is_long = batch * heads * queries * keys > 2**12
        return (
            self._build,
            self._threads,
            is_long and threading.current_thread() is threading.main_thread(),  # It hears Ctrl-C.
            q,
            call.k,
            call.v,
            out,
            lse,
            CODES[call.dtype],
            CODES[codes.codec if codes else pages.dtype if pages else call.dtype],
            call.scale,
            call.softcap or 0.0,
            -1 if left is None else left,
            0 if call.causal else -1 if right is None else right,
            call.mask,
            bias,
            0 if bias is None else CODES[name_of(bias.dtype)],
            extra_bias,
            0 if extra_bias is None else CODES[name_of(extra_bias.dtype)],
            None if call.alibi_slopes is None else saturated(call.alibi_slopes, np.float32),
            None if call.sinks is None else saturated(call.sinks, np.float32)[None],
            call.q_offset,
            call.q_lengths,
            call.kv_lengths,
            pages and pages.table,
            pages and pages.starts,
            pages.size if pages else 0,
            keys,
            *(codes.scales if codes else (None, None)),
            call.key_positions,
        )
