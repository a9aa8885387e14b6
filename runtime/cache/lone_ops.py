"""The ops that store or read one layer of one cache, outside a step but by the same means."""

import threading
from functools import partial
from typing import Any

import numpy as np

from ...backend_api.calls import CacheWriteCall
from ...backend_api.checks import arrays
from ...backend_api.checks import cache as cache_checks
from ...backend_api.checks.attention import cached_operands
from ...backend_api.checks.options import DROPOUT, LAYOUTS, RESULTS, check_names
from ...backend_api.errors import ArgumentError
from ...backend_api.layers import KVLayer, Layer
from ..dispatch import BINDERS, Arguments, Bound, Dispatcher
from .by_layer import ByLayer, expect_kind
from .draft import Draft
from .form import head_sizes
from .reader import ATTENDED, HOLDING_TOKENS, Queries, Reader
from .state import Cache, Update


def contents(cache: Cache, layer: int) -> tuple[Any, Any]:
    expect_kind("get_cache", layer, cache.pool.form.layers[layer], HOLDING_TOKENS)
    number, own = cache.pool.places[layer]
    with cache.pool.lock:
        batch = cache.batch(number)
        return batch.gathered(own, batch.centers_in(own), cache.copies(layer))


def _bind_update(dispatcher: Dispatcher, op: str, operands: Arguments, _: Arguments) -> Bound:
    cache, key, value, placement = operands
    p, batch, (layers, dtype, codec) = dispatcher.primitives, len(cache.held[0]), cache.pool.form
    if len(layers) > 1 or not isinstance(layers[0], KVLayer):
        what = f"{len(layers)} layers" if len(layers) > 1 else f"a {type(layers[0]).__name__}"
        raise ArgumentError(
            f"cache has {what}, and update_cache can fill only one of K and V; use cache_step"
        )
    tokens = cache_checks.new_tokens(p, key, value, batch, *head_sizes(layers[0]))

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
            p.schedule(draft.parts[0].store(dispatcher, None, 0, key, value)[0], ())
            draft.copied(dispatcher, None, 0, key, value)
            last = None if lengths is None else Update(tokens, lengths)
            has_entropy = cache.was_given_entropy or entropy is not None
            cache.commit(draft.held()[0], last, was_given_entropy=has_entropy)
            del draft  # It holds the pages that the cache has just let go.
            pool.tidy()

    checked(*placement)
    planes, no_slots = cache.pool.sections[0].layers[0], np.zeros((0, 0), np.int32)
    dispatcher.foresee(op, CacheWriteCall(planes, key, value, dtype, no_slots, codec))
    return Bound(update)


def _bind_read(dispatcher: Dispatcher, op: str, operands: Arguments, _: Arguments) -> Bound:
    is_mass, (cache, given) = op == "cache_mass", operands[1:]
    options = {name: x for name, x in given.items() if name != "layer"}
    if is_mass:
        check_names("attention_mass of a cache", options, (*RESULTS, *LAYOUTS, *DROPOUT))
    else:
        check_names(op, options, LAYOUTS)
    op = "attention_mass" if is_mass else op

    def reader(record: Layer, q: Any, cache: Cache, options: dict[str, Any]) -> Reader:
        heads, dims = head_sizes(record)
        shape = len(cache.held[0]), heads, cache.longest, (dims[0], 0) if is_mass else dims
        sizes, dtype = cached_operands(dispatcher.primitives, q, *shape)
        return Reader(dispatcher, op, record, sizes, dtype, options)

    return Bound(partial(_read, ByLayer(op, cache.pool.form.layers, ATTENDED, reader)))


def _read(readers: ByLayer[Reader], q: Any, cache: Cache, options: dict[str, Any]) -> Any:
    pool, reading, last = cache.pool, threading.Lock(), cache.ragged_update
    layer, reader = readers.of(options["layer"], q, cache, options)
    number, own = pool.places[layer]
    queries = Queries(
        cache.window_size, None, last.lengths if last and last.tokens == reader.queries else None
    )
    try:
        with reading:
            with pool.lock:  # A clone's write may consume the planes, or renumber the pages.
                batch, planes = cache.batch(number), pool.sections[number].layer(own).copy()
                centers = batch.centers_in(own) if pool.form.codec else []
                copies = cache.copies(layer) if pool.copies else None
                arguments = batch, own, queries, q, planes, centers, copies, options
                if not pool.is_in_host_memory:
                    return pool.scheduled(planes, reader, *arguments)
                pool.readers[reading] = id(cache)
            return reader(*arguments)
    finally:
        pool.readers.pop(reading, None)


BINDERS.update(update_cache=_bind_update, cache_attention=_bind_read, cache_mass=_bind_read)
