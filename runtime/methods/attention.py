"""`AttentionOps`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...backend_api.calls import AttentionGradients
from ...backend_api.checks import arrays, values
from ...backend_api.checks import attention as checks
from ...backend_api.dtypes import FLOATS
from ...backend_api.errors import ArgumentError, ArgumentTypeError
from ...backend_api.primitives import Array
from ...fallback.attention import heads, ring
from ...fallback.attention.forward import attention_weights
from ...fallback.expr import Expr
from .base import Ops


class AttentionMethods(Ops[Array]):
    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        scale: float | None = None,
        causal: bool = False,
        window: Sequence[int | None] | None = None,
        mask: Array | None = None,
        bias: Array | None = None,
        alibi_slopes: Array | None = None,
        softcap: float | None = None,
        sinks: Array | None = None,
        q_offset: Any = None,
        q_lengths: Any = None,
        kv_lengths: Any = None,
        return_lse: bool = False,
    ) -> Any:
        sizes, dtype = checks.operands(self._p, q, k, v)
        call = checks.call(
            self._p, q, k, v, sizes, dtype, scale, causal, window, mask, bias, alibi_slopes,
            softcap, sinks, q_offset, q_lengths, kv_lengths, return_lse,
        )  # fmt: skip
        out, lse = self._dispatcher.run("attention", call)
        return (out, lse) if call.return_lse else out

    def flash_attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        mask: Array | None = None,
        scale: float | None = None,
        causal: bool = False,
        **options: Any,
    ) -> Any:
        checks.option_names("flash_attention", options)
        return self.attention(q, k, v, mask=mask, scale=scale, causal=causal, **options)

    def flash_attention_fp8(
        self,
        q: Array,
        k: Array,
        v: Array,
        mask: Array | None = None,
        scale: float | None = None,
        causal: bool = False,
        **options: Any,
    ) -> Any:
        checks.option_names("flash_attention_fp8", options)
        sizes, dtype = checks.operands(self._p, q, k, v)
        call = checks.call(self._p, q, k, v, sizes, dtype, scale, causal, mask=mask, **options)
        out, lse = self._dispatcher.run("flash_attention_fp8", call)
        return (out, lse) if call.return_lse else out

    def grouped_query_attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        mask: Array | None = None,
        scale: float | None = None,
        causal: bool = False,
        num_kv_groups: int | None = None,
        **options: Any,
    ) -> Any:
        checks.option_names("grouped_query_attention", options)
        if num_kv_groups is not None:
            groups = values.integer("num_kv_groups", num_kv_groups)
            self._expect_kv_heads(q, k, v, groups, "num_kv_groups")
        return self.attention(q, k, v, mask=mask, scale=scale, causal=causal, **options)

    def multi_query_attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        mask: Array | None = None,
        scale: float | None = None,
        causal: bool = False,
        **options: Any,
    ) -> Any:
        checks.option_names("multi_query_attention", options)
        self._expect_kv_heads(q, k, v, 1, "multi_query_attention")
        return self.attention(q, k, v, mask=mask, scale=scale, causal=causal, **options)

    def sliding_window_attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        window_size: int,
        scale: float | None = None,
        **options: Any,
    ) -> Any:
        checks.option_names("sliding_window_attention", options, without=("window",))
        if not values.flag("causal", options.pop("causal", True)):
            raise ArgumentError("causal is False; for a two-sided window use attention(window=...)")
        window = values.integer("window_size", window_size, 1) - 1, 0
        return self.attention(q, k, v, scale=scale, causal=True, window=window, **options)

    def ring_attention(
        self,
        q: Array,
        k: Any,
        v: Any,
        mask: Array | None = None,
        scale: float | None = None,
        causal: bool = False,
        chunk_size: int | None = None,
        *,
        progress: Callable[[int, int], object] | None = None,
        **options: Any,
    ) -> Any:
        p = self._p
        checks.option_names("ring_attention", options)
        if chunk_size is not None:
            chunk_size = values.integer("chunk_size", chunk_size, 1)
        if progress is not None and not callable(progress):
            raise ArgumentTypeError(f"progress is {values.describe(progress)}; give a function")
        q_shape, dtype = arrays.array(p, "q", q, FLOATS, checks.Q_LAYOUT)
        shapes = self._resident_or_host("k", k, dtype), self._resident_or_host("v", v, dtype)
        sizes = checks.sizes_of(q_shape, *shapes)
        call = checks.call(p, q, k, v, sizes, dtype, scale, causal, mask=mask, **options)
        out, lse = ring.ring_attention(self._dispatcher, call, chunk_size, progress)
        return (out, lse) if call.return_lse else out

    def merge_attention(
        self, out_a: Array, lse_a: Array, out_b: Array, lse_b: Array
    ) -> tuple[Array, Array]:
        call = checks.merge(self._p, out_a, lse_a, out_b, lse_b)
        out, lse = self._dispatcher.run("merge_attention", call)
        return out, lse

    def attention_vjp(
        self, q: Array, k: Array, v: Array, out: Array, lse: Array, d_out: Array, **options: Any
    ) -> AttentionGradients:
        call = checks.vjp(self._p, q, k, v, out, lse, d_out, options)
        gradients = AttentionGradients(*self._dispatcher.run("attention_vjp", call))
        if call.wants_dbias:  # The record has it at rank 4.
            shape = self._p.shape(options["bias"])
            gradients = gradients._replace(dbias=self._p.reshape(gradients.dbias, shape))
        return gradients

    def attention_jvp(
        self,
        q: Array,
        k: Array,
        v: Array,
        dq: Array,
        dk: Array,
        dv: Array,
        *,
        dbias: Array | None = None,
        dsinks: Array | None = None,
        **options: Any,
    ) -> tuple[Array, Array]:
        call = checks.jvp(self._p, q, k, v, dq, dk, dv, dbias, dsinks, options)
        out, d_out = self._dispatcher.run("attention_jvp", call)
        return out, d_out

    def attention_weights(self, q: Array, k: Array, **options: Any) -> Array:
        checks.option_names("attention_weights", options, without=("return_lse",))
        sizes, dtype = checks.operands(self._p, q, k, k)
        call = checks.call(self._p, q, k, None, sizes._replace(value_dim=1), dtype, **options)
        return self._run_generic("attention_weights", attention_weights, self._p, call)

    def softmax_scaled_masked(
        self, scores: Array, scale: float, mask: Array | None = None
    ) -> Array:
        call = checks.masked_softmax(self._p, scores, scale, mask)
        return self._run("softmax_scaled_masked", call)

    def split_heads(self, x: Array, num_heads: int) -> Array:
        shape, _ = arrays.array(self._p, "x", x, FLOATS, ("B", "L", "H*D"))
        count = values.integer("num_heads", num_heads, 1)
        if shape[2] % count:
            raise ArgumentError(f"num_heads is {count}; it must divide x's last size, {shape[2]}")
        return self._run_generic("split_heads", heads.split_heads, Expr(self._p, x), count)

    def merge_heads(self, x: Array) -> Array:
        arrays.array(self._p, "x", x, FLOATS, ("B", "H", "L", "D"))
        return self._run_generic("merge_heads", heads.merge_heads, Expr(self._p, x))

    def attention_reshape(
        self, qkv: Array, past_key: Array, past_value: Array
    ) -> tuple[Array, Array, Array]:
        call = checks.reshape(self._p, qkv, past_key, past_value)
        q, k, v = self._dispatcher.run("attention_reshape", call)
        return q, k, v

    def _resident_or_host(self, name: str, x: Any, dtype: str) -> tuple[int, ...]:
        """The shape of K or V. One on the host isn't read."""
        layout = "B", "Hkv", "S", "D"
        if self._p.owns(x) or not isinstance(x, np.ndarray):
            return arrays.matching(self._p, name, x, dtype, "q", layout)
        if x.dtype.name != dtype:
            raise ArgumentTypeError(f"{name} has dtype {x.dtype}, but q has {dtype}; cast q")
        arrays.expect_layout(name, x.shape, layout)
        return tuple(x.shape)

    def _expect_kv_heads(self, q: Array, k: Array, v: Array, count: int, asker: str) -> None:
        actual = checks.operands(self._p, q, k, v)[0].kv_heads
        if actual != count:
            raise ArgumentError(f"k has {actual} heads, but {asker} calls for {count}")
