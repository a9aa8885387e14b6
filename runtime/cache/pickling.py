"""A cache pickles as the bytes of its saved file, beside an empty pool like its own.

Pickle stores that pool once, so caches that are pickled together can still share a step.
"""

import copyreg
import io
from typing import Any

from ...backend_api.errors import OutOfMemoryError
from ..registry import get_backend, name_in_registry
from .pool import Pool
from .state import Cache


def _empty_pool(backend_name: str, *form: Any) -> Pool:
    backend: Any = get_backend(backend_name)
    pool: Pool = backend._run_other("unpickling a cache", Pool, backend._p, *form)
    return pool


def _reduced_pool(pool: Pool) -> tuple[Any, ...]:
    name = name_in_registry(lambda backend: getattr(backend, "_p", None) is pool.p)
    return _empty_pool, (name, *pool.form, pool.max_bytes)


def _unpickled(pool: Pool, data: bytes) -> Cache:
    from . import files  # Its imports would slow down every `import anyattn`.

    try:
        return files.from_bytes(pool, data)
    except OutOfMemoryError:
        # Pages that the caches shared are now held twice, so the bound may be too tight for all.
        return files.from_bytes(Pool(pool.p, *pool.form), data)


def _reduced_cache(cache: Cache) -> tuple[Any, ...]:
    from . import files

    snapshot, file = cache.clone(), io.BytesIO()
    files.write_to(file, snapshot, snapshot.metadata)
    return _unpickled, (snapshot.pool, file.getvalue())


def register() -> None:
    copyreg.pickle(Pool, _reduced_pool)
    copyreg.pickle(Cache, _reduced_cache)
