"""`KVCacheOps`, on a plain list of tokens for each row."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...backend_api.dtypes import numpy_dtype
from .attention import attention

EXACT = frozenset(
    [
        "create_cache",
        "update_cache",
        "get_cache",
        "cache_length",
        "clear_cache",
        "clone_cache",
        "truncate_cache",
        "reorder_cache",
    ]
)


class Token(NamedTuple):
    position: int
    key: Any  # [H, D]
    value: Any  # [H, Dv]


@dataclass
class ListCache:
    heads: int
    dims: tuple[int, int]
    dtype: Any
    window_size: int | None
    rows: list[list[Token]]
    next_positions: Any
    last_update: tuple[int, Any] | None = None  # its T and lengths

    @property
    def lengths(self) -> Any:
        return np.array([len(row) for row in self.rows], np.int64)

    @property
    def positions(self) -> Any:
        positions = np.full((len(self.rows), cache_length(self)), -1, np.int64)
        for b, row in enumerate(self.rows):
            positions[b, : len(row)] = [token.position for token in row]
        return positions


def create_cache(
    batch_size: int,
    num_heads: int,
    max_seq_len: int,
    head_dim: int,
    dtype: str = "float32",
    value_dim: int | None = None,
    window_size: int | None = None,
) -> ListCache:
    dims, starts = (head_dim, value_dim or head_dim), np.zeros(batch_size, np.int64)
    return ListCache(num_heads, dims, numpy_dtype(dtype), window_size, [[]] * batch_size, starts)


def update_cache(
    cache: ListCache, key: Any, value: Any, position: Any = None, lengths: Any = None
) -> None:
    if position is not None:
        truncate_cache(cache, position)
    lengths = np.broadcast_to(key.shape[2] if lengths is None else lengths, len(key)).astype(
        np.int64
    )
    key, value = key.astype(cache.dtype), value.astype(cache.dtype)
    for b, (start, count) in enumerate(zip(cache.next_positions, lengths, strict=True)):
        oldest = start - cache.window_size + 1 if cache.window_size and count else 0
        cache.rows[b] = [token for token in cache.rows[b] if token.position >= oldest]
        cache.rows[b] += [Token(start + t, key[b, :, t], value[b, :, t]) for t in range(count)]
    cache.next_positions = cache.next_positions + lengths
    cache.last_update = key.shape[2], lengths


def get_cache(cache: ListCache) -> tuple[Any, Any]:
    shape = len(cache.rows), cache.heads, cache_length(cache)
    k, v = (np.zeros((*shape, dim), cache.dtype) for dim in cache.dims)
    for b, row in enumerate(cache.rows):
        if row:
            k[b, :, : len(row)] = np.array([token.key for token in row]).swapaxes(0, 1)
            v[b, :, : len(row)] = np.array([token.value for token in row]).swapaxes(0, 1)
    return k, v


def cache_length(cache: ListCache) -> int:
    return max(map(len, cache.rows), default=0)


def clear_cache(cache: ListCache) -> None:
    truncate_cache(cache, 0)
    cache.last_update = None


def clone_cache(cache: ListCache) -> ListCache:
    return replace(cache, rows=[list(row) for row in cache.rows])


def truncate_cache(cache: ListCache, position: Any) -> None:
    ends = np.broadcast_to(position, len(cache.rows)).astype(np.int64)
    if (ends != cache.next_positions).any():
        cache.last_update = None
    cache.rows = [[t for t in row if t.position < ends[b]] for b, row in enumerate(cache.rows)]
    cache.next_positions = ends


def reorder_cache(cache: ListCache, rows: Any) -> None:
    order = np.asarray(rows, np.int64)
    cache.rows = [cache.rows[b] for b in order]
    cache.next_positions = cache.next_positions[order]
    if cache.last_update:
        cache.last_update = cache.last_update[0], cache.last_update[1][order]


def cache_attention(q: Any, cache: ListCache, causal: bool = True, **options: Any) -> Any:
    tokens, lengths = cache.last_update or (None, None)
    q_lengths = options.setdefault("q_lengths", lengths if tokens == q.shape[2] else q.shape[2])
    options.setdefault("q_offset", cache.next_positions - q_lengths)
    options["kv_lengths"] = np.minimum(cache.lengths, options.get("kv_lengths", cache.lengths))
    if cache.window_size:
        options.setdefault("window", (cache.window_size - 1, None))
    k, v = (x.astype(q.dtype) for x in get_cache(cache))
    return attention(q, k, v, causal=causal, key_positions=cache.positions, **options)
