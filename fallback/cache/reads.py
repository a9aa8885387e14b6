"""The ops that read a cache."""

from typing import Any

import numpy as np

from ...backend_api.calls import AttentionCall, HostInts, Pages
from ...backend_api.dtypes import working_dtype
from ...backend_api.errors import ArgumentError
from ..attention import attention
from ..dispatch import Dispatcher
from ..expr import Expr
from .state import Cache


def gathered(pool: Expr, pages: Pages, lengths: HostInts, keys: int) -> Expr:
    """A pool's tokens as `[B, H, keys, D]`, with zeros past each row's length."""
    heads, _, dim = pool.shape
    slots = np.zeros((len(lengths), keys), np.int32)
    for row, length in enumerate(lengths.tolist()):
        slots[row, :length] = pages.slots(row, range(length))
    tokens = pool.take(slots.ravel(), 1).reshape(heads, len(lengths), keys, dim).swap(0, 1)
    held = np.arange(keys) < lengths[:, None]
    if held.all():
        return tokens
    return tokens.where(pool.wrap(pool.p.from_numpy(held[:, None, :, None])), 0)


def contents(cache: Cache) -> tuple[Any, Any]:
    pool = cache.pool
    with pool.lock:
        pages, lengths = cache.page_table(), cache.lengths
        k, v = (gathered(Expr(pool.p, x), pages, lengths, cache.longest).data for x in pool.planes)
    return k, v


def paged_call(cache: Cache, call: AttentionCall, default_window: bool) -> AttentionCall:
    """Restate a caller's options, given in positions, in the held slots that kernels work in."""
    is_simple = cache.window_size is None and cache.ragged_update is None
    if (
        is_simple
        and call.kv_lengths is None
        and all(row.length == call.sizes.keys for row in cache.rows)
    ):
        return call._replace(pages=cache.page_table())  # Slots are positions, in every row.
    held, queries = cache.lengths, call.sizes.queries
    q_lengths, q_offset, window = call.q_lengths, call.q_offset, call.window
    if q_lengths is None and cache.ragged_update and cache.ragged_update.tokens == queries:
        q_lengths = cache.ragged_update.lengths
    counts = queries if q_lengths is None else q_lengths
    if q_offset is not None:
        q_offset = q_offset - (cache.next_positions - held)
    elif call.kv_lengths is not None:  # Hiding keys doesn't move the queries.
        q_offset = held - counts
    if cache.window_size is not None:
        if default_window:
            window = cache.window_size - 1, None
        offsets = held - counts if q_offset is None else q_offset
        _refuse_dropped(cache, offsets, counts, None if window is None else window[0])
    kv_lengths = held if call.kv_lengths is None else np.minimum(held, call.kv_lengths)
    return call._replace(
        window=window,
        q_offset=q_offset,
        q_lengths=q_lengths,
        kv_lengths=kv_lengths,
        pages=cache.page_table(),
    )


def _refuse_dropped(cache: Cache, offsets: HostInts, counts: Any, left: int | None) -> None:
    has_queries = np.broadcast_to(counts, offsets.shape) > 0
    for index, row in enumerate(cache.rows):
        if (
            row.first_position > 0
            and has_queries[index]
            and (left is None or offsets[index] < left)
        ):
            raise ArgumentError(
                f"q needs tokens before position {row.first_position}, which row {index} has "
                f"dropped; with window_size {cache.window_size}, attend with no more queries than "
                "the last update had, and no wider a window"
            )


def cache_attention(d: Dispatcher, call: AttentionCall) -> Any:
    """Gathers K and V for an `attention` kernel if there is one, or else works tile by tile."""
    pages = call.pages
    if pages is None or not d.kernels.get("attention"):
        return attention(d, call)
    p, keys = d.primitives, call.sizes.keys
    lengths = np.full(call.sizes.batch, keys) if call.kv_lengths is None else call.kv_lengths
    dtype = call.dtype if pages.dtype == call.dtype else working_dtype(pages.dtype, call.dtype)
    k, v = (gathered(Expr(p, x), pages, lengths, keys).cast(dtype).data for x in (call.k, call.v))
    plain = call._replace(q=Expr(p, call.q).cast(dtype).data, k=k, v=v, dtype=dtype, pages=None)
    if (lengths == keys).all():
        plain = plain._replace(kv_lengths=None)
    out, lse = d.run("attention", plain)
    if call.return_lse:
        lse = Expr(p, lse).cast(working_dtype(call.dtype)).data
    return Expr(p, out).cast(call.dtype).data, lse
