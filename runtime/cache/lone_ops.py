"""The ops that store or read one layer of one cache, outside a step but by the same means."""

import threading
from functools import partial
from typing import Any

import numpy as np

from ...backend_api.calls import CacheWriteCall
from ...backend_api.checks import arrays
from ...backend_api.checks import cache as cache_checks
from ...backend_api.checks.attention import cached_operands
from ...backend_api.checks.options import DROPOUT, LAYOUTS, check_names
from ...backend_api.errors import ArgumentError
from ...fallback.pages import gathered
from ..dispatch import BINDERS, Arguments, Bound, Dispatcher
from .draft import Draft
from .reader import Queries, Reader
from .state import Cache, Update


def contents(cache: Cache, layer: int) -> tuple[Any, Any]:
    pool = cache.pool
    with pool.lock:
        batch, planes, codes = cache.batch(), pool.layer(layer), pool.codes(layer)
        layout = batch.pages, batch.lengths, batch.longest
        k, v = gathered(pool.p, planes, codes, *layout, batch.key_centers(batch.centers_in(layer)))
        pool.p.schedule(planes, (k.data, v.data))
    return k.cast(pool.dtype).data, v.cast(pool.dtype).data


def _bind_update(dispatcher: Dispatcher, op: str, operands: Arguments, _: Arguments) -> Bound:
    cache, key, value, placement = operands
    p, pool, batch = dispatcher.primitives, cache.pool, len(cache.sequences)
    if pool.num_layers > 1:
        raise ArgumentError(
            f"cache has {pool.num_layers} layers, and update_cache can fill only one; "
            "use cache_step"
        )
    tokens = cache_checks.new_tokens(p, key, value, batch, pool.heads, pool.dims)

    def checked(position: Any, lengths: Any, entropy: Any) -> tuple[Any, Any, Any]:
        if position is not None:
            position = arrays.per_sequence(p, "position", position, batch, 0, arrays.MAX_POSITION)
        if lengths is not None:
            lengths = arrays.per_sequence(p, "lengths", lengths, batch, 0, tokens)
        if entropy is not None:
            entropy = cache_checks.entropy(p, entropy, batch, tokens)
        return position, lengths, entropy

    def update(cache: Cache, key: Any, value: Any, placement: tuple[Any, Any, Any]) -> None:
        pool, (positions, lengths, entropy) = cache.pool, checked(*placement)
        counts = [tokens] * batch if lengths is None else lengths.tolist()
        with pool.lock:
            pool.tidy()
            draft = Draft([cache], counts, tokens, positions, entropy)
            pool.p.schedule(draft.store(dispatcher, None, 0, key, value)[0], ())
            last = None if lengths is None else Update(tokens, lengths)
            has_entropy = cache.was_given_entropy or entropy is not None
            cache.commit(tuple(draft.sequences()), last, was_given_entropy=has_entropy)
            del draft  # It holds the pages that the cache has just let go.
            pool.tidy()

    checked(*placement)
    no_slots = np.zeros((0, 0), np.int32)
    dispatcher.foresee(
        op, CacheWriteCall(pool.layers[0], key, value, pool.dtype, no_slots, pool.codec)
    )
    return Bound(update)


def _bind_read(dispatcher: Dispatcher, op: str, operands: Arguments, _: Arguments) -> Bound:
    q, cache, given = operands
    pool, is_mass = cache.pool, op == "cache_mass"
    options = {name: x for name, x in given.items() if name != "layer"}
    if is_mass:
        check_names("attention_mass of a cache", options, ("return_lse", *LAYOUTS, *DROPOUT))
    else:
        check_names(op, options, LAYOUTS)
    dims = pool.dims[0], 0 if is_mass else pool.dims[1]
    shape = len(cache.sequences), pool.heads, cache.longest, dims
    sizes, dtype = cached_operands(dispatcher.primitives, q, *shape)
    reader = Reader(dispatcher, "attention_mass" if is_mass else op, sizes, dtype, options)
    return Bound(partial(_read, reader, sizes.queries))


def _read(reader: Reader, tokens: int, q: Any, cache: Cache, options: dict[str, Any]) -> Any:
    pool, reading = cache.pool, threading.Lock()
    layer = cache_checks.layer(options["layer"], pool.num_layers)
    try:
        with reading:
            with pool.lock:  # A clone's write may consume the planes, or renumber the pages.
                batch, planes, last = cache.batch(), pool.layer(layer).copy(), cache.ragged_update
                lengths = last.lengths if last and last.tokens == tokens else None
                centers = batch.centers_in(layer) if pool.codec else []
                arguments = batch, Queries(cache.window_size, None, lengths), q, planes, centers
                if not pool.is_in_host_memory:
                    return pool.scheduled(planes, reader, *arguments, options)
                pool.readers[reading] = id(cache)
            return reader(*arguments, options)
    finally:
        pool.readers.pop(reading, None)


BINDERS.update(update_cache=_bind_update, cache_attention=_bind_read, cache_mass=_bind_read)
