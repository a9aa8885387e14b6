"""Takes a large shared part out of the keys before they are quantised.

One scale for a key has to cover its largest channel. In models such as Qwen2 a few channels are a
hundred times the rest, and about the same in every token, which would leave the rest no precision.
So a quantised pool stores each key less a *center*, `[H, D]` for each layer.

A center is fixed, while RoPE slowly turns the shared part away from it, so a center that gains
little at first does harm later. It is therefore zero except where it gains at least two bits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import AttentionCall, CacheWriteCall, HostInts
from ...backend_api.dtypes import working_dtype
from ...fallback.expr import Expr, concat
from ...fallback.quantization import quantized
from .pool import PAGE_SIZE, Pool, Slots, slots_of

Floats = NDArray[Any]

ENOUGH_KEYS = 8
"""Until a pool has seen this many, it may change its mind about a center."""
_MOST_SAMPLED = 64
_KEYS_FOR_A_SPREAD, _ENTRIES_FOR_A_TYPICAL_ONE = 4, 16
_OUTLIER = 6
"""How many times the typical entry a channel's median must be, to count as shared."""
_LEAST_GAIN, _LEAST_GAIN_TO_REVISE = 4, 2
_LARGEST_ENTRY = 1e30
"""Subtracting a center below this can't make a float32 overflow."""
_NO_SLOTS = np.zeros(0, np.int32)


def _peak(keys: Floats) -> Floats:
    """`[H, 1, 1]`: the largest entry of a typical key, which sets its quantisation step."""
    peak: Floats = np.median(np.abs(keys).max(2, keepdims=True), 1, keepdims=True)
    return peak


def _revised(center: Floats, keys: Floats) -> Floats:
    """`center` `[H, 1, D]`, but for the heads where another suits `keys` `[H, n, D]` far better."""
    median = np.median(keys, 1, keepdims=True)
    size, spread = (np.median(np.abs(x), (1, 2), keepdims=True) for x in (keys, keys - median))
    # A few keys, or copies of one, can't show how much keys vary.
    typical = np.where((spread > 0) & (keys.shape[1] >= _KEYS_FOR_A_SPREAD), spread, size)
    shared = np.where(np.abs(median) > _OUTLIER * typical, median, 0).astype(np.float32)
    best = np.where(_peak(keys) > _LEAST_GAIN * _peak(keys - shared), shared, 0)
    is_better = _peak(keys - center) > _LEAST_GAIN_TO_REVISE * _peak(keys - best)
    return np.where(is_better, best, center)


def observe(
    pool: Pool,
    layer: int,
    positions: HostInts,
    read: Callable[[HostInts], Expr],
    slots: Slots = _NO_SLOTS,
) -> None:
    """Let the keys that are about to be stored in `slots` have a say in the layer's center.

    `positions` has one for each, and `read` gives those at some indices, `[H, n, D]`.
    """
    # The key at position 0 is often an attention sink, unlike all others. It only stands in.
    later = np.flatnonzero(positions)
    indices = later if len(later) else np.arange(len(positions))
    stride = max(1, -(-len(indices) // _MOST_SAMPLED))
    keys = pool.p.to_numpy(read(indices[::stride]).data).astype(np.float64)
    keys = keys[:, (np.abs(keys) < _LARGEST_ENTRY).all((0, 2))]
    seen = pool.first_keys[layer]
    assert seen is not None
    if len(later):
        keys = seen = np.concatenate([seen, keys], 1)
    elif seen.shape[1]:
        return
    if keys[0].size >= _ENTRIES_FOR_A_TYPICAL_ONE:
        replace_center(pool, layer, _revised(host_center(pool, layer), keys), slots)
    pool.first_keys[layer] = seen if seen.shape[1] < ENOUGH_KEYS else None


def host_center(pool: Pool, layer: int) -> Floats:
    """float32 `[H, 1, D]`."""
    if (center := pool.key_center(layer)) is None:
        return np.zeros((pool.heads, 1, pool.dims[0]), np.float32)
    return pool.p.to_numpy(center)


def replace_center(pool: Pool, layer: int, center: Floats, unwritten: Slots = _NO_SLOTS) -> None:
    """The few keys that the pool may hold already are quantised again, around the new one."""
    if np.array_equal(center, host_center(pool, layer)):
        return
    assert pool.codec is not None
    p, size = pool.p, pool.pages_at_once * PAGE_SIZE
    held = np.setdiff1d(slots_of(np.flatnonzero(pool.references).astype(np.int32)), unwritten)
    on_device = p.from_numpy(np.ascontiguousarray(center))
    p.synchronize(on_device)
    pieces = []
    for first in range(0, len(held), size):
        slots = held[first : first + size]
        codes, scales = quantized(pool.tokens(layer, 0, slots) - Expr(p, on_device), pool.codec)
        p.schedule(pool.layer(layer), (codes.data, scales.data))
        pieces.append((slots, codes.data, scales.data))
    pool.wait_for_readers()
    pool.unfinished = partial(_store_keys, layer, on_device if center.any() else None, pieces)
    pool.finish()


def _store_keys(layer: int, center: Any, pieces: list[tuple[Slots, Any, Any]], pool: Pool) -> None:
    p, planes = pool.p, pool.layers[layer]
    for slots, codes, scales in pieces:
        planes[0] = p.put(planes[0], p.from_numpy(slots), codes, 1)
        planes[2] = p.put(planes[2], p.from_numpy(slots), scales, 1)
    p.schedule(planes, ())
    pool.key_centers[layer] = center


def less_center(pool: Pool, layer: int, key: Expr) -> Expr:
    """Keys `[..., H, n, D]`, rounded to the pool's dtype, as the pool is to quantise them."""
    key, center = key.cast(pool.dtype), pool.key_center(layer)
    if center is None:
        return key
    dtype = working_dtype(pool.dtype)
    return key.cast(dtype) - key.wrap(center).cast(dtype)


def _observe_write(pool: Pool, layer: int, call: CacheWriteCall, positions: HostInts) -> None:
    """`positions` has one for each of the call's tokens that isn't padding."""
    key, tokens = Expr(pool.p, call.key), call.slots.shape[1]
    taken = np.flatnonzero(call.slots >= 0)

    def read(indices: HostInts) -> Expr:
        rows, columns = np.divmod(taken[indices], tokens)
        parts = [
            key.slice(0, range(row, row + 1)).take(columns[rows == row], 2)
            for row in np.unique(rows).tolist()
        ]
        return concat(parts, 2).reshape(pool.heads, len(indices), pool.dims[0]).cast(pool.dtype)

    observe(pool, layer, positions, read, call.slots.ravel())


def prepared_write(
    pool: Pool, layer: int, call: CacheWriteCall, positions: Callable[[], HostInts]
) -> CacheWriteCall:
    """A plain write of the keys less their center, so that no kernel needs to know of one."""
    if pool.first_keys[layer] is not None:
        _observe_write(pool, layer, call, positions())
    if pool.key_centers[layer] is None:
        return call
    key = less_center(pool, layer, Expr(pool.p, call.key))
    value = Expr(pool.p, call.value).cast(pool.dtype)
    return call._replace(key=key.data, value=value.data, dtype=key.dtype)


def with_center(pool: Pool, layer: int, call: AttentionCall) -> AttentionCall:
    """The center moves all of a row's scores alike, which only these options can tell."""
    if call.softcap is None and call.sinks is None and not call.return_lse:
        return call
    center = pool.p.reshape(pool.key_center(layer), (pool.heads, pool.dims[0]))
    return call._replace(key_center=center)
