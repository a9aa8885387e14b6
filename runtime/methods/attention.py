"""`AttentionOps`."""

from collections.abc import Callable
from typing import Any, Literal, Unpack, overload

import numpy as np

from ...backend_api.calls import AttentionGradients
from ...backend_api.checks import arrays, values
from ...backend_api.checks import attention as checks
from ...backend_api.checks.options import LAYOUTS, AttentionOptions, check_names, spells_out
from ...backend_api.dtypes import FLOATS
from ...backend_api.errors import ArgumentError, ArgumentTypeError
from ...backend_api.primitives import AllPrimitives, Array
from ...backend_api.protocols import AttentionOps
from ...fallback.attention import ring, row_sums
from ...fallback.attention.forward import attention_weights
from .. import prepared
from ..cache import reads
from ..cache.state import Cache, own_cache
from .base import Methods, Work


def _split_heads(p: AllPrimitives, x: Any, num_heads: Any) -> Work:
    (batch, length, width), _ = arrays.array(p, "x", x, FLOATS, ("B", "L", "H*D"))
    heads = values.integer("num_heads", num_heads, 1)
    if width % heads:
        raise ArgumentError(f"num_heads is {heads}; it must divide x's last size, {width}")
    shape = batch, length, heads, width // heads
    return lambda x: p.permute(p.reshape(x, shape), (0, 2, 1, 3))


def _merge_heads(p: AllPrimitives, x: Any) -> Work:
    (batch, heads, length, dim), _ = arrays.array(p, "x", x, FLOATS, ("B", "H", "L", "D"))
    shape = batch, length, heads * dim
    return lambda x: p.reshape(p.permute(x, (0, 2, 1, 3)), shape)


class AttentionMethods(Methods[Array], AttentionOps[Array]):
    @overload
    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        return_lse: Literal[False] = False,
        **options: Unpack[AttentionOptions[Array]],
    ) -> Array: ...
    @overload
    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        return_lse: Literal[True],
        **options: Unpack[AttentionOptions[Array]],
    ) -> tuple[Array, Array]: ...
    @overload
    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        return_lse: bool,
        **options: Unpack[AttentionOptions[Array]],
    ) -> Any: ...
    @spells_out()
    def attention(self, q: Array, k: Array, v: Array, **options: Any) -> Any:
        run = self._checked(prepared.attention, (q, k, v, options))
        return run(self._dispatcher, q, k, v, options)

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
        check_names("flash_attention", options)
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
        check_names("flash_attention_fp8", options)
        options.update(mask=mask, scale=scale, causal=causal)
        call = self._record("flash_attention_fp8", (q, k, v, options))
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
        check_names("grouped_query_attention", options)
        if num_kv_groups is not None:
            groups = values.integer("num_kv_groups", num_kv_groups)
            self._expect_kv_heads(q, k, v, options, groups, "num_kv_groups")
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
        check_names("multi_query_attention", options)
        self._expect_kv_heads(q, k, v, options, 1, "multi_query_attention")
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
        check_names("sliding_window_attention", options, without=("window",))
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
        check_names("ring_attention", options, without=LAYOUTS)
        if chunk_size is not None:
            chunk_size = values.integer("chunk_size", chunk_size, 1)
        if progress is not None and not callable(progress):
            raise ArgumentTypeError(f"progress is {values.describe(progress)}; give a function")
        q_shape, dtype = arrays.array(p, "q", q, FLOATS, checks.Q_LAYOUT)
        shapes = self._resident_or_host("k", k, dtype), self._resident_or_host("v", v, dtype)
        sizes = checks.sizes_of(q_shape, *shapes)
        options.update(mask=mask, scale=scale, causal=causal)
        call = checks.with_options(p, sizes, dtype, options)(q, k, v, options)
        out, lse = ring.ring_attention(self._dispatcher, call, chunk_size, progress)
        return (out, lse) if call.return_lse else out

    def merge_attention(
        self, out_a: Array, lse_a: Array, out_b: Array, lse_b: Array
    ) -> tuple[Array, Array]:
        call = self._record("merge_attention", (out_a, lse_a, out_b, lse_b))
        out, lse = self._dispatcher.run("merge_attention", call)
        return out, lse

    def attention_vjp(
        self, q: Array, k: Array, v: Array, out: Array, lse: Array, d_out: Array, **options: Any
    ) -> AttentionGradients:
        d_lse = options.pop("d_lse", None)
        call = self._record("attention_vjp", (q, k, v, options, out, lse, d_out, d_lse))
        dispatcher = self._dispatcher
        if row_sums.needs_exact_sums(call):
            call = row_sums.with_d_lse(dispatcher, call)
            found = dispatcher.run_within("attention_vjp", call, row_sums.exact_vjp, dispatcher)
        else:
            found = dispatcher.run("attention_vjp", call)
        gradients = AttentionGradients(*found)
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
        call = self._record("attention_jvp", (q, k, v, options, dq, dk, dv, dbias, dsinks))
        out, d_out = self._dispatcher.run("attention_jvp", call)
        return out, d_out

    def attention_weights(self, q: Array, k: Array, **options: Any) -> Array:
        operands = q, k, None, options
        call = self._checked(checks.weights, operands)(*operands)
        return self._run_generic("attention_weights", attention_weights, self._p, call)

    def attention_mass(self, q: Array, k: Any, *, layer: int = 0, **options: Any) -> Array:
        """How much attention each key gets: the score that H2O and SnapKV evict by.

        It is `attention_weights` summed over the queries and over each KV head's query heads, in
        linear memory. q `[B, Hq, L, D]` and k `[B, Hkv, S, D]` give `[B, Hkv, S]`, in lse's dtype.
        Packed keys give `[1, Hkv, Tk]`, and the caller's pages a line for each sequence.

        `k` may be a cache. Its `layer` is then read as `cache_attention` reads it, so `causal`
        defaults to True, and S is `cache_length`, with 0 past the end of a shorter row.

        The options and errors are those of `attention`, or of `cache_attention` for a cache.

        Raises:
            ArgumentTypeError: `return_lse` is given.
        """
        if isinstance(k, Cache):
            options.setdefault("causal", True)
            cache = own_cache(self._p, k, "k")
            mass: Array = reads.attend(
                self._dispatcher, self._checked, "attention_mass", q, cache, layer, options
            )
            return mass
        if values.integer("layer", layer):
            raise ArgumentError(f"layer is {layer}, but k is no cache; leave layer out")
        return self._call("attention_mass", (q, k, None, options))

    def softmax_scaled_masked(
        self, scores: Array, scale: float, mask: Array | None = None
    ) -> Array:
        return self._call("softmax_scaled_masked", (scores, mask), (scale,))

    def split_heads(self, x: Array, num_heads: int) -> Array:
        return self._call_generic("split_heads", _split_heads, (x,), (num_heads,))

    def merge_heads(self, x: Array) -> Array:
        return self._call_generic("merge_heads", _merge_heads, (x,))

    def attention_reshape(
        self, qkv: Array, past_key: Array, past_value: Array
    ) -> tuple[Array, Array, Array]:
        call = self._record("attention_reshape", (qkv, past_key, past_value))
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

    def _expect_kv_heads(
        self, q: Array, k: Array, v: Array, options: dict[str, Any], count: int, asker: str
    ) -> None:
        actual = checks.any_operands(self._p, q, k, v, options)[0].kv_heads
        if actual != count:
            raise ArgumentError(f"k has {actual} heads, but {asker} calls for {count}")
