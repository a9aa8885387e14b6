from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Protocol, Self, Unpack, overload, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from ..calls import HostInts
from ..checks.options import CacheOptions
from ..codes import CodecName
from ..layers import Layer
from ..primitives import Array


class KVCache(Protocol):
    """A paged store of keys and values, changed only through `KVCacheOps`."""

    @property
    def lengths(self) -> HostInts:
        """`[B]`: the tokens that each row holds."""

    @property
    def next_positions(self) -> HostInts:
        """`[B]`: the position that each row's next token will have."""

    @property
    def positions(self) -> HostInts:
        """`[B, cache_length]`: each held token's original position, padded with -1."""

    @property
    def entropy(self) -> NDArray[np.float32]:
        """`[B, cache_length]`: the scores that `evict_by_entropy` goes by, with NaN for none.

        For a cache that was given no entropy, they say how unlike the mean key each key is.
        """

    @property
    def nbytes(self) -> int:
        """The size of the pages that this cache refers to."""

    @property
    def reserved_bytes(self) -> int:
        """The size of the pool, which clones share."""

    @property
    def own_bytes(self) -> int:
        """What dropping this cache would give back to the pool."""

    @property
    def free_bytes(self) -> int | None:
        """What the pool has left, as of now; None without `max_bytes`."""

    @property
    def free_tokens(self) -> int | None:
        """A number of tokens that one new row can surely take; None without `max_bytes`."""

    @property
    def metadata(self) -> dict[str, str]:
        """What was given to `save_cache`, if this cache was loaded. Otherwise it is empty."""


class CacheStep(Protocol[Array]):
    """What `cache_step` gives: N rows that take T new tokens between them, in a `with` block."""

    @property
    def positions(self) -> HostInts:
        """`[T]`: each new token's original position, as RoPE wants it."""

    @property
    def cu_seqlens(self) -> HostInts:
        """`[N + 1]`: row n has the tokens from `cu_seqlens[n]` up to `cu_seqlens[n + 1]`."""

    @overload
    def attention(
        self,
        q: Array,
        k: Array | None = None,
        v: Array | None = None,
        *,
        layer: int = 0,
        causal: bool = True,
        return_lse: Literal[False] = False,
        **options: Unpack[CacheOptions[Array]],
    ) -> Array: ...
    @overload
    def attention(
        self,
        q: Array,
        k: Array | None = None,
        v: Array | None = None,
        *,
        layer: int = 0,
        causal: bool = True,
        return_lse: Literal[True],
        **options: Unpack[CacheOptions[Array]],
    ) -> tuple[Array, Array]: ...
    @overload
    def attention(
        self,
        q: Array,
        k: Array | None = None,
        v: Array | None = None,
        *,
        layer: int = 0,
        causal: bool = True,
        return_lse: bool,
        **options: Unpack[CacheOptions[Array]],
    ) -> Any: ...
    def attention(
        self,
        q: Array,
        k: Array | None = None,
        v: Array | None = None,
        *,
        layer: int = 0,
        causal: bool = True,
        **options: Any,
    ) -> Any:
        """Store a layer's k `[1, H, T, D]` and v `[1, H, T, Dv]`; attend with q `[1, Hq, T, D]`.

        Each row's queries see its held and its new tokens. The result is `[1, Hq, T, Dv]`, and with
        `return_lse` also lse `[1, Hq, T]`. The options are those of `cache_attention`, but for
        `block_mask` and `q_lengths`, and may differ by layer. A repeated layer raises
        `ArgumentError`.

        `mask` and `bias` broadcast to `[1, Hq, T, S]`, or to `[N, Hq, 1, S]`. Their last axis
        counts each row's own tokens, the new ones included, and S is the most that a row then has.

        A `LatentLayer` takes no v, and needs `scale`. With neither k nor v, it attends to a layer
        that this step has stored already, as layers that share their keys do.
        """

    def store(self, k: Array, v: Array | None = None, *, layer: int = 0) -> None:
        """Store a layer's k and any v, without attending. A `TokenLayer` has one head."""

    def read(self, *, layer: int = 0) -> tuple[Array, Array]:
        """As `get_cache`, of the step's N rows with their new tokens, once `layer` is stored."""

    def gated_delta_rule(
        self,
        q: Array,
        k: Array,
        v: Array,
        g: Array,
        beta: Array,
        *,
        layer: int,
        scale: float | None = None,
        normalize: bool = False,
    ) -> Array:
        """The backend's op on the T packed tokens, from each row's state in a `DeltaLayer`."""

    def causal_conv1d(
        self,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        *,
        layer: int,
        activation: str | None = None,
    ) -> Array:
        """The backend's op on x `[1, T, C]`, from each row's state in a `ConvLayer`."""

    def __enter__(self) -> Self: ...

    def __exit__(self, kind: type[BaseException] | None, /, *rest: Any) -> None: ...


@runtime_checkable
class KVCacheOps(Protocol[Array]):
    """The ops of a paged KV cache, whose rows are the sequences of a batch.

    A `position` is an original position, which eviction doesn't change. It is an int, or one for
    each row. Every op raises `ArgumentTypeError` for another backend's cache, and one that changes
    a cache raises `ArgumentError` while that cache is in an open `cache_step`.
    """

    def create_cache(
        self,
        batch_size: int,
        num_heads: int,
        max_seq_len: int,
        head_dim: int,
        *,
        dtype: object = "float32",
        value_dim: int | None = None,
        window_size: int | None = None,
        num_layers: int = 1,
        codec: CodecName | None = None,
        max_bytes: int | None = None,
    ) -> KVCache:
        """An empty cache, whose keys are `[batch_size, num_heads, tokens, head_dim]`.

        Unless `max_bytes` is given, its memory follows the tokens that it holds.

        Args:
            num_heads: the number of KV heads.
            max_seq_len: the most tokens that a row may hold.
            dtype: the float dtype that tokens are stored in.
            value_dim: the head size of the values, which is `head_dim` by default.
            window_size: with W, a row keeps only its latest update and the W - 1 tokens before it.
            num_layers: the layers share their rows, positions and pages. `cache_step` fills them.
            codec: "int8", "fp8", "int4" or a pair for K and V, to quantise tokens from the start.
            max_bytes: the pool that the cache shares with its clones is reserved now, within this
                size, and never grows or shrinks. An op that doesn't fit in it raises
                `OutOfMemoryError`.

        Raises:
            ArgumentTypeError: `dtype` isn't a float dtype of this backend.
            ArgumentError: a size is out of range, or the codec is unknown.
        """

    def create_model_cache(
        self,
        layers: Sequence[Layer],
        max_seq_len: int,
        *,
        batch_size: int = 1,
        dtype: object = "float32",
        codec: CodecName | None = None,
        max_bytes: int | None = None,
        rollback: int = 0,
    ) -> KVCache:
        """An empty cache of `batch_size` rows, for a model whose layers differ.

        Its lengths, positions, entropy and eviction concern the layers with no window, or else
        those with the widest. `max_seq_len` and `dtype` are as in `create_cache`.

        Args:
            layers: a `KVLayer`, `LatentLayer`, `TokenLayer`, `DeltaLayer` or `ConvLayer` for each
                thing that the model keeps. A step's `layer` is an index into them.
            codec: as in `create_cache`, for the `KVLayer` and `LatentLayer` records. The latter
                take no pair.
            max_bytes: bounds the pool. What one kind of layer frees, any other can use.
            rollback: `truncate_cache` can go back this far from the furthest position reached, in
                windowed and recurrent layers too.

        Raises:
            ArgumentTypeError: an entry of `layers` is no such record.
            ArgumentError: a size is out of range, or the codec is unknown.
        """

    def update_cache(
        self,
        cache: KVCache,
        key: Array,
        value: Array,
        position: Any = None,
        *,
        lengths: Any = None,
        entropy: Any = None,
    ) -> None:
        """Append key `[B, H, T, D]` and value `[B, H, T, Dv]` to `cache`.

        Args:
            position: where the tokens go. An earlier position first drops everything from there on.
            lengths: append only so many of each row's T tokens.
            entropy: `[B, T]`. For each token, that of the distribution which predicted it, in nats.

        Raises:
            ArgumentError: a shape doesn't fit the cache, a position or length is out of range, a
                row would pass `max_seq_len`, or the cache has several layers and so needs
                `cache_step`.
            OutOfMemoryError: the tokens don't fit in the pool.
        """

    def cache_step(self, caches: KVCache | Sequence[KVCache], counts: Any) -> CacheStep[Array]:
        """Append tokens to several sequences and attend, in every layer, as a `with` block.

        `caches` is a cache, or a list of different caches of one pool, whose rows are taken in
        order. `counts` is how many new tokens each row takes: an int, or one for each row, which
        may be 0. Inside the block, call `step.attention` once for each layer.

        The caches change only when the block ends normally with every layer stored. Until then
        they can be read and cloned, as they were, but not changed. A block that ends with a layer
        missing raises `ArgumentError`, and so does a row that would pass `max_seq_len`. If the
        tokens don't fit in the pool, this call raises `OutOfMemoryError`.
        """

    def get_cache(self, cache: KVCache, *, layer: int = 0) -> tuple[Array, Array]:
        """Copies of the k and v in one `layer` of `cache`, each `[B, H, cache_length, D or Dv]`.

        Shorter rows are padded with zeros. A windowed layer gives the tokens that it holds, and a
        `TokenLayer` a v of size 0.

        Raises:
            ArgumentError: the cache has no such layer, or it is recurrent.
        """

    def cache_length(self, cache: KVCache) -> int:
        """The number of tokens that the longest row of `cache` holds.

        Raises:
            ArgumentTypeError: `cache` isn't a cache of this backend.
        """

    def clear_cache(self, cache: KVCache) -> None:
        """Drop all the tokens of `cache`, so that its positions start again at 0.

        Raises:
            ArgumentTypeError: `cache` isn't a cache of this backend.
        """

    def clone_cache(self, cache: KVCache) -> KVCache:
        """An independent copy of `cache`, which shares its pages until one side writes.

        Raises:
            ArgumentTypeError: `cache` isn't a cache of this backend.
        """

    def truncate_cache(self, cache: KVCache, position: Any) -> None:
        """Drop every token of `cache` from `position` on.

        Raises:
            ArgumentError: a position is out of range, or needs tokens that a window has dropped.
        """

    def reorder_cache(self, cache: KVCache, rows: Any) -> None:
        """Make row i of `cache` what row `rows[i]` was. Rows may repeat, and their count may
        change.

        Raises:
            ArgumentError: `rows` isn't a flat list.
            OutOfRangeError: it names a row that the cache doesn't have.
        """

    @overload
    def cache_attention(
        self,
        q: Array,
        cache: KVCache,
        *,
        layer: int = 0,
        causal: bool = True,
        return_lse: Literal[False] = False,
        **options: Unpack[CacheOptions[Array]],
    ) -> Array: ...
    @overload
    def cache_attention(
        self,
        q: Array,
        cache: KVCache,
        *,
        layer: int = 0,
        causal: bool = True,
        return_lse: Literal[True],
        **options: Unpack[CacheOptions[Array]],
    ) -> tuple[Array, Array]: ...
    @overload
    def cache_attention(
        self,
        q: Array,
        cache: KVCache,
        *,
        layer: int = 0,
        causal: bool = True,
        return_lse: bool,
        **options: Unpack[CacheOptions[Array]],
    ) -> Any: ...
    def cache_attention(
        self, q: Array, cache: KVCache, *, layer: int = 0, causal: bool = True, **options: Any
    ) -> Any:
        """`attention` of q `[B, Hq, L, D]` over one `layer` of `cache`, giving `[B, Hq, L, Dv]`.

        The queries are taken as each row's latest tokens, and `causal` is True by default. When L
        is the last update's T, `q_lengths` defaults to that update's `lengths`. Masks, biases and
        `kv_lengths` go by held slot, and `q_offset` is an original position.

        Raises:
            ArgumentTypeError: as in `attention`, or `cu_seqlens_q`, `cu_seqlens_k` or `block_table`
                is given.
            ArgumentError: as in `attention`, or the cache has no such layer, or the queries need
                tokens that a window has dropped.
        """

    def quantize_cache(self, cache: KVCache, codec: CodecName) -> None:
        """Store the tokens of `cache`, and those that come later, in `codec`.

        That is "int8", "fp8", "int4" or a pair for K and V.

        Raises:
            ArgumentError: the codec is unknown, or the cache has `max_bytes`. Give such a cache a
                `codec` when creating it.
        """

    def quantize_cache_fp8(self, cache: KVCache) -> None:
        """Store the tokens of `cache`, and those that come later, as FP8 (e4m3).

        Each token has one scale for each head.

        Raises:
            ArgumentError: the cache has `max_bytes`. Give such a cache a `codec` when creating it.
        """

    def quantize_cache_int8(self, cache: KVCache) -> None:
        """Store the tokens of `cache`, and those that come later, as int8.

        Each token has one scale for each head.

        Raises:
            ArgumentError: the cache has `max_bytes`. Give such a cache a `codec` when creating it.
        """

    def evict_by_entropy(
        self,
        cache: KVCache,
        entropy_threshold: float,
        min_retention: float,
        *,
        keep_first: int = 4,
        keep_recent: int | None = None,
        span: int = 17,
    ) -> int:
        """Evict predictable tokens from `cache`, and return how many went from all the rows.

        Candidates have an entropy below `entropy_threshold`, and aren't among a row's first
        `keep_first` or last `keep_recent` (by default half of what must stay). They go in order of
        their mean entropy over `span` neighbours, lowest and then oldest first, while at least
        `ceil(min_retention * held)` tokens stay.

        Raises:
            ArgumentError: the threshold is NaN, `min_retention` isn't between 0 and 1, or a count
                is out of range.
        """

    def evict_cache(
        self, cache: KVCache, scores: Any, budget: int, *, keep_first: int = 4, keep_recent: int = 0
    ) -> int:
        """Keep `budget` tokens in each row of `cache`, and return how many went from all the rows.

        A row's first `keep_first` and last `keep_recent` tokens stay, and then those with the
        highest `scores`, which is `[B, cache_length]`.

        Raises:
            ArgumentError: `scores` has another shape or is NaN for a held token, or the budget is
                less than the protected tokens.
        """

    def set_cache_entropy(self, cache: KVCache, entropy: Any, position: Any) -> None:
        """Give `entropy` `[B, T]`, in nats, to the tokens of `cache` from `position` on.

        Raises:
            ArgumentError: it has another shape, is infinite, or reaches more than one token beyond
                those held.
        """

    def token_entropy(self, logits: Array) -> Array:
        """The entropy of the softmax of `logits` `[..., V]`, as `[...]`.

        It is in nats, and in at least float32.

        Raises:
            ArgumentTypeError: `logits` isn't a float array.
            ArgumentError: its last axis is missing or empty.
        """

    def save_cache(
        self,
        cache: KVCache,
        path: str | PathLike[str],
        *,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Write all the layers of `cache` to one safetensors file at `path`, atomically.

        Pages that rows share are stored once. `metadata` is a dict of strings, which comes back as
        the loaded cache's `metadata`. By default it is the cache's own.

        Raises:
            ArgumentTypeError: `path` isn't a string or a path, or `metadata` isn't a dict of
                strings.
        """

    def load_cache(self, path: str | PathLike[str], *, pool_of: KVCache | None = None) -> KVCache:
        """Open the cache at `path`, which any backend may have saved.

        With a cache as `pool_of`, load into its pool, so that both can share a step. Pages that
        equal those of `pool_of` are shared with it.

        Raises:
            ArgumentError: the file isn't a sound cache, or it differs from `pool_of` in layers,
                heads, head sizes, dtype or codec.
            OutOfMemoryError: it doesn't fit in the pool.
        """
