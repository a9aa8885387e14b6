"""The ops that read a cache."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from ...backend_api.calls import AttentionCall
from ...backend_api.checks import attention as attention_checks
from ...backend_api.checks import cache as cache_checks
from ...fallback.pages import gathered
from ..dispatch import Dispatcher
from .state import Cache
from .tables import Tables

Checked = Callable[..., Callable[..., Any]]
"""`CheckCache.checked`."""


def contents(cache: Cache, layer: int) -> tuple[Any, Any]:
    pool = cache.pool
    with pool.lock:
        tables, planes, codes = cache.tables(), pool.layer(layer), pool.codes(layer)
        k, v = gathered(pool.p, planes, codes, tables.pages, tables.lengths, tables.longest)
        pool.p.schedule(planes, (k.data, v.data))
    return k.cast(pool.dtype).data, v.cast(pool.dtype).data


def attend(
    dispatcher: Dispatcher,
    checked: Checked,
    op: str,
    q: Any,
    cache: Cache,
    layer: Any,
    options: dict[str, Any],
) -> Any:
    """Check and run `cache_attention` or `attention_mass`, and give what its kernel gives."""
    pool, is_mass = cache.pool, op == "attention_mass"
    check = attention_checks.cache_mass if is_mass else attention_checks.cache_attention
    layer = cache_checks.layer(layer, pool.num_layers)
    reading = threading.Lock()
    with reading:
        with pool.lock:  # A clone's write may consume the planes, or renumber the pages.
            tables, planes = cache.tables(), pool.layer(layer)
            operands = q, planes[0], None if is_mass else planes[1], options
            call = checked(check, operands, (len(tables.sequences), tables.longest))(*operands)
            call = _paged_call(cache, tables, call, layer, options)
            if not pool.is_in_host_memory:
                result = dispatcher.run(op, call)
                readers = (result,) if is_mass else result[: 1 + call.return_lse]
                pool.p.schedule(planes, readers)
                return result
            cache.readers.append(reading)
        try:
            return dispatcher.run(op, call)
        finally:
            cache.readers.remove(reading)


def with_default_window(
    call: AttentionCall, window_size: int | None, options: Mapping[str, Any]
) -> AttentionCall:
    if window_size is None or options.get("window") is not None:
        return call
    return call._replace(window=(window_size - 1, None))


def _paged_call(
    cache: Cache, tables: Tables, call: AttentionCall, layer: int, options: Mapping[str, Any]
) -> AttentionCall:
    """Add what a kernel must know of the cache."""
    codes, last = cache.pool.codes(layer), cache.ragged_update
    if tables.is_uniform and cache.window_size is None and last is None and call.kv_lengths is None:
        return call._replace(pages=tables.pages, codes=codes)  # Slots are positions.

    q_lengths, queries = call.q_lengths, call.sizes.queries
    if q_lengths is None and last and last.tokens == queries:
        q_lengths = last.lengths
    call = with_default_window(call, cache.window_size, options)
    fields = tables.placement(call, queries if q_lengths is None else q_lengths, cache.window_size)
    return call._replace(q_lengths=q_lengths, codes=codes, **fields)
