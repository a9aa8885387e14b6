"""Blocked attention on BLAS, updating each tile in place.

It serves float64, and everything when the SIMD extension wasn't built.
"""

from functools import reduce
from typing import Any

import numpy as np

from ...backend_api import Kernel, dropout
from ...backend_api.calls import AttentionCall, Pair
from ...backend_api.codes import code_values, sides_of
from ...backend_api.dtypes import working_dtype
from ...backend_api.plan import AttentionPlan
from ...fallback.attention.tiling import Block, BlockMask, blocks
from .primitives import Array, quietly

TILE_ELEMENTS = 2**18

# Packed sequences and block tables reach this kernel through the fallback, a sequence at a time.
FEATURES = frozenset(
    [
        "causal",
        "window",
        "mask",
        "bias",
        "extra_bias",
        "alibi_slopes",
        "softcap",
        "sinks",
        "q_offset",
        "q_lengths",
        "kv_lengths",
        "pages",
        "return_lse",
        "codes",
        "key_positions",
        "key_centers",
        "key_range",
        "block_mask",
        "block_size",
        "dropout_p",
        "seed",
    ]
)


def _part(x: Array, *spans: range) -> Array:
    """A view along the leading axes, except those of size 1, which broadcast."""
    cuts = zip(x.shape, spans, strict=False)
    return x[tuple(slice(None) if n == 1 else slice(span.start, span.stop) for n, span in cuts)]


def saturated(x: Array, dtype: Any) -> Array:
    """Cast to a working dtype. Finite values stay finite: -inf would hide a key."""
    if x.itemsize > np.dtype(dtype).itemsize:
        limit = np.finfo(dtype).max
        x = np.where(np.isinf(x), x, np.clip(x, -limit, limit))
    return x.astype(dtype, copy=False)


def _read(call: AttentionCall, side: int, block: Block, keys: range, dtype: Any) -> Array:
    """A tile of K (side 0) or V (side 1), `[rows, kv_heads, keys, D]`."""
    x = call.v if side else call.k
    if call.pages is None:
        return _part(x, block.sequences, block.kv_heads, keys).astype(dtype, copy=False)
    slots = np.stack([call.pages.slots(row, keys) for row in block.sequences])
    tile = _part(x, block.kv_heads).take(slots, 1)
    if call.codes is not None:
        tile = code_values(sides_of(call.codes.codec)[side]).take(tile)
        tile *= _part(call.codes.scales[side], block.kv_heads).take(slots, 1)
        if side == 0 and (centers := call.key_centers) is not None:
            chosen = np.stack([centers.of_keys(row, keys) for row in block.sequences])
            tile = tile + _part(centers.vectors, block.kv_heads).take(chosen, 1)
    return tile.swapaxes(0, 1).astype(dtype, copy=False)


def _distances(block: Block, keys: range, dtype: Any) -> Array:
    """j - p, `[queries, keys]`; without gaps in the keys, as a view of one short vector."""
    if block.key_positions is not None:
        queries = block.position + np.arange(len(block.queries))[:, None]
        return np.asarray(block.key_positions[keys.start : keys.stop] - queries, dtype)
    span = block.distances(keys)
    line = np.arange(span.start, span.stop).astype(dtype)
    return np.lib.stride_tricks.sliding_window_view(line, len(keys))[::-1]


def _block_mask(call: AttentionCall, size: Pair, block: Block, keys: range) -> Array:
    """The block mask, with an entry for each score of a tile."""
    mask = _part(call.block_mask, block.sequences, block.q_heads)
    for axis, span, each in zip((2, 3), (block.queries, keys), size, strict=True):
        if mask.shape[axis] != 1:
            mask = mask[(slice(None),) * axis + (np.arange(span.start, span.stop) // each,)]
    return mask


def _dropout_factors(
    call: AttentionCall, seed: int, block: Block, keys: range, dtype: Any
) -> Array:
    rows = dropout.row_words(seed, block.sequences, block.q_heads, block.queries)
    hashes = dropout.mix(rows + dropout.key_words(seed, keys))
    stays = hashes >> 8 >= dropout.threshold(call.dropout_p)
    return np.asarray(stays * np.asarray(dropout.kept_scale(call.dropout_p), dtype))


def _bias_and_hidden(call: AttentionCall, block: Block, keys: range, dtype: Any) -> tuple[Any, Any]:
    """What to add to a tile's scores, and which of them to hide; either may be None."""
    spans = block.sequences, block.q_heads, block.queries, keys
    bias, hidden = None, []
    if call.bias is not None:
        bias = saturated(_part(call.bias, *spans), dtype)
        if call.extra_bias is not None:
            bias = bias + saturated(_part(call.extra_bias, *spans), dtype)
        hidden.append(bias == -np.inf)
    if call.mask is not None:
        hidden.append(~_part(call.mask, *spans))
    if call.block_size is not None:
        hidden.append(~_block_mask(call, call.block_size, block, keys))
    if call.key_range is not None:
        starts, stops = block.plan.ranges_of(block.sequences, block.queries)[:, :, None, :, None]
        indices = np.arange(keys.start, keys.stop)
        hidden.append((indices < starts) | (indices >= stops))
    left, right, distances = block.plan.left, block.plan.right, block.distances(keys)
    if left is not None and distances[0] < -left:
        hidden.append(_distances(block, keys, np.int64) < -left)
    if right is not None and distances[-1] > right:
        hidden.append(_distances(block, keys, np.int64) > right)
    return bias, reduce(np.logical_or, hidden) if hidden else None


def _product_of_seen(weights: Array, values: Array, seen: Array) -> Array:
    """`weights @ values` without the hidden keys, whose weights of 0 don't stop a NaN."""
    is_finite = np.isfinite(values)
    product: Array = weights @ np.where(is_finite, values, 0)
    others = np.where(is_finite, 0, values)
    matters: Any = seen.any(2) & ~is_finite.all(3)
    for key in np.flatnonzero(matters.any((0, 1))):
        terms = weights[..., key, None] * others[:, :, None, key]
        product += np.where(seen[..., key, None], terms, 0)
    return product


def _attend(call: AttentionCall, block: Block, dtype: Any) -> tuple[Array, Array]:
    """The output and lse of one block, `[rows, q_heads, queries, ...]`."""
    shape = len(block.sequences), len(block.q_heads), len(block.queries)
    # A group's query heads stack as extra rows of one matmul, so K and V aren't repeated.
    stacked = shape[0], len(block.kv_heads), shape[1] // len(block.kv_heads) * shape[2]
    q = _part(call.q, block.sequences, block.q_heads, block.queries).astype(dtype, order="C")
    q = q.reshape(*stacked, call.sizes.head_dim)
    q *= call.scale

    # Finite, so that an empty row never meets -inf less -inf.
    row_max = np.full((*shape, 1), np.finfo(dtype).min)
    row_sum = np.zeros_like(row_max)
    weighted = np.zeros((*shape, call.sizes.value_dim), dtype)
    if call.sinks is not None:
        sinks = saturated(_part(call.sinks, block.q_heads), dtype)[:, None, None]
        row_max = np.maximum(row_max, sinks)
        row_sum = np.exp(sinks - row_max)

    for keys in block.key_tiles:
        assert isinstance(keys, range)  # It takes no `key_indices`.
        bias, hidden = _bias_and_hidden(call, block, keys, dtype)
        if hidden is not None and hidden.all():
            continue
        scores = (q @ _read(call, 0, block, keys, dtype).mT).reshape(*shape, len(keys))
        if call.softcap is not None:
            scores /= call.softcap
            np.tanh(scores, out=scores)
            scores *= call.softcap
        if call.alibi_slopes is not None:
            slopes = saturated(_part(call.alibi_slopes, block.sequences, block.q_heads), dtype)
            scores -= slopes[:, :, None, None] * np.abs(_distances(block, keys, dtype))
        if bias is not None:
            scores += bias
        if hidden is not None:
            np.copyto(scores, -np.inf, where=hidden)

        new_max = np.maximum(row_max, scores.max(-1, keepdims=True))
        scores -= new_max
        np.exp(scores, out=scores)
        decay, row_max = np.exp(row_max - new_max), new_max
        row_sum = row_sum * decay + scores.sum(-1, keepdims=True)
        if call.seed is not None:
            scores *= _dropout_factors(call, call.seed, block, keys, dtype)
        values, weights = _read(call, 1, block, keys, dtype), scores.reshape(*stacked, len(keys))
        product = weights @ values
        if hidden is not None and not np.isfinite(product).all():
            seen = np.broadcast_to(~hidden, scores.shape).reshape(weights.shape)
            product = _product_of_seen(weights, values, seen)
        weighted *= decay
        weighted += product.reshape(weighted.shape)
    return np.where(row_sum == 0, 0, weighted / row_sum), (row_max + np.log(row_sum))[..., 0]


@quietly
def attention(call: AttentionCall) -> tuple[Array, Array]:
    sizes = call.sizes
    shape = sizes.batch, sizes.q_heads, sizes.queries
    out = np.zeros((*shape, sizes.value_dim), call.q.dtype)
    lse = np.full(shape, -np.inf, working_dtype(call.dtype))
    dtype = working_dtype(call.dtype, call.k.dtype.name)
    mask = call.block_size and BlockMask(call.block_mask, call.block_size)
    for block in blocks(AttentionPlan(call), TILE_ELEMENTS, mask):
        for whole, result in zip((out, lse), _attend(call, block, dtype), strict=True):
            _part(whole, block.sequences, block.q_heads, block.queries)[...] = result
    return out, lse


KERNELS = tuple(
    Kernel(name="blas", op=op, run=attention, features=FEATURES, trusted=True)
    for op in ("attention", "cache_attention")
)
