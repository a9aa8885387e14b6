"""`AttentionOps`."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Unpack, cast, overload

import numpy as np

from ...backend_api.calls import AttentionGradients, ModGradients
from ...backend_api.checks import arrays, values
from ...backend_api.checks import attention as checks
from ...backend_api.checks.options import (
    LAYOUTS,
    MOD_OPTIONS,
    AttentionOptions,
    check_names,
    spells_out,
)
from ...backend_api.dtypes import FLOATS
from ...backend_api.errors import ArgumentError, ArgumentTypeError
from ...backend_api.primitives import AllPrimitives, Array
from ...backend_api.protocols import AttentionOps
from ...fallback.attention import ring
from ...fallback.attention.forward import attention_weights
from .. import modded
from ..binders import Work, generic
from ..cache.state import Cache, own_cache
from ..dispatch import BINDERS, Arguments, Bound, Dispatcher
from ..stand_ins import mapped, peeked
from .base import Methods


@generic("split_heads")
def _split_heads(p: AllPrimitives, x: Any, num_heads: Any) -> Work:
    (batch, length, width), _ = arrays.array(p, "x", x, FLOATS, ("B", "L", "H*D"))
    heads = values.integer("num_heads", num_heads, 1)
    if width % heads:
        raise ArgumentError(f"num_heads is {heads}; it must divide x's last size, {width}")
    shape = batch, length, heads, width // heads
    return lambda x: p.permute(p.reshape(x, shape), (0, 2, 1, 3))


@generic("merge_heads")
def _merge_heads(p: AllPrimitives, x: Any) -> Work:
    (batch, heads, length, dim), _ = arrays.array(p, "x", x, FLOATS, ("B", "H", "L", "D"))
    shape = batch, length, heads * dim
    return lambda x: p.reshape(p.permute(x, (0, 2, 1, 3)), shape)


@generic("attention_weights")
def _weights(p: AllPrimitives, q: Any, k: Any, options: dict[str, Any]) -> Work:
    checks.weights(p, q, k, options)
    return lambda q, k, options: attention_weights(p, checks.weights(p, q, k, options))


def _resident_or_host(p: AllPrimitives, name: str, x: Any, dtype: str) -> tuple[int, ...]:
    """The shape of K or V. One on the host isn't read."""
    layout = "B", "Hkv", "S", "D"
    if p.owns(x) or not isinstance(x, np.ndarray):
        return arrays.matching(p, name, x, dtype, "q", layout)
    if x.dtype.name != dtype:
        raise ArgumentTypeError(f"{name} has dtype {x.dtype}, but q has {dtype}; cast q")
    arrays.expect_layout(name, x.shape, layout)
    return tuple(x.shape)


def _bind_ring(dispatcher: Dispatcher, op: str, _: Arguments, settings: Arguments) -> Bound:
    """K and V may be on the host, where no signature covers them, so every call is checked."""
    p, (chunk_size,) = dispatcher.primitives, settings
    if chunk_size is not None:
        chunk_size = values.integer("chunk_size", chunk_size, 1)
    if dispatcher.invariant is not None:
        dispatcher.refuse_as_variant(op, "its chunks follow the call's sizes")

    def work(q: Any, k: Any, v: Any, options: dict[str, Any], progress: Any) -> Any:
        check_names(op, options, without=(*LAYOUTS, "key_indices", "return_max"))
        if progress is not None and not callable(progress):
            raise ArgumentTypeError(f"progress is {values.describe(progress)}; give a function")
        q_shape, dtype = arrays.array(p, "q", q, FLOATS, checks.Q_LAYOUT)
        shapes = _resident_or_host(p, "k", k, dtype), _resident_or_host(p, "v", v, dtype)
        call = checks.checked_options(p, checks.sizes_of(q_shape, *shapes), dtype, options)
        return ring.ring_attention(dispatcher, call._replace(q=q, k=k, v=v), chunk_size, progress)

    return Bound(work)


BINDERS["ring_attention"] = _bind_ring


class AttentionMethods(Methods[Array], AttentionOps[Array]):
    @overload
    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        return_lse: Literal[False] = False,
        return_max: Literal[False] = False,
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
        return_max: Literal[False] = False,
        **options: Unpack[AttentionOptions[Array]],
    ) -> tuple[Array, Array]: ...
    @overload
    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        return_lse: bool = False,
        return_max: bool = False,
        **options: Unpack[AttentionOptions[Array]],
    ) -> Any: ...
    @spells_out()
    def attention(self, q: Array, k: Array, v: Array, **options: Any) -> Any:
        if not MOD_OPTIONS.isdisjoint(options):
            return modded.attend(self._dispatcher, "attention", q, k, v, options)
        result = self._dispatcher.call("attention", (q, k, v, options))
        return (result[0], result[1]) if options.get("return_lse") else result[0]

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
        return modded.attend(self._dispatcher, "flash_attention_fp8", q, k, v, options)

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
        options.update(mask=mask, scale=scale, causal=causal)
        operands = q, k, v, self._traced(options), progress
        out, lse = self._dispatcher.call("ring_attention", operands, (chunk_size,))
        return (out, lse) if options.get("return_lse") else out

    def merge_attention(
        self, out_a: Array, lse_a: Array, out_b: Array, lse_b: Array
    ) -> tuple[Array, Array]:
        out, lse = self._dispatcher.call("merge_attention", (out_a, lse_a, out_b, lse_b))
        return out, lse

    def attention_vjp(
        self, q: Array, k: Array, v: Array, out: Array, lse: Array, d_out: Array, **options: Any
    ) -> AttentionGradients:
        d_lse, options = options.pop("d_lse", None), self._traced(options)
        found = self._dispatcher.call("attention_vjp", (q, k, v, options, out, lse, d_out, d_lse))
        gradients = AttentionGradients(*found[:5])
        if (bias := options.get("bias")) is not None:  # The record has it at rank 4.
            dbias = self._call("reshape", (gradients.dbias,), (self._p.shape(peeked(bias)),))
            gradients = gradients._replace(dbias=dbias)
        if not (given := options.get("mod_arrays")):
            return gradients
        each = found[5] if len(found) > 5 else [*map(self._zeros_if_floats, given)]
        return cast(AttentionGradients, ModGradients(*gradients, tuple(each)))

    def _traced(self, options: dict[str, Any]) -> dict[str, Any]:
        is_plain = MOD_OPTIONS.isdisjoint(options)
        return options if is_plain else modded.with_traced_mods(self._p, options)

    def _zeros_if_floats(self, x: Array) -> Array | None:
        shape, dtype = self._p.shape(peeked(x)), self._p.dtype_of(peeked(x))
        return self._call("full", (), (shape, 0, dtype)) if dtype in FLOATS else None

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
        dmod_arrays: Sequence[Array | None] | None = None,
        **options: Any,
    ) -> tuple[Array, Array]:
        options, tangents = self._traced(options), modded.listed("dmod_arrays", dmod_arrays)
        if tangents and len(tangents) != len(options.get("mod_arrays", ())):
            raise ArgumentError("dmod_arrays must have an array or None for each of mod_arrays")
        operands = q, k, v, options, dq, dk, dv, dbias, dsinks, *tangents
        out, d_out = self._dispatcher.call("attention_jvp", operands)
        return out, d_out

    def attention_weights(self, q: Array, k: Array, **options: Any) -> Array:
        return self._call("attention_weights", (q, k, self._traced(options)))

    def attention_mass(self, q: Array, k: Any, *, layer: int = 0, **options: Any) -> Array:
        options = self._traced(options)
        if isinstance(k, Cache):
            options = {"causal": True, **options, "layer": layer}
            return self._call("cache_mass", (q, own_cache(self._p, k, "k"), options))
        if values.integer("layer", layer):
            raise ArgumentError(f"layer is {layer}, but k is no cache; leave layer out")
        return self._call("attention_mass", (q, k, None, options))

    def softmax_scaled_masked(
        self, scores: Array, scale: float, mask: Array | None = None
    ) -> Array:
        return self._call("softmax_scaled_masked", (scores, mask), (scale,))

    def split_heads(self, x: Array, num_heads: int) -> Array:
        return self._call("split_heads", (x,), (num_heads,))

    def merge_heads(self, x: Array) -> Array:
        return self._call("merge_heads", (x,))

    def attention_reshape(
        self, qkv: Array, past_key: Array, past_value: Array
    ) -> tuple[Array, Array, Array]:
        q, k, v = self._dispatcher.call("attention_reshape", (qkv, past_key, past_value))
        return q, k, v

    def _expect_kv_heads(
        self, q: Array, k: Array, v: Array, options: dict[str, Any], count: int, asker: str
    ) -> None:
        actual = checks.any_operands(self._p, *mapped(peeked, (q, k, v, options)))[0].kv_heads
        if actual != count:
            raise ArgumentError(f"k has {actual} heads, but {asker} calls for {count}")
