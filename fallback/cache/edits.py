"""The ops that change a cache. Their arguments have been checked against it."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec

import numpy as np

from ...backend_api.calls import HostInts
from ...backend_api.errors import ArgumentError
from ..expr import Expr
from .pool import PAGE_SIZE, Pool, pages_for, slots_of
from .state import Cache, Row, Update, empty_rows

Rest = ParamSpec("Rest")


def _edit(op: Callable[Concatenate[Cache, Rest], None]) -> Callable[Concatenate[Cache, Rest], None]:
    @wraps(op)
    def locked(cache: Cache, /, *args: Rest.args, **kwargs: Rest.kwargs) -> None:
        pool = cache.pool
        with pool.lock:
            pool.tidy()
            op(cache, *args, **kwargs)
            pool.tidy()  # Here, and not within the op, whose locals still hold the old leases.

    return locked


def _window_start(cache: Cache, position: int) -> int:
    """The earliest position that a token at `position` attends to."""
    return 0 if cache.window_size is None else max(0, position - cache.window_size + 1)


def _refuse_later(row: Row, index: int, position: int) -> None:
    if position > row.next_position:
        raise ArgumentError(
            f"position is {position}, but row {index} ends at {row.next_position}; "
            "it must be no later"
        )


def _kept_by_update(cache: Cache, index: int, position: int, count: int) -> range:
    """The positions that a row keeps when it takes `count` tokens at `position`."""
    row = cache.rows[index]
    _refuse_later(row, index, position)
    if position < row.next_position and row.first_position > 0:
        raise ArgumentError(
            f"position is {position}, but row {index} has dropped tokens and its next position is "
            f"{row.next_position}; leave position out to append, or go back with truncate_cache"
        )
    first = max(row.first_position, _window_start(cache, position) if count else 0)
    if position - first + count > cache.max_seq_len:
        raise ArgumentError(
            f"key would bring row {index} to {position - first + count} tokens; "
            f"the cache's max_seq_len is {cache.max_seq_len}"
        )
    return range(first, position)


def _with_room(cache: Cache, kept: list[range], counts: list[int]) -> list[Row]:
    """Rows that hold the `kept` positions, followed by `counts` slots that only they can see."""
    pool = cache.pool
    pool_copies, plans, needed = [], [], 0
    for row, span, count in zip(cache.rows, kept, counts, strict=True):
        start = row.start + span.start - row.first_position
        end = start + len(span)
        last = row.pages.ids[end // PAGE_SIZE] if count and span and end % PAGE_SIZE else None
        # After going back, the rest of the last page still holds tokens of the present rows.
        copied = last is not None and (span.stop < row.next_position or pool.is_shared(last))
        first_page, start = divmod(start, PAGE_SIZE) if span else (0, 0)
        stop_page = pages_for(end) - copied if span else 0
        fresh = pages_for(start + len(span) + count) - (stop_page - first_page)
        plans.append((slice(first_page, stop_page), start, fresh))
        if copied:
            pool_copies.append((last, needed))
        needed += fresh

    free = pool.free_pages(needed) if needed else np.zeros(0, np.int32)
    if pool_copies:
        sources, targets = np.array(pool_copies, np.int32).T
        pool.write(slots_of(free[targets]), pool.read(slots_of(sources)))

    rows = []
    for row, span, count, (pages, start, fresh) in zip(
        cache.rows, kept, counts, plans, strict=True
    ):
        lease = row.pages
        if fresh or pages.stop - pages.start != len(lease.ids):
            lease = pool.lease(np.concatenate([lease.ids[pages], free[:fresh]]))
            free = free[fresh:]
        rows.append(Row(lease, start, len(span) + count, span.start))
    return rows


@_edit
def update(
    cache: Cache, key: Expr, value: Expr, positions: HostInts | None, lengths: HostInts | None
) -> None:
    """key `[B, H, T, D]`, value `[B, H, T, Dv]`."""
    pool = cache.pool
    batch, heads, tokens, _ = key.shape
    counts = [tokens] * batch if lengths is None else lengths.tolist()
    starts = [row.next_position for row in cache.rows] if positions is None else positions.tolist()
    kept = [_kept_by_update(cache, i, starts[i], counts[i]) for i in range(batch)]
    rows = _with_room(cache, kept, counts)

    if any(counts):
        planes = [x.swap(0, 1).reshape(heads, batch * tokens, x.shape[3]) for x in (key, value)]
        if lengths is not None:
            taken = np.flatnonzero(np.arange(tokens) < lengths[:, None])
            planes = [x.take(taken, 1) for x in planes]
        slots = [row.slots(row.length - n, row.length) for row, n in zip(rows, counts, strict=True)]
        pool.write(np.concatenate(slots), [x.cast(pool.dtype).data for x in planes])
    cache.commit(tuple(rows), None if lengths is None else Update(tokens, lengths))


@_edit
def truncate(cache: Cache, positions: HostInts) -> None:
    if np.array_equal(positions, cache.next_positions):
        return
    rows = []
    for index, (row, position) in enumerate(zip(cache.rows, positions.tolist(), strict=True)):
        _refuse_later(row, index, position)
        if _window_start(cache, position) < min(row.first_position, position):
            raise ArgumentError(
                f"position is {position}, whose window starts at {_window_start(cache, position)}, "
                f"but row {index} has dropped the tokens before {row.first_position}; "
                "go back less far, or clone the cache before the updates that you may undo"
            )
        rows.append(row.keeping(cache.pool, row.first_position, position))
    cache.commit(tuple(rows))


@_edit
def reorder(cache: Cache, order: HostInts) -> None:
    last = cache.ragged_update
    rows = tuple(cache.rows[index].shared(cache.pool) for index in order.tolist())
    cache.commit(rows, last and last._replace(lengths=last.lengths[order]))


@_edit
def clear(cache: Cache) -> None:
    old = cache.pool
    pool = Pool(old.p, old.heads, old.dims, old.dtype)
    cache.pool, cache.rows, cache.ragged_update = pool, empty_rows(pool, len(cache.rows)), None
