from collections.abc import Mapping
from os import PathLike
from typing import Any, Literal, Protocol, Self, Unpack, overload, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from ..calls import HostInts
from ..checks.options import CacheOptions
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
    def free_tokens(self) -> int | None:
        """The slots in the pool's free pages, as of now; None without `max_bytes`."""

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
        k: Array,
        v: Array,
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
        k: Array,
        v: Array,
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
        k: Array,
        v: Array,
        *,
        layer: int = 0,
        causal: bool = True,
        return_lse: bool,
        **options: Unpack[CacheOptions[Array]],
    ) -> Any: ...
    def attention(
        self, q: Array, k: Array, v: Array, *, layer: int = 0, causal: bool = True, **options: Any
    ) -> Any:
        """Store a layer's k `[1, H, T, D]` and v `[1, H, T, Dv]`; attend with q `[1, Hq, T, D]`.

        Each row's queries see its held and its new tokens. The result is `[1, Hq, T, Dv]`, and with
        `return_lse` also lse `[1, Hq, T]`. The options are those of `cache_attention`, but for
        `mask`, `bias` and `q_lengths`, and may differ by layer. A repeated layer raises
        `ArgumentError`.
        """

    def __enter__(self) -> Self: ...

    def __exit__(self, kind: type[BaseException] | None, /, *rest: Any) -> None: ...


@runtime_checkable
class KVCacheOps(Protocol[Array]):
    """A `position` is an original position: an int, or one for each row."""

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
        codec: str | None = None,
        max_bytes: int | None = None,
    ) -> KVCache:
        """An empty cache for `num_heads` KV heads. Memory follows the tokens held.

        With `window_size=W` a row keeps its latest update and the W - 1 tokens before it.

        The `num_layers` layers share their rows, positions and pages; `cache_step` fills them.
        With `codec`, "int8" or "fp8", tokens are quantised from the start. With `max_bytes`, the
        pool that the cache shares with its clones is reserved now, within that size, and never
        grows or shrinks. An op that doesn't fit in it raises `OutOfMemoryError`.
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
        """Append key `[B, H, T, D]` and value `[B, H, T, Dv]`, or each row's first `lengths`.

        An earlier `position` first drops everything from there on. `entropy` `[B, T]` is, for
        each token, that of the distribution which predicted it, in nats. A cache of several layers
        is refused, since it needs `cache_step`.
        """

    def get_cache(self, cache: KVCache, *, layer: int = 0) -> tuple[Array, Array]:
        """Copies of k and v, `[B, H, cache_length, D]`, with shorter rows padded with zeros."""

    def cache_length(self, cache: KVCache) -> int:
        """The tokens that the longest row holds."""

    def clear_cache(self, cache: KVCache) -> None: ...

    def clone_cache(self, cache: KVCache) -> KVCache:
        """An independent cache, which shares pages until one side writes."""

    def truncate_cache(self, cache: KVCache, position: Any) -> None:
        """Drop everything from `position` on."""

    def reorder_cache(self, cache: KVCache, rows: Any) -> None:
        """Row i becomes what row `rows[i]` was. Rows may repeat, and their count may change."""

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
        """`attention` of q `[B, Hq, L, D]`, taken as each row's latest tokens, over one layer.

        When L is the last update's T, `q_lengths` defaults to that update's `lengths`. Masks,
        biases and `kv_lengths` go by held slot; `q_offset` is an original position.
        """

    def quantize_cache_fp8(self, cache: KVCache) -> None:
        """Store tokens, later ones too, as e4m3 with a scale for each token and head."""

    def quantize_cache_int8(self, cache: KVCache) -> None:
        """Store tokens, later ones too, as int8 with a scale for each token and head."""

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
        """Evict predictable tokens, and count them over all rows.

        Candidates have an entropy below the threshold, and aren't among a row's first `keep_first`
        or last `keep_recent` (by default half of what must stay). They go in order of their mean
        entropy over `span` neighbours, lowest and then oldest first, while at least
        `ceil(min_retention * held)` tokens stay.
        """

    def evict_cache(
        self, cache: KVCache, scores: Any, budget: int, *, keep_first: int = 4, keep_recent: int = 0
    ) -> int:
        """Keep `budget` tokens a row: the protected ones, then the highest of scores `[B, S]`."""

    def set_cache_entropy(self, cache: KVCache, entropy: Any, position: Any) -> None:
        """Give entropy `[B, T]` to the tokens from `position` on, and at most the one to come."""

    def token_entropy(self, logits: Array) -> Array:
        """The entropy of the softmax over the last axis, in nats and in at least float32."""

    def save_cache(
        self,
        cache: KVCache,
        path: str | PathLike[str],
        *,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Write all the layers to one safetensors file, atomically. Shared pages are stored once.

        `metadata` is a dict of strings, which comes back as the loaded cache's `metadata`.
        """

    def load_cache(self, path: str | PathLike[str], *, pool_of: KVCache | None = None) -> KVCache:
        """Open a file that any backend saved. A file that is no sound cache raises `ArgumentError`.

        With a cache as `pool_of`, load into its pool, so that both can share a step. The two must
        agree in layers, heads, head sizes, dtype and codec.
        """
