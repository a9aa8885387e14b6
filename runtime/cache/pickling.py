"""A cache pickles as an empty pool like its own, its pages, and a description of its sequences.

Pickle stores each object once. So caches that are pickled together come back with one pool, and
share the pages that they shared. A pickle names the functions here, so they must keep their names.
"""

import copyreg
import io
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from ...backend_api.errors import OutOfMemoryError
from ...backend_api.layers import KVLayer
from ..registry import get_backend, name_in_registry
from .contents import described, restored
from .file_format import Contents
from .form import Form
from .ledger import Lease
from .pool import Pool
from .section import Slots
from .state import Cache


def _slots(page: Lease, first: int, stop: int) -> Slots:
    slots: Slots = page.ledger.slots_of(page.ids)[first:stop]
    return slots


class _Page:
    """Stands for a page in a pickle, and keeps it from changing. It comes back as a `Lease`."""

    def __init__(self, pool: Pool, section: int, page: int) -> None:
        self.pool, self._section = pool, section
        self.lease = pool.sections[section].lease(np.array([page], np.int32))

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_page, (self.pool, self._section)


class _Tokens:
    """The slots of a page that a cache uses. The others may hold tokens of another request."""

    def __init__(self, page: _Page, first: int, stop: int) -> None:
        self._page, self._span = page, (first, stop)

    def __reduce__(self) -> tuple[Any, ...]:
        pool, lease = self._page.pool, self._page.lease
        with pool.lock:
            slots = _slots(lease, *self._span)
            layers = [lease.ledger.read(layer, slots) for layer in range(len(lease.ledger.layers))]
        on_host = [[*map(pool.p.to_numpy, planes)] for planes in layers]
        return _filled_page, (pool, self._page, *self._span, on_host)


_being_pickled: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
"""The `_Page` and `_Tokens` objects that some pickler remembers, by their place in a pool."""


def _reduced_pool(pool: Pool) -> tuple[Any, ...]:
    name = name_in_registry(lambda backend: getattr(backend, "_p", None) is pool.p)
    return _new_pool, (name, pool.form, pool.max_bytes)


def _reduced_cache(cache: Cache) -> tuple[Any, ...]:
    pool, pages = cache.pool, []
    with pool.lock:
        contents, ids = described(cache)
        for number, section in enumerate(pool.sections):
            pages.append(own := list[_Tokens]())
            spans = contents.section(number).spans().tolist()
            for index, span in zip(ids[number].tolist(), spans, strict=True):
                place = id(section), section.generation, index
                page = _being_pickled.setdefault(place, _Page(pool, number, index))
                own.append(_being_pickled.setdefault((*place, *span), _Tokens(page, *span)))
    return _unpickled_cache, (pool, pages, contents.settings, contents.tensors)


def _new_pool(backend_name: str, form: Form, max_bytes: int | None) -> Pool:
    backend: Any = get_backend(backend_name)
    pool: Pool = backend._dispatcher.execute("unpickling", Pool, backend._p, form, max_bytes)
    return pool


def _new_page(pool: Pool, number: int) -> Lease:
    section = pool.sections[number]
    with pool.lock:
        return section.lease(pool.free_pages(section, 1))


def _filled_page(
    pool: Pool, page: Lease, first: int, stop: int, layers: list[list[NDArray[Any]]]
) -> Lease:
    with pool.lock:
        for layer, planes in enumerate(layers):
            page.ledger.write(layer, _slots(page, first, stop), [*map(pool.p.from_numpy, planes)])
    return page


def _unpickled_cache(pool: Pool, pages: list[list[Lease]], *description: Any) -> Cache:
    with pool.lock:
        ids = [np.array([page.ids[0] for page in own], np.int32) for own in pages]
        return restored(pool, Contents(pool.form, *description), ids)


def _empty_pool(backend_name: str, heads: int, dims: tuple[int, int], *rest: Any) -> Pool:
    """This and `_unpickled` open a pickle of release 0.1, which has a saved file for each cache."""
    dtype, codec, num_layers, max_bytes = rest
    form = Form((KVLayer(heads, *dims),) * num_layers, dtype, codec)
    return _new_pool(backend_name, form, max_bytes)


def _unpickled(pool: Pool, data: bytes) -> Cache:
    from .file_reader import SavedCache
    from .loading import read_into
    from .safetensors_io import Reader

    saved = SavedCache(Reader(io.BytesIO(data)))
    try:
        return read_into(pool, saved)
    except OutOfMemoryError:  # It has shared pages twice, so the bound may be too tight for all.
        return read_into(Pool(pool.p, pool.form), saved)


def register() -> None:
    copyreg.pickle(Pool, _reduced_pool)
    copyreg.pickle(Cache, _reduced_cache)
