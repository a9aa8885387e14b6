"""Reads and writes the planes of a pool of pages, each `[H, slots, D]`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend_api.calls import CacheWriteCall, Codes, HostInts, KeyCenters, Keys, Pages
from ..backend_api.codes import CodecName, sides_of
from ..backend_api.primitives import AllPrimitives
from .context import Context
from .expr import Expr
from .quantization import dequantized, quantized


def pool_tokens(
    plane: Expr,
    codes: Codes | None,
    side: int,
    dim: int,
    slots: NDArray[np.int32],
    heads: range | None = None,
) -> Expr:
    """Some slots of a pool's K (side 0) or V (side 1) as floats, `[heads, slots, dim]`."""
    heads = range(plane.shape[0]) if heads is None else heads
    tokens = plane.slice(0, heads).take(slots, 1)
    if codes is None:
        return tokens
    scales = plane.wrap(codes.scales[side]).slice(0, heads).take(slots, 1)
    return dequantized(tokens, scales, sides_of(codes.codec)[side], dim)


def key_centers(
    p: AllPrimitives, centers: KeyCenters, sequences: range, keys: Keys, heads: range | None = None
) -> Expr:
    """The center of each of these keys, float32 `[heads, sequences * keys, D]`."""
    vectors = Expr(p, centers.vectors)
    chosen = np.concatenate([centers.of_keys(sequence, keys) for sequence in sequences])
    return (vectors if heads is None else vectors.slice(0, heads)).take(chosen, 1)


def gathered(
    p: AllPrimitives,
    read: Callable[[int, NDArray[np.int32]], Expr],
    pages: Pages,
    lengths: HostInts,
    keys: int,
    centers: KeyCenters | None = None,
) -> list[Expr]:
    """K, plus its centers, and V as `[B, H, keys, D]`, with zeros past each row's length.

    `read(side, slots)` gives what `pool_tokens` does.
    """
    slots = np.zeros((len(lengths), keys), np.int32)
    for row, length in enumerate(lengths.tolist()):
        slots[row, :length] = pages.slots(row, range(length))
    held = np.arange(keys) < lengths[:, None]
    results = []
    for side in (0, 1):
        tokens = read(side, slots.ravel())
        if side == 0 and centers is not None:
            tokens = tokens + key_centers(p, centers, range(len(lengths)), range(keys))
        tokens = tokens.reshape(tokens.shape[0], *slots.shape, tokens.shape[2]).swap(0, 1)
        if not held.all():
            tokens = tokens.where(Expr(p, p.from_numpy(held[:, None, :, None])), 0)
        results.append(tokens)
    return results


def _store(p: AllPrimitives, planes: list[Any], indices: Any, tokens: list[Any]) -> None:
    """Changes `planes` itself, so that a failure halfway leaves none that `put` has consumed."""
    for i, values in enumerate(tokens):
        planes[i] = p.put(planes[i], indices, values, 1)


def encoded(sides: list[Expr], dtype: str, codec: CodecName | None) -> list[Any]:
    """K and any V, each `[H, n, D]`, as what each of a layer's planes holds of them."""
    if codec is None:
        return [x.cast(dtype).data for x in sides]
    each = map(quantized, (x.cast(dtype) for x in sides), sides_of(codec))
    codes, scales = zip(*each, strict=True)
    return [x.data for x in (*codes, *scales)]


def _by_head(p: AllPrimitives, x: Any) -> Any:
    """`[B, H, T, D]` as `[H, B * T, D]`."""
    batch, heads, tokens, dim = p.shape(x)
    return p.reshape(x if batch == 1 else p.permute(x, (1, 0, 2, 3)), (heads, batch * tokens, dim))


def store_keys(p: AllPrimitives, indices: Any, call: CacheWriteCall) -> list[Any]:
    """For a layer that stores no V. `indices` has the call's slots, which have no padding."""
    tokens = encoded([Expr(p, _by_head(p, call.key))], call.dtype, call.codec)
    _store(p, call.planes, indices, tokens)
    return call.planes


def update_cache(context: Context, call: CacheWriteCall) -> list[Any]:
    p, slots, dtype = context.primitives, call.slots.ravel(), call.dtype
    tokens = [_by_head(p, call.key), _by_head(p, call.value)]
    if slots[slots.argmin()] < 0:  # For a few slots, `argmin` is several times as quick as `min`.
        taken = np.flatnonzero(slots >= 0)
        tokens, slots = [Expr(p, x).take(taken, 1).data for x in tokens], slots[taken]
    if call.codec or p.dtype_of(call.key) != dtype or p.dtype_of(call.value) != dtype:
        tokens = encoded([Expr(p, x) for x in tokens], dtype, call.codec)
    _store(p, call.planes, p.from_numpy(slots), tokens)
    return call.planes
