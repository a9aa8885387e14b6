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
from ..registry import get_backend, name_in_registry
from .contents import described, restored
from .file_format import Contents
from .ledger import Lease
from .pool import PAGE_SIZE, Form, Pool, Slots
from .state import Cache


def _slots(page: Lease, first: int, stop: int) -> Slots:
    return np.arange(first, stop, dtype=np.int32) + page.ids[0] * PAGE_SIZE


class _Page:
    """Stands for a page in a pickle, and keeps it from changing. It comes back as a `Lease`."""

    def __init__(self, pool: Pool, page: int) -> None:
        self.pool, self.lease = pool, pool.lease(np.array([page], np.int32))

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_page, (self.pool,)


class _Tokens:
    """The slots of a page that a cache uses. The others may hold tokens of another request."""

    def __init__(self, page: _Page, first: int, stop: int) -> None:
        self._page, self._span = page, (first, stop)

    def __reduce__(self) -> tuple[Any, ...]:
        pool = self._page.pool
        with pool.lock:
            slots = _slots(self._page.lease, *self._span)
            layers = [pool.read(layer, slots) for layer in range(pool.num_layers)]
        planes = [np.stack([*map(pool.p.to_numpy, side)]) for side in zip(*layers, strict=True)]
        return _filled_page, (pool, self._page, *self._span, planes)


_being_pickled: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
"""The `_Page` and `_Tokens` objects that some pickler remembers, by their place in a pool."""


def _reduced_pool(pool: Pool) -> tuple[Any, ...]:
    name = name_in_registry(lambda backend: getattr(backend, "_p", None) is pool.p)
    return _empty_pool, (name, *pool.form, pool.max_bytes)


def _reduced_cache(cache: Cache) -> tuple[Any, ...]:
    pool, pages = cache.pool, []
    with pool.lock:
        contents, ids = described(cache)
        for number, span in zip(ids.tolist(), contents.spans.tolist(), strict=True):
            place = id(pool), pool.generation, number
            page = _being_pickled.setdefault(place, _Page(pool, number))
            pages.append(_being_pickled.setdefault((*place, *span), _Tokens(page, *span)))
    return _unpickled_cache, (pool, pages, *contents[1:])


def _empty_pool(backend_name: str, *form_and_bound: Any) -> Pool:
    backend: Any = get_backend(backend_name)
    *form, max_bytes = form_and_bound
    pool: Pool = backend._dispatcher.execute("unpickling", Pool, backend._p, Form(*form), max_bytes)
    return pool


def _new_page(pool: Pool) -> Lease:
    with pool.lock:
        return pool.lease(pool.free_pages(1))


def _filled_page(
    pool: Pool, page: Lease, first: int, stop: int, planes: list[NDArray[Any]]
) -> Lease:
    """Each of the `planes` is `[layers, H, stop - first, D]`."""
    with pool.lock:
        for layer in range(pool.num_layers):
            tokens = [pool.p.from_numpy(plane[layer]) for plane in planes]
            pool.write(layer, _slots(page, first, stop), tokens)
    return page


def _unpickled_cache(pool: Pool, pages: list[Lease], *description: Any) -> Cache:
    with pool.lock:
        ids = np.array([page.ids[0] for page in pages], np.int32)
        return restored(pool, Contents(pool.form, *description), ids)


def _unpickled(pool: Pool, data: bytes) -> Cache:
    """Opens a pickle of release 0.1, which holds a saved file for each cache."""
    from .file_reader import SavedCache
    from .files import read_into
    from .safetensors_io import Reader

    saved = SavedCache(Reader(io.BytesIO(data)))
    try:
        return read_into(pool, saved)
    except OutOfMemoryError:  # It has shared pages twice, so the bound may be too tight for all.
        return read_into(Pool(pool.p, pool.form), saved)


def register() -> None:
    copyreg.pickle(Pool, _reduced_pool)
    copyreg.pickle(Cache, _reduced_cache)
