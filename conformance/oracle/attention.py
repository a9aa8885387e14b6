"""`AttentionOps`, with the whole score matrix in memory."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from . import dropout
from .mods import Grid, modded
from .quantization import in_sixteen_bits, rotated, rounded

VARIANTS = (
    "attention",
    "flash_attention",
    "grouped_query_attention",
    "multi_query_attention",
    "sliding_window_attention",
    "ring_attention",
)


def _per_row(value: Any, default: Any, batch: int) -> Any:
    return np.broadcast_to(default if value is None else value, batch).astype(np.int64)


def _masked(scores: Any, *masks: Any) -> Any:
    """Apply bool masks and float biases."""
    for mask in masks:
        if mask is not None and mask.dtype != bool:
            scores, mask = scores + mask, mask != -np.inf
        if mask is not None:
            scores = np.where(mask, scores, -np.inf)
    return scores


def _softmax(scores: Any) -> tuple[Any, Any]:
    """Weights and lse. A score of -inf has a weight of 0, whatever the rest of its row holds."""
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.where(peak == -np.inf, 0, np.exp(scores - peak))
    total = weights.sum(-1, keepdims=True)
    return np.where(scores == -np.inf, 0, weights / total), (peak + np.log(total))[..., 0]


def scale_of(q: Any, scale: Any) -> float:
    return 1 / math.sqrt(q.shape[3] or 1) if scale is None else float(scale)


def visible_product(weights: Any, is_visible: Any, x: Any) -> Any:
    """`weights @ x`, without the terms of hidden pairs, since 0 times an infinity would be NaN."""
    weights, is_finite = np.where(is_visible, weights, 0), np.isfinite(x)
    if is_finite.all():
        return weights @ x
    is_reached = is_visible.astype(x.dtype) @ (~is_finite).astype(x.dtype) > 0
    return np.where(is_reached, weights @ x, weights @ np.where(is_finite, x, 0))


def _of_blocks(block_mask: Any, block_size: Any, i: Any, j: Any) -> Any:
    if block_mask is None:
        return None
    mask = block_mask.reshape((1,) * (4 - block_mask.ndim) + block_mask.shape)
    rows, columns = (
        x // min(int(n), 2**62) for x, n in zip((i, j), _both(block_size), strict=True)
    )
    return mask[:, :, rows * (mask.shape[2] != 1), columns * (mask.shape[3] != 1)]


def _listed(key_indices: Any, kv_heads: int, heads: int, j: Any) -> Any:
    listed = (np.atleast_1d(key_indices)[..., None] == j).any(-2)
    listed = listed.reshape((1,) * (4 - listed.ndim) + listed.shape)
    return listed if listed.shape[1] == 1 else listed.repeat(heads // kv_heads, 1)


def _both(size: Any) -> tuple[Any, Any]:
    return (size[0], size[-1]) if np.ndim(size) else (size, size)


def _per_query(side: Any, batch: int, queries: int) -> Any:
    return np.broadcast_to(side, (batch, queries))[:, None, :, None]


def after_dropout(weights: Any, options: dict[str, Any]) -> Any:
    """`weights` is `[B, Hq, L, S]`, without the sink's."""
    if not options.get("dropout_p"):
        return weights
    seeding = options["dropout_p"], options["seed"], options.get("first_sequence", 0)
    return weights * dropout.factors(weights.shape, *seeding).astype(weights.dtype)


def key_scores(
    q: Any,
    k: Any,
    scale: Any = None,
    causal: bool = False,
    window: Any = None,
    mask: Any = None,
    bias: Any = None,
    alibi_slopes: Any = None,
    softcap: Any = None,
    sinks: Any = None,
    q_offset: Any = None,
    q_lengths: Any = None,
    kv_lengths: Any = None,
    key_positions: Any = None,
    key_range: Any = None,
    block_mask: Any = None,
    block_size: Any = None,
    key_indices: Any = None,
    dropout_p: Any = 0,
    seed: Any = None,
    first_sequence: int = 0,
    score_mod: Any = None,
    mask_mod: Any = None,
    mod_arrays: Any = None,
) -> Grid:
    """`[B, Hq, L, S]`, with -inf for each hidden key, and with the derivatives of the mods.

    `key_positions` `[B, S]` is for caches, and replaces j. `first_sequence` says which of several
    packed sequences this is, for dropout and the mods.
    """
    batch, heads, queries, _ = q.shape
    keys = k.shape[2]
    q_lengths, kv_lengths = _per_row(q_lengths, queries, batch), _per_row(kv_lengths, keys, batch)
    q_offset = _per_row(q_offset, kv_lengths - q_lengths, batch)
    i, slot = np.arange(queries)[:, None], np.arange(keys)
    p = i + q_offset[:, None, None, None]
    j = slot if key_positions is None else key_positions[:, None, None, :]

    scores = q @ np.repeat(k, heads // k.shape[1], 1).mT
    scores = scores * scale_of(q, scale)
    if softcap is not None:
        scores = float(softcap) * np.tanh(scores / float(softcap))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * np.abs(p - j).astype(q.dtype)
    left, right = (None, None) if window is None else window
    start, stop = (None, None) if key_range is None else key_range
    scores = _masked(
        scores,
        bias,
        mask,
        j <= p if causal else None,
        None if left is None else p - j <= left,
        None if right is None else j - p <= right,
        slot < kv_lengths[:, None, None, None],
        None if start is None else slot >= _per_query(start, batch, queries),
        None if stop is None else slot < _per_query(stop, batch, queries),
        _of_blocks(block_mask, block_size, i, slot),
        None if key_indices is None else _listed(key_indices, k.shape[1], heads, slot),
        i < q_lengths[:, None, None, None],
    )
    b = first_sequence + np.arange(batch)[:, None, None, None]
    grids = b, np.arange(heads)[:, None, None], p, j
    return modded(scores, grids, score_mod, mask_mod, mod_arrays)


def _scores(q: Any, k: Any, **options: Any) -> Any:
    """`[B, Hq, L, S + 1]`. The last score is the sink's."""
    (batch, heads, queries, _), sinks = q.shape, options.get("sinks")
    sink = np.full((batch, heads, queries, 1), -np.inf if sinks is None else sinks[:, None, None])
    q_lengths = _per_row(options.get("q_lengths"), queries, batch)[:, None, None, None]
    sink = _masked(sink.astype(q.dtype), np.arange(queries)[:, None] < q_lengths)
    return np.concatenate([key_scores(q, k, **options).values, sink], -1)


def softmax_parts(q: Any, k: Any, **options: Any) -> tuple[Any, Any, Any]:
    """The weights before dropout, with the sink's last; the lse; and which keys each row sees."""
    scores = _scores(q, k, **options)
    return *_softmax(scores), scores[..., :-1] != -np.inf


def attention_weights(q: Any, k: Any, **options: Any) -> Any:
    return after_dropout(softmax_parts(q, k, **options)[0][..., :-1], options)


def options_of_sequence(options: dict[str, Any], n: int, q_bounds: Any) -> dict[str, Any]:
    """Those of packed sequence n, as a call of its own."""
    own, count = {**options, "first_sequence": n}, len(q_bounds) - 1
    for name in ("q_offset", "kv_lengths"):
        if own.get(name) is not None:
            own[name] = np.broadcast_to(own[name], count)[n]
    if (slopes := own.get("alibi_slopes")) is not None:
        own["alibi_slopes"] = np.broadcast_to(slopes, (count, slopes.shape[-1]))[n]
    if (listed := own.get("key_indices")) is not None and listed.shape[-2:-1] > (1,):
        own["key_indices"] = listed[..., q_bounds[n] : q_bounds[n + 1], :]
    if own.get("key_range") is not None:
        own["key_range"] = [
            x if np.size(x) == 1 else np.ravel(x)[q_bounds[n] : q_bounds[n + 1]]
            for x in own["key_range"]
        ]
    return own


def sequences(options: dict[str, Any]) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
    """For each packed sequence: the index of its queries, that of its keys, and its options."""
    rest = {name: x for name, x in options.items() if not name.startswith("cu_seqlens")}
    q_bounds, k_bounds = options["cu_seqlens_q"], options.get("cu_seqlens_k")
    k_bounds = q_bounds if k_bounds is None else k_bounds
    for n in range(len(q_bounds) - 1):
        own = options_of_sequence(rest, n, q_bounds)
        keys: Any = np.s_[:, :, k_bounds[n] : k_bounds[n + 1]]
        if own.pop("block_table", None) is not None:  # `from_pages` gives it a row of its own.
            keys = np.s_[n : n + 1]
        yield np.s_[:, :, q_bounds[n] : q_bounds[n + 1]], keys, own


def from_pages(x: Any, options: dict[str, Any]) -> Any:
    """K or V as a padded batch, if it is in the caller's pages."""
    if options.get("block_table") is None:
        return x
    table, (_, heads, page_size, dim) = np.asarray(options["block_table"]), x.shape
    padded = np.zeros((len(table), heads, table.shape[1] * page_size, dim), x.dtype)
    for b, length in enumerate(np.broadcast_to(options["kv_lengths"], len(table))):
        j = np.arange(length)
        padded[b, :, :length] = x[table[b, j // page_size], :, j % page_size].swapaxes(0, 1)
    return padded


def is_packed(options: dict[str, Any]) -> bool:
    return options.get("cu_seqlens_q") is not None


def attention_mass(q: Any, k: Any, **options: Any) -> Any:
    k = from_pages(k, options)
    if is_packed(options):
        mass = np.zeros(k.shape[:3], q.dtype)
        for queries, keys, own in sequences(options):
            mass[keys] = attention_mass(q[queries], k[keys], **own)
        return mass
    options.pop("block_table", None)
    weights = attention_weights(q, k, **options).sum(2)
    return weights.reshape(*k.shape[:2], q.shape[1] // k.shape[1], k.shape[2]).sum(2)


def chosen_results(results: Any, return_lse: bool, return_max: bool) -> Any:
    """Of an output, an lse and the largest scores."""
    out, lse, largest = results
    wanted = out, *[lse] * bool(return_lse), *[largest] * bool(return_max)
    return wanted if len(wanted) > 1 else out


def attention(
    q: Any, k: Any, v: Any, return_lse: bool = False, return_max: bool = False, **options: Any
) -> Any:
    k, v = from_pages(k, options), from_pages(v, options)
    if is_packed(options):
        out = np.zeros((*q.shape[:3], v.shape[3]), q.dtype)
        lse, largest = np.full((2, *q.shape[:3]), -np.inf, q.dtype)
        for i, j, own in sequences(options):
            out[i], lse[i], largest[i] = attention(q[i], k[j], v[j], True, True, **own)
        return chosen_results((out, lse, largest), return_lse, return_max)
    options.pop("block_table", None)
    scores = _scores(q, k, **options)
    (weights, lse), scores = _softmax(scores), scores[..., :-1]
    v = np.repeat(v, q.shape[1] // k.shape[1], 1)
    out = visible_product(after_dropout(weights[..., :-1], options), scores != -np.inf, v)
    return chosen_results((out, lse, scores.max(-1, initial=-np.inf)), return_lse, return_max)


def attention_on_codes(
    q: Any,
    k: Any,
    v: Any,
    copies: tuple[Any, Any, Any],
    in_integers: bool,
    return_lse: bool = False,
    return_max: bool = False,
    **options: Any,
) -> Any:
    """`copies` has another K and V, and `[B, 1, L, S]`: which pairs read those.

    `in_integers` rounds to 16 bits each query, and each row's weights times their values' scales,
    64 keys at a time.
    """
    exact_k, exact_v, is_exact = copies
    scores = _scores(in_sixteen_bits(q) if in_integers else q, k, **options)
    if is_exact.any():
        scores[..., :-1] = np.where(
            is_exact, _scores(q, exact_k, **options)[..., :-1], scores[..., :-1]
        )
    (weights, lse), scores = _softmax(scores), scores[..., :-1]
    weights, is_seen = after_dropout(weights[..., :-1], options), scores != -np.inf
    group = q.shape[1] // k.shape[1]
    if in_integers:
        sizes = np.repeat(np.abs(v).max(3), group, 1)[:, :, None]
        sizes = np.where(np.isfinite(sizes) & (sizes > 0), sizes, 1)
        runs = np.split(weights * sizes, range(64, k.shape[2], 64), -1)
        weights = np.concatenate([*map(in_sixteen_bits, runs)], -1) / sizes
    out = visible_product(weights, is_seen & ~is_exact, np.repeat(v, group, 1))
    if is_exact.any():
        out += visible_product(weights, is_seen & is_exact, np.repeat(exact_v, group, 1))
    return chosen_results((out, lse, scores.max(-1, initial=-np.inf)), return_lse, return_max)


def flash_attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    scale: Any = None,
    causal: bool = False,
    num_kv_groups: Any = None,
    **options: Any,
) -> Any:
    return attention(q, k, v, mask=mask, scale=scale, causal=causal, **options)


grouped_query_attention = multi_query_attention = flash_attention


def flash_attention_fp8(q: Any, k: Any, v: Any, scale: Any = None, **options: Any) -> Any:
    scale = scale_of(q, scale)
    q, k, v = (rounded(x, "fp8").astype(q.dtype) for x in (rotated(q), rotated(k), v))
    return attention(q, k, v, scale=scale, **options)


def sliding_window_attention(
    q: Any, k: Any, v: Any, window_size: int, scale: Any = None, **options: Any
) -> Any:
    return attention(q, k, v, scale=scale, window=(window_size - 1, 0), **options)


def ring_attention(q: Any, k: Any, v: Any, chunk_size: Any = None, **options: Any) -> Any:
    return attention(q, k, v, **options)


def merge_attention(out_a: Any, lse_a: Any, out_b: Any, lse_b: Any) -> Any:
    weights, lse = _softmax(np.stack([lse_a, lse_b], -1))
    return weights[..., :1] * out_a + weights[..., 1:] * out_b, lse


def softmax_scaled_masked(scores: Any, scale: float, mask: Any = None) -> Any:
    return _softmax(_masked(scores * scale, mask))[0]


def split_heads(x: Any, num_heads: int) -> Any:
    return np.stack(np.split(x, num_heads, 2), 1)


def merge_heads(x: Any) -> Any:
    return np.concatenate(x.swapaxes(0, 1), 2)


def attention_reshape(qkv: Any, past_key: Any, past_value: Any) -> Any:
    q, k, v = (np.stack(np.split(third, len(past_key), 1)) for third in np.split(qkv, 3, 1))
    return q, np.concatenate([past_key, k.mT], 2), np.concatenate([past_value, v], 1)
