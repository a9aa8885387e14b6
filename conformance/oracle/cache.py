"""`KVCacheOps`, on a plain list of tokens for each row."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ...backend_api.dtypes import numpy_dtype
from .activations import log_softmax
from .attention import attention, attention_mass, attention_on_codes
from .centers import centers_of_new_keys
from .quantization import held_as

COMPUTING = frozenset({"cache_attention", "cache_mass", "token_entropy"})
"""The other ops only move tokens, so they keep their dtypes even in the exact oracle."""


class Token(NamedTuple):
    position: int
    key: Any  # [layers * H, D]
    value: Any  # [layers * H, Dv]
    entropy: float = math.nan
    center: Any = None  # like key: what a quantised cache took out of it
    exact: Any = None  # its key and value, while a cache of 4-bit keys has a copy


@dataclass
class ListCache:
    heads: int
    dims: tuple[int, int]
    dtype: Any
    window_size: int | None
    rows: list[list[Token]]
    next_positions: Any
    floors: Any  # each row's window has dropped what lay before this position
    last_update: tuple[int, Any] | None = None  # its T and lengths
    codec: Any = None
    has_entropy: bool = False
    next_entropy: dict[int, float] = field(default_factory=dict)  # by row
    num_layers: int = 1
    has_centers: bool = True
    metadata: dict[str, str] = field(default_factory=dict)
    work: type = np.float64
    rollback: int = 0
    split: int | None = None  # where a latent's V ends

    @property
    def codecs(self) -> tuple[Any, Any]:
        return (
            (self.codec[0], self.codec[1])
            if isinstance(self.codec, tuple | list)
            else (self.codec,) * 2
        )

    def drop_old_copies(self) -> None:
        for b, end in enumerate(self.next_positions if self.codec else ()):
            old = range(1, end - 16 - self.rollback)
            self.rows[b] = [
                x._replace(exact=None) if x.exact and int(x.position) in old else x
                for x in self.rows[b]
            ]

    def stored(self, earlier: list[Token], new: list[Token]) -> list[Token]:
        """The `new` tokens as they are held, after the `earlier` ones of their row."""
        new = [
            x._replace(key=x.key.astype(self.dtype), value=x.value.astype(self.dtype)) for x in new
        ]
        if not self.codec or not new:
            return new
        tokens, each = earlier + new, []
        for layer in range(self.num_layers):
            heads = slice(layer * self.heads, (layer + 1) * self.heads)
            known = [x.center[heads] for x in earlier]
            own, positions = [x.key[heads] for x in tokens], [x.position for x in tokens]
            each.append(centers_of_new_keys(known, own, positions, self.codecs[0] == "int4"))
        centers = np.concatenate(each, 1) * self.has_centers
        keys, values = (np.array(side) for side in zip(*(x[1:3] for x in new), strict=True))
        keys = keys.astype(np.result_type(keys, np.float32))
        keys = held_as(keys - centers, self.codecs[0], self.split, self.work) + centers
        values, has_copies = (
            held_as(values, self.codecs[1], self.split, self.work),
            self.codecs[0] == "int4",
        )
        return [
            x._replace(key=key, value=value, center=center, exact=x[1:3] if has_copies else None)
            for x, key, value, center in zip(new, keys, values, centers, strict=True)
        ]

    @property
    def entropy(self) -> Any:
        entropy = np.full((len(self.rows), cache_length(self)), np.nan, np.float32)
        for b, row in enumerate(self.rows):
            if self.has_entropy:
                entropy[b, : len(row)] = [token.entropy for token in row]
            elif row:
                keys = np.array([token.key for token in row]).astype(np.float64)
                mean = keys.mean(0)
                norms = np.linalg.norm(keys, axis=2) * np.linalg.norm(mean, axis=1)
                cosines = (keys * mean).sum(2) / np.where(norms == 0, 1, norms)
                entropy[b, : len(row)] = -np.log((1 + cosines) / 2).mean(1)
        return entropy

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
    num_layers: int = 1,
    codec: Any = None,
    max_bytes: int | None = None,
) -> ListCache:
    dims, starts = (head_dim, value_dim or head_dim), np.zeros(batch_size, np.int64)
    form = num_heads, dims, numpy_dtype(dtype), window_size
    return ListCache(*form, [[]] * batch_size, starts, starts, codec=codec, num_layers=num_layers)


def update_cache(
    cache: ListCache,
    key: Any,
    value: Any,
    position: Any = None,
    lengths: Any = None,
    entropy: Any = None,
) -> None:
    if position is not None:
        truncate_cache(cache, position)
    lengths = np.broadcast_to(key.shape[2] if lengths is None else lengths, len(key))
    append(cache, key, value, lengths.astype(np.int64), entropy)
    cache.drop_old_copies()


def append(cache: ListCache, key: Any, value: Any, lengths: Any, entropy: Any = None) -> None:
    """Of all the layers' heads, `[B, layers * H, T, D]`."""
    cache.has_entropy |= entropy is not None
    for b, (start, count) in enumerate(zip(cache.next_positions, lengths, strict=True)):
        oldest = start - cache.window_size + 1 if cache.window_size and count else 0
        cache.rows[b] = [token for token in cache.rows[b] if token.position >= oldest]
        cache.floors = np.maximum(cache.floors, oldest * (np.arange(len(key)) == b))
        new = []
        for t in range(count):
            waiting = cache.next_entropy.pop(b, math.nan)
            own = waiting if entropy is None else float(np.float32(entropy[b][t]))
            new.append(Token(start + t, key[b, :, t], value[b, :, t], own))
        cache.rows[b] += cache.stored(cache.rows[b], new)
    cache.next_positions = cache.next_positions + lengths
    cache.last_update = key.shape[2], lengths


def get_cache(cache: ListCache, layer: int = 0) -> tuple[Any, Any]:
    is_exact = _reads_copy(cache, cache.next_positions[:, None] - 1).mT
    sides = zip(
        _held(cache, layer, cache.dtype, True), _held(cache, layer, cache.dtype), strict=True
    )
    k, v = (np.where(is_exact, *side) for side in sides)
    return k, v


def _held(cache: ListCache, layer: int, dtype: Any, exact: bool = False) -> tuple[Any, Any]:
    """With `exact`, the copies of those tokens that have any."""
    shape = len(cache.rows), cache.heads, cache_length(cache)
    heads = slice(layer * cache.heads, (layer + 1) * cache.heads)
    k, v = (np.zeros((*shape, dim), dtype) for dim in cache.dims)
    for b, row in enumerate(cache.rows):
        if pairs := [(exact and token.exact) or token[1:3] for token in row]:
            k[b, :, : len(row)] = np.array([key[heads] for key, _ in pairs]).swapaxes(0, 1)
            v[b, :, : len(row)] = np.array([value[heads] for _, value in pairs]).swapaxes(0, 1)
    return k, v


def _reads_copy(cache: ListCache, positions: Any) -> Any:
    """`[B, 1, L, S]`, for queries at `[B, L]` positions."""
    p, j = positions[:, None, :, None], cache.positions[:, None, None, :]
    return ((j == 0) | ((p - 16 < j) & (j <= p))) & (cache.codecs[0] == "int4")


def cache_length(cache: ListCache) -> int:
    return max(map(len, cache.rows), default=0)


def clear_cache(cache: ListCache) -> None:
    truncate_cache(cache, 0)
    cache.last_update, cache.has_entropy, cache.next_entropy = None, False, {}


def clone_cache(cache: ListCache) -> ListCache:
    return replace(
        cache, rows=[list(row) for row in cache.rows], next_entropy=dict(cache.next_entropy)
    )


def truncate_cache(cache: ListCache, position: Any) -> None:
    ends = np.broadcast_to(position, len(cache.rows)).astype(np.int64)
    if (ends != cache.next_positions).any():
        cache.last_update = None
    cache.rows = [[t for t in row if t.position < ends[b]] for b, row in enumerate(cache.rows)]
    cache.next_entropy = {
        b: x for b, x in cache.next_entropy.items() if ends[b] == cache.next_positions[b]
    }
    cache.next_positions, cache.floors = ends, np.minimum(cache.floors, ends)


def reorder_cache(cache: ListCache, rows: Any) -> None:
    order = np.asarray(rows, np.int64)
    cache.rows = [cache.rows[b] for b in order]
    cache.next_positions, cache.floors = cache.next_positions[order], cache.floors[order]
    cache.next_entropy = {i: cache.next_entropy.get(b, math.nan) for i, b in enumerate(order)}
    if cache.last_update:
        cache.last_update = cache.last_update[0], cache.last_update[1][order]


def _as_read(q: Any, cache: ListCache, options: dict[str, Any]) -> dict[str, Any]:
    """The options with which plain attention reads a cache's held tokens."""
    tokens, lengths = cache.last_update or (None, None)
    q_lengths = options.setdefault("q_lengths", lengths if tokens == q.shape[2] else q.shape[2])
    options.setdefault("q_offset", cache.next_positions - q_lengths)
    options["kv_lengths"] = np.minimum(cache.lengths, options.get("kv_lengths", cache.lengths))
    if cache.window_size:
        options.setdefault("window", (cache.window_size - 1, None))
    return {"causal": True, "key_positions": cache.positions, **options}


def cache_attention(q: Any, cache: ListCache, layer: int = 0, **options: Any) -> Any:
    held, options = _held(cache, layer, q.dtype), _as_read(q, cache, options)
    if cache.codec in (None, "fp8"):
        return attention(q, *held, **options)
    positions = np.broadcast_to(options["q_offset"], len(q))[:, None] + np.arange(q.shape[2])
    is_exact = _reads_copy(cache, positions)
    copies = _held(cache, layer, q.dtype, True) if is_exact.any() else held
    # Kernels may multiply integer codes in integers, so the plain computation does.
    in_integers = q.dtype == np.float32 and "fp8" not in cache.codecs
    return attention_on_codes(q, *held, (*copies, is_exact), in_integers, **options)


def cache_mass(q: Any, cache: ListCache, layer: int = 0, **options: Any) -> Any:
    """`attention_mass`, where k is a cache."""
    return attention_mass(q, _held(cache, layer, q.dtype)[0], **_as_read(q, cache, options))


def quantize_cache(cache: ListCache, codec: Any) -> None:
    before, cache.codec = cache.codecs, codec
    if cache.codecs == before:
        return
    for b, old in enumerate(cache.rows):
        cache.rows[b] = new = cache.stored([], old)
        if before[0] == cache.codecs[0] == "int4":
            cache.rows[b] = [x._replace(exact=y.exact) for x, y in zip(new, old, strict=True)]
    cache.drop_old_copies()


def quantize_cache_fp8(cache: ListCache) -> None:
    quantize_cache(cache, "fp8")


def quantize_cache_int8(cache: ListCache) -> None:
    quantize_cache(cache, "int8")


def _evict(cache: ListCache, b: int, ranks: dict[int, Any], count: int) -> int:
    """Drop the `count` lowest of the slots that have a rank."""
    gone = set(sorted(ranks, key=lambda slot: (ranks[slot], slot))[: max(count, 0)])
    cache.rows[b] = [token for slot, token in enumerate(cache.rows[b]) if slot not in gone]
    return len(gone)


def evict_cache(
    cache: ListCache, scores: Any, budget: int, keep_first: int = 4, keep_recent: int = 0
) -> int:
    return sum(
        _evict(
            cache,
            b,
            {j: scores[b][j] for j in range(keep_first, held - keep_recent)},
            held - budget,
        )
        for b, held in enumerate(cache.lengths)
    )


def evict_by_entropy(
    cache: ListCache,
    entropy_threshold: float,
    min_retention: float,
    keep_first: int = 4,
    keep_recent: int | None = None,
    span: int = 17,
) -> int:
    evicted = 0
    for b, (entropy, held) in enumerate(zip(cache.entropy, cache.lengths.tolist(), strict=True)):
        least = math.ceil(Fraction(str(min_retention)) * held)
        recent = least // 2 if keep_recent is None else keep_recent
        ranks = {}
        for j in range(keep_first, held - recent):
            if entropy[j] < entropy_threshold:
                around = entropy[max(j - span // 2, 0) : j - span // 2 + span].tolist()
                known = [x for x in around if not math.isnan(x)]
                ranks[j] = math.fsum(known) / len(known)
        evicted += _evict(cache, b, ranks, held - least)
    return evicted


def set_cache_entropy(cache: ListCache, entropy: Any, position: Any) -> None:
    cache.has_entropy = True
    for b, start in enumerate(np.broadcast_to(position, len(cache.rows))):
        given = dict(enumerate(np.asarray(entropy, np.float32)[b].tolist(), start))
        cache.rows[b] = [
            t._replace(entropy=given.get(t.position, t.entropy)) for t in cache.rows[b]
        ]
        if cache.next_positions[b] in given:
            cache.next_entropy[b] = given[cache.next_positions[b]]


def token_entropy(logits: Any) -> Any:
    log_p = log_softmax(logits)
    return -np.where(log_p == -np.inf, 0, np.exp(log_p) * log_p).sum(-1)


def save_cache(cache: ListCache, path: Any, metadata: dict[str, str] | None = None) -> None:
    notes = cache.metadata if metadata is None else metadata
    SAVED[str(path)] = replace(clone_cache(cache), metadata=dict(notes))


def load_cache(path: Any, pool_of: ListCache | None = None) -> Any:
    return SAVED.pop(str(path))


SAVED: dict[str, Any] = {}
