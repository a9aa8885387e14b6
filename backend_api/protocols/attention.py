from collections.abc import Callable
from typing import Any, Literal, Protocol, Unpack, overload, runtime_checkable

from ..calls import AttentionGradients
from ..checks.options import (
    AttentionOptions,
    VariantOptions,
    VjpOptions,
    WindowedOptions,
    spells_out,
)
from ..primitives import Array


@runtime_checkable
class AttentionOps(Protocol[Array]):
    """Attention and its helpers. `**options` are those of `attention`."""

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
        """q `[B, Hq, L, D]`, k `[B, Hkv, S, D]` and v `[B, Hkv, S, Dv]` give `[B, Hq, L, Dv]`.

        Query head h reads KV head `h // (Hq / Hkv)`. Query i stands at `p = i + q_offset`, by
        default so that each row's last query meets its last key. The score of key j is, in order:

        1. `scale * q.k`, with `1 / sqrt(D)` by default;
        2. `softcap * tanh(score / softcap)`;
        3. plus `bias` (and a float `mask`), minus `alibi_slopes * abs(p - j)`;
        4. hidden if `causal` and `j > p`, outside `p - left <= j <= p + right` of `window`, where a
           bool `mask` is False, from `kv_lengths` on, or where a bias is -inf.

        `sinks` `[Hq]` joins each softmax's denominator. A query that sees no key, or lies past
        `q_lengths`, gives 0. With `return_lse` the result is `(out, lse)`, where lse `[B, Hq, L]`
        is the natural log of the denominator.
        """

    def flash_attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        mask: Array | None = None,
        scale: float | None = None,
        causal: bool = False,
        **options: Unpack[VariantOptions[Array]],
    ) -> Any:
        """`attention`, which is always tiled."""

    def flash_attention_fp8(
        self,
        q: Array,
        k: Array,
        v: Array,
        mask: Array | None = None,
        scale: float | None = None,
        causal: bool = False,
        **options: Unpack[VariantOptions[Array]],
    ) -> Any:
        """`attention` on Q, K and V rounded to e4m3, after a Hadamard rotation of Q and K."""

    def grouped_query_attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        mask: Array | None = None,
        scale: float | None = None,
        causal: bool = False,
        num_kv_groups: int | None = None,
        **options: Unpack[VariantOptions[Array]],
    ) -> Any:
        """`attention`, checking that Hkv is `num_kv_groups`."""

    def multi_query_attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        mask: Array | None = None,
        scale: float | None = None,
        causal: bool = False,
        **options: Unpack[VariantOptions[Array]],
    ) -> Any:
        """`attention`, checking that Hkv is 1."""

    def sliding_window_attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        window_size: int,
        scale: float | None = None,
        **options: Unpack[WindowedOptions[Array]],
    ) -> Any:
        """Causal attention over `window_size` tokens, the query's own among them."""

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
        **options: Unpack[VariantOptions[Array]],
    ) -> Any:
        """`attention`, over `chunk_size` keys at a time.

        k and v may be NumPy arrays or memory maps on any backend; only a chunk of them is on the
        device at once. Keys before and after all that the queries can see aren't read. After each
        chunk comes `progress(keys done, keys to do in all)`.
        """

    def merge_attention(
        self, out_a: Array, lse_a: Array, out_b: Array, lse_b: Array
    ) -> tuple[Array, Array]:
        """Join attention over two disjoint sets of keys: out `[..., Dv]`, lse `[...]`.

        Give `sinks` to one part only. Where every score of a row carries a huge bias such as -1e9,
        its lse is too coarse to hold the row's sum, and the parts are weighed wrongly.
        """

    def attention_vjp(
        self,
        q: Array,
        k: Array,
        v: Array,
        out: Array,
        lse: Array,
        d_out: Array,
        **options: Unpack[VjpOptions[Array]],
    ) -> AttentionGradients:
        """Gradients `.dq`, `.dk`, `.dv`, and `.dbias` and `.dsinks` where those were given.

        `out` and `lse` are what `attention` returned for the same options. A float `mask` gets no
        gradient, so give a constant bias as that. If the loss depends on `lse` too, give its
        gradient as `d_lse`, which has the shape and dtype of `lse`.

        k and v may be a part of the keys, with the whole's `out` and `lse`; the parts' dq then add
        up. That holds for rows whose lse is under 256 in size. A larger one is too coarse, so such
        a row is normalised afresh over the keys given.
        """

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
        **options: Unpack[AttentionOptions[Array]],
    ) -> tuple[Array, Array]:
        """`(out, d_out)`: attention, and its derivative along the tangents given."""

    def attention_weights(
        self, q: Array, k: Array, **options: Unpack[AttentionOptions[Array]]
    ) -> Array:
        """The probabilities, `[B, Hq, L, S]`."""

    def softmax_scaled_masked(
        self, scores: Array, scale: float, mask: Array | None = None
    ) -> Array:
        """Softmax of `scale * scores` over the last axis, masked as in `attention`."""

    def split_heads(self, x: Array, num_heads: int) -> Array:
        """`[B, L, H * D]` to `[B, H, L, D]`."""

    def merge_heads(self, x: Array) -> Array:
        """`[B, H, L, D]` to `[B, L, H * D]`."""

    def attention_reshape(
        self, qkv: Array, past_key: Array, past_value: Array
    ) -> tuple[Array, Array, Array]:
        """Split qkv `[S, 3 * H * D]` and append to past_key `[H, D, P]`, past_value `[H, P, D]`.

        Gives q `[H, S, D]`, k `[H, D, P + S]` and v `[H, P + S, D]`.
        """
