"""The ops that read a cache."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from ...backend_api.calls import AttentionCall, AttentionSizes
from ...backend_api.checks import attention as attention_checks
from ...backend_api.checks import cache as cache_checks
from ...backend_api.errors import ArgumentError
from ...fallback.pages import gathered
from ..dispatch import Dispatcher
from .state import Cache
from .tables import Tables, placed

Checked = Callable[..., Callable[..., AttentionCall]]
"""`CheckCache.checked`."""
_FOR_ANY_LENGTH = frozenset(
    {"scale", "causal", "window", "softcap", "return_lse"}
    | {"alibi_slopes", "sinks", "q_offset", "q_lengths"}
)
"""The options whose checks don't depend on how many keys there are."""


def contents(cache: Cache, layer: int) -> tuple[Any, Any]:
    pool = cache.pool
    with pool.lock:
        tables, planes, codes = cache.tables(), pool.layer(layer), pool.codes(layer)
        layout = tables.pages, tables.lengths, tables.longest
        centers = tables.key_centers(pool, tables.centers_in(layer))
        k, v = gathered(pool.p, planes, codes, *layout, centers)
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
    try:
        with reading:
            with pool.lock:  # A clone's write may consume the planes, or renumber the pages.
                tables, planes = cache.tables(), pool.layer(layer)
                operands = q, planes[0], None if is_mass else planes[1], options
                call = _checked_call(checked, check, operands, tables)
                call = _paged_call(cache, tables, call, layer, options)
                if pool.codec and any(each := tables.centers_in(layer)):
                    call = call._replace(key_centers=tables.key_centers(pool, each, call))
                if not pool.is_in_host_memory:
                    result = dispatcher.run(op, call)
                    readers = (result,) if is_mass else result[: 1 + call.return_lse]
                    pool.p.schedule(planes, readers)
                    return result
                pool.readers[reading] = id(cache)
            return dispatcher.run(op, call)
    finally:
        pool.readers.pop(reading, None)


def _checked_call(
    checked: Checked, check: Any, operands: tuple[Any, ...], tables: Tables
) -> AttentionCall:
    """Where it can, it checks as if there were no keys, so that one check serves every token."""
    batch, call = len(tables.sequences), None
    if _FOR_ANY_LENGTH.issuperset(operands[-1]):
        try:  # noqa: SIM105 - `suppress` would add a microsecond to every call.
            call = checked(check, operands, (batch, 0))(*operands)
        except ArgumentError:
            pass  # It is raised again below, with the cache's true shape in its message.
    return call or checked(check, operands, (batch, tables.longest))(*operands)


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
    batch, q_heads, kv_heads, queries, _, head_dim, value_dim = call.sizes
    sizes = AttentionSizes(batch, q_heads, kv_heads, queries, tables.longest, head_dim, value_dim)
    if tables.is_uniform and cache.window_size is None and last is None and call.kv_lengths is None:
        return call._replace(sizes=sizes, pages=tables.pages, codes=codes)  # Slots are positions.

    q_lengths = call.q_lengths
    if q_lengths is None and last and last.tokens == queries:
        q_lengths = last.lengths
    call = with_default_window(call, cache.window_size, options)
    fields = tables.placement(call, queries if q_lengths is None else q_lengths, cache.window_size)
    return placed(call._replace(sizes=sizes, q_lengths=q_lengths, codes=codes), fields)
