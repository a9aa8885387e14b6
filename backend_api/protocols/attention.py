from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, Unpack, overload, runtime_checkable

from ..calls import AttentionGradients, DeltaGradients
from ..checks.options import (
    AttentionOptions,
    VariantOptions,
    VjpOptions,
    WindowedOptions,
    spells_out,
)
from ..primitives import Array
from .cache import KVCache


@runtime_checkable
class AttentionOps(Protocol[Array]):
    """Attention and its helpers. `**options` are those of `attention`.

    B is the batch, Hq and Hkv count the query and KV heads, L and S count the queries and keys, and
    D and Dv are the head sizes of a key and a value. `TensorOps` lists the errors that all ops
    share.
    """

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
        """q `[B, Hq, L, D]`, k `[B, Hkv, S, D]` and v `[B, Hkv, S, Dv]` give `[B, Hq, L, Dv]`.

        Query head h reads KV head `h // (Hq / Hkv)`. Query i stands at position `p = i + q_offset`.
        The score of key j is `scale * q.k`, which is capped, then biased, and then perhaps hidden.
        A query that sees no key gives 0. Lengths, offsets and tables may be Python, NumPy or device
        integers.

        Args:
            scale: any finite number. The default is `1 / sqrt(D)`.
            causal: hides the keys with `j > p`.
            window: `(left, right)` hides the keys outside `p - left <= j <= p + right`. A side that
                is None has no bound.
            mask: broadcasts to `[B, Hq, L, S]`. In a bool mask True attends. A float mask is added
                like `bias`.
            bias: broadcasts to `[B, Hq, L, S]`, and is added to the scores. -inf hides a key.
            alibi_slopes: `[Hq]` or `[B, Hq]`. Adds `-slope * abs(p - j)`.
            softcap: a score becomes `softcap * tanh(score / softcap)`, before any bias.
            sinks: `[Hq]`. One more logit in each softmax's denominator, which has no value.
            q_offset: an int, or one for each sequence. By default a sequence's last query meets its
                last key.
            q_lengths: an int, or one for each sequence. Later queries give 0 and an lse of -inf.
            kv_lengths: an int, or one for each sequence. Later keys are hidden.
            return_lse: return `(out, lse)`. lse `[B, Hq, L]` is the natural log of the denominator,
                in float32, or in float64 for float64 q.
            cu_seqlens_q: N + 1 integers that start at 0 and never fall, for N packed sequences. B
                is then 1, and sequence n has the queries from `cu_seqlens_q[n]` up to
                `cu_seqlens_q[n + 1]`. It acts as a line of a batch would, so its positions count
                from its own first key, and whatever has B entries above has N. Queries past the
                last sequence give 0 and an lse of -inf. `mask`, `bias` and `q_lengths` are refused
                beside it.
            cu_seqlens_k: the same for the keys. It needs `cu_seqlens_q`, which is also its default.
            block_table: `[B or N, pages]`, for k and v that are your own pages,
                `[pages, Hkv, page_size, D or Dv]`. Key j of sequence b is in slot `j % page_size`
                of page `block_table[b, j // page_size]`. Entries past a sequence's last page may
                hold anything. It needs `kv_lengths`, and `cu_seqlens_k` is refused beside it.
            key_range: `(start, stop)`, each None or integers that broadcast to `[B, L]`. Query i
                sees only the keys with `start[i] <= j < stop[i]`.
            block_mask: bool, with an entry for each block of queries and keys. True attends. It
                broadcasts to `[B, Hq, ceil(L / bq), ceil(S / bk)]`.
            block_size: `(bq, bk)`, or one int for both. `block_mask` needs it.
            key_indices: int32 or int64, which broadcast to `[B, Hkv, L, K]`. A query sees only the
                keys that it lists. An entry outside the keys means none, and a repeat counts once.
            dropout_p: the probability that a weight is zeroed after the softmax.
            seed: from 0 to `2**64 - 1`. It fixes dropout's mask, and `dropout_p` needs it.
            score_mod: `score_mod(score, b, h, i, j, *mod_arrays)` gives a new score, after the cap
                and the biases. b is the sequence, h the query head, and i and j are the positions
                of the query and the key. It is traced, so it may use only operators, indexing of
                `mod_arrays`, and the functions of `anyattn.mods`.
            mask_mod: `mask_mod(b, h, i, j, *mod_arrays)` gives True to attend.
            mod_arrays: a tuple of up to 32 arrays, of any dtypes, for the mods to index.
            return_max: also return each row's largest score, like the lse, as the last result. A
                sink doesn't count.

        Raises:
            ArgumentTypeError: q, k and v aren't floats of one dtype, `mask` holds integers, or an
                option is unknown or of the wrong type.
            ArgumentError: the shapes disagree, Hkv doesn't divide Hq, a value is out of range, or
                an option is given beside one that refuses it or without one that it needs.
            OutOfRangeError: `block_table` names a page that k doesn't have. Or a mod uses an index
                out of range or divides an integer by zero; a GPU's kernel gives such a row NaN.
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
        """`attention` on q, k and v, under another name, since attention is always tiled.

        The shapes, `mask`, `scale`, `causal`, the other options and the errors are those of
        `attention`.
        """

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
        """`attention` on q, k and v rounded to FP8 (e4m3), after a Hadamard rotation of q and k.

        Give the arrays unrounded, in any float dtype. The shapes, `mask`, `scale`, `causal`, the
        other options and the errors are those of `attention`.
        """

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
        """`attention` on q, k and v, with a check of the number of KV heads.

        The shapes, `mask`, `scale`, `causal`, the other options and the errors are those of
        `attention`.

        Raises:
            ArgumentError: `num_kv_groups` is given and isn't Hkv.
        """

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
        """`attention` on q, k and v that have one KV head.

        The shapes, `mask`, `scale`, `causal`, the other options and the errors are those of
        `attention`.

        Raises:
            ArgumentError: Hkv isn't 1.
        """

    def sliding_window_attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        window_size: int,
        scale: float | None = None,
        **options: Unpack[WindowedOptions[Array]],
    ) -> Any:
        """Causal `attention` on q, k and v over `window_size` tokens, the query's own among them.

        The shapes, `scale`, the other options and the errors are those of `attention`.

        Raises:
            ArgumentTypeError: `window` is given.
            ArgumentError: `window_size` is under 1, or `causal` is False.
        """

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
        """`attention` on q, k and v, a chunk of the keys at a time.

        k and v may be NumPy arrays or memory maps on any backend, and only a chunk of them is on
        the device at once. Keys before and after all that the queries can see aren't read. The
        shapes, `mask`, `scale`, `causal`, the other options and the errors are those of
        `attention`.

        Args:
            chunk_size: the number of keys in a chunk. By default a chunk has 2**24 elements.
            progress: called after each chunk, with the keys done and the keys to do in all.

        Raises:
            ArgumentTypeError: `progress` isn't a function, or `cu_seqlens_q`, `cu_seqlens_k` or
                `block_table` is given.
            ArgumentError: `chunk_size` is under 1.
        """

    def merge_attention(
        self, out_a: Array, lse_a: Array, out_b: Array, lse_b: Array
    ) -> tuple[Array, Array]:
        """Join attention over two disjoint sets of keys, and return the whole's `(out, lse)`.

        `out_a` and `out_b` are `[..., Dv]`, and `lse_a` and `lse_b` are `[...]`, as `attention`
        gives them. Give `sinks` to one part only. Where every score of a row carries a huge bias
        such as -1e9, its lse is too coarse to hold the row's sum, and the parts are weighed
        wrongly.

        Raises:
            ArgumentTypeError: the outputs differ in dtype, or an lse isn't in the dtype that
                `attention` gives it.
            ArgumentError: the shapes disagree.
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
        """The gradients of a loss with respect to the inputs of `attention(q, k, v, **options)`.

        The result has `.dq`, `.dk` and `.dv`, and `.dbias` and `.dsinks` where those options were
        given. Each has the shape and dtype of its input. A float `mask` gets no gradient, so give a
        constant bias as that.

        k and v may be a part of the keys, with the whole's `out` and `lse`, and the parts' dq then
        add up. That holds for rows whose lse is under 256 in size. A larger one is too coarse, so
        such a row is normalised afresh over the keys given.

        Args:
            out: `[B, Hq, L, Dv]`, as `attention` returned it for the same options.
            lse: `[B, Hq, L]`, from the same call.
            d_out: the gradient with respect to `out`, in its shape and dtype.
            d_lse: the gradient with respect to `lse`, in its shape and dtype, if the loss uses it.

        Raises:
            ArgumentTypeError: as in `attention`, or a dtype differs from the above, or `return_lse`
                or `block_table` is given.
            ArgumentError: as in `attention`, or a shape differs from the above.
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
        dmod_arrays: Sequence[Array | None] | None = None,
        **options: Unpack[AttentionOptions[Array]],
    ) -> tuple[Array, Array]:
        """`attention(q, k, v, **options)` and its derivative along some tangents: `(out, d_out)`.

        Both are `[B, Hq, L, Dv]`. The tangents `dq`, `dk` and `dv` have the shapes and dtype of q,
        k and v. `dbias` and `dsinks` have the shapes of `bias` and `sinks`, in any float dtype.
        `dmod_arrays` has such a tangent, or None, for each of `mod_arrays`.

        Raises:
            ArgumentTypeError: as in `attention`, or a tangent has the wrong dtype, or `return_lse`
                or `block_table` is given.
            ArgumentError: as in `attention`, or a tangent has the wrong shape or lacks its option.
        """

    def attention_weights(
        self, q: Array, k: Array, **options: Unpack[AttentionOptions[Array]]
    ) -> Array:
        """The probabilities `[B, Hq, L, S]` for q `[B, Hq, L, D]` and k `[B, Hkv, S, D]`.

        The options and errors are those of `attention`.

        Raises:
            ArgumentTypeError: `return_lse`, `cu_seqlens_q`, `cu_seqlens_k` or `block_table` is
                given.
        """

    def attention_mass(
        self,
        q: Array,
        k: Array | KVCache,
        *,
        layer: int = 0,
        **options: Unpack[AttentionOptions[Array]],
    ) -> Array:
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

    def gated_delta_rule(
        self,
        q: Array,
        k: Array,
        v: Array,
        g: Array,
        beta: Array,
        *,
        state: Array | None = None,
        scale: float | None = None,
        normalize: bool = False,
        cu_seqlens: Any = None,
    ) -> tuple[Array, Array]:
        """The linear attention of Gated DeltaNet and of KDA. It returns `(out, state)`.

        For each token in turn, in at least float32:

            S = diag(exp(g)) S;  u = beta (v - Sᵀk);  S = S + k uᵀ;  out = scale Sᵀq

        Args:
            q: `[B, Hk, T, Dk]`, like k.
            v: `[B, Hv, T, Dv]`, like the output. Value head h reads key head `h // (Hv / Hk)`.
            g: the log of the decay, from -inf to 0. It is `[B, Hv, T]`, or `[B, Hv, T, Dk]` for a
                gate on each channel. It may be float32 beside any q, and so may beta.
            beta: `[B, Hv, T]`, from 0 to 2.
            state: `[B, Hv, Dk, Dv]`, or zeros by default. A state is float32, but float64 q gives
                one in float64, and takes either.
            scale: `1 / sqrt(Dk)` by default.
            normalize: first divide q and k by `sqrt(sum(x * x) + 1e-6)`.
            cu_seqlens: the N + 1 bounds of N sequences that are packed in a batch of 1. The state
                has an entry for each, and tokens past the last give 0.

        Raises:
            ArgumentTypeError: an array has a dtype other than these.
            ArgumentError: the shapes disagree, `scale` isn't finite, or `cu_seqlens` doesn't rise
                from 0 to at most T.
        """

    def gated_delta_rule_vjp(
        self,
        q: Array,
        k: Array,
        v: Array,
        g: Array,
        beta: Array,
        d_out: Array,
        *,
        d_state: Array | None = None,
        state: Array | None = None,
        scale: float | None = None,
        normalize: bool = False,
        cu_seqlens: Any = None,
    ) -> DeltaGradients:
        """The gradients of `gated_delta_rule`: `dq`, `dk`, `dv`, `dg`, `dbeta` and `dstate`.

        `d_out` and `d_state` are the gradients of its two results, and `d_state` is zeros by
        default. q, k, v, g, beta, `state`, `scale`, `normalize`, `cu_seqlens` and the errors are
        those of that op.
        """

    def softmax_scaled_masked(
        self, scores: Array, scale: float, mask: Array | None = None
    ) -> Array:
        """The softmax of `scale * scores` over the last axis. The result has the shape of `scores`.

        `mask` broadcasts to that shape. In a bool mask True attends, and a float mask is added
        after scaling. A row that is all hidden gives zeros.

        Raises:
            ArgumentTypeError: `scores` isn't a float array, or `mask` holds integers.
            ArgumentError: `scores` has no axis, `mask` doesn't broadcast, or `scale` isn't finite.
        """

    def split_heads(self, x: Array, num_heads: int) -> Array:
        """Turn x `[B, L, H * D]` into `[B, H, L, D]`, where H is `num_heads`.

        Raises:
            ArgumentTypeError: x isn't a float array.
            ArgumentError: x has another rank, or `num_heads` doesn't divide its last size.
        """

    def merge_heads(self, x: Array) -> Array:
        """Turn x `[B, H, L, D]` into `[B, L, H * D]`.

        Raises:
            ArgumentTypeError: x isn't a float array.
            ArgumentError: x has another rank.
        """

    def attention_reshape(
        self, qkv: Array, past_key: Array, past_value: Array
    ) -> tuple[Array, Array, Array]:
        """Split qkv `[S, 3 * H * D]`, and append its keys and values to earlier ones.

        With past_key `[H, D, P]` and past_value `[H, P, D]`, it returns q `[H, S, D]`, k
        `[H, D, P + S]` and v `[H, P + S, D]`.

        Raises:
            ArgumentTypeError: the arrays aren't floats of one dtype.
            ArgumentError: the shapes disagree.
        """
