"""The ops that read a cache."""

from typing import Any

import numpy as np

from ...backend_api.calls import AttentionCall, HostInts
from ...backend_api.errors import ArgumentError
from ...fallback.pages import gathered
from .state import Cache


def contents(cache: Cache) -> tuple[Any, Any]:
    pool = cache.pool
    with pool.lock:
        k, v = gathered(
            pool.p, pool.planes, pool.codes, cache.page_table(), cache.lengths, cache.longest
        )
        pool.p.schedule(pool.planes, (k.data, v.data))
    return k.cast(pool.dtype).data, v.cast(pool.dtype).data


def paged_call(cache: Cache, call: AttentionCall, default_window: bool) -> AttentionCall:
    """Add what a kernel must know of the cache, using as few features as will do."""
    pages, codes, keys = cache.page_table(), cache.pool.codes, call.sizes.keys
    is_simple = cache.window_size is None and cache.ragged_update is None
    if (
        is_simple
        and call.kv_lengths is None
        and all(sequence.length == sequence.next_position == keys for sequence in cache.sequences)
    ):
        return call._replace(pages=pages, codes=codes)  # Slots are positions, in every sequence.

    held, ends, queries = cache.lengths, cache.next_positions, call.sizes.queries
    q_lengths, window = call.q_lengths, call.window
    if q_lengths is None and cache.ragged_update and cache.ragged_update.tokens == queries:
        q_lengths = cache.ragged_update.lengths
    counts = np.full(len(held), queries) if q_lengths is None else q_lengths
    offsets = ends - counts if call.q_offset is None else call.q_offset
    if cache.window_size is not None:
        window = (cache.window_size - 1, None) if default_window else window
        _refuse_dropped(cache, offsets, counts, None if window is None else window[0])

    # Gaps that lie behind all the queries matter only to a window or to ALiBi.
    measures_distance = window is not None or call.alibi_slopes is not None
    needs_positions = any(
        len(sequence.scattered)
        and (
            measures_distance
            or offset < sequence.next_position - sequence.length + len(sequence.scattered)
        )
        for sequence, offset in zip(cache.sequences, offsets.tolist(), strict=True)
    )
    q_offset: HostInts | None = offsets if needs_positions else offsets - (ends - held)
    if not needs_positions and call.q_offset is None and call.kv_lengths is None:
        q_offset = None  # It is the default.
    return call._replace(
        window=window,
        q_offset=q_offset,
        q_lengths=q_lengths,
        kv_lengths=held if call.kv_lengths is None else np.minimum(held, call.kv_lengths),
        pages=pages,
        codes=codes,
        key_positions=cache.positions if needs_positions else None,
    )


def _refuse_dropped(cache: Cache, offsets: HostInts, counts: HostInts, left: int | None) -> None:
    for index, sequence in enumerate(cache.sequences):
        oldest_needed = 0 if left is None else max(0, offsets[index] - left)
        if counts[index] and oldest_needed < sequence.window_floor:
            raise ArgumentError(
                f"q needs tokens before position {sequence.window_floor}, which row {index} has "
                f"dropped; with window_size {cache.window_size}, attend with no more queries than "
                "the last update had, and no wider a window"
            )
