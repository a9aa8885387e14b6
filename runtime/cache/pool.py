"""Storage: pages of K and V on the device, and their reference counts on the host."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import Codes
from ...backend_api.checks.arrays import allocatable
from ...backend_api.dtypes import numpy_dtype
from ...backend_api.errors import OutOfMemoryError
from ...backend_api.primitives import AllPrimitives
from ...fallback.expr import Expr
from ...fallback.pages import pool_tokens, store

PAGE_SIZE = 64
"""Tokens in a page: a whole tile for a kernel, yet cheap to copy on write."""

PageIds = NDArray[np.int32]


class Lease:
    """Holds some pages, in order, for as long as it lives.

    So neither a dropped cache nor an op that fails halfway can leak a page.
    """

    __slots__ = ("_key", "_pool")

    def __init__(self, pool: "Pool", key: int) -> None:
        self._pool, self._key = pool, key

    @property
    def ids(self) -> PageIds:
        """Valid while the pool is locked: compaction renumbers pages."""
        return self._pool.leased[self._key]

    def __del__(self) -> None:
        # This can run in any thread and in the middle of any op, so it only leaves word.
        self._pool.ended.append(self._key)


class Pool:
    """Planes `[H, slots, D]` for K and V, shared by a cache and its clones.

    With a codec those hold codes, and two more planes `[H, slots, 1]` hold their scales. Page n is
    slots `n * PAGE_SIZE` onward. Hold `lock` around every use.
    """

    def __init__(
        self,
        p: AllPrimitives,
        heads: int,
        dims: tuple[int, int],
        dtype: str,
        codec: str | None = None,
    ) -> None:
        self.p, self.heads, self.dims, self.dtype, self.codec = p, heads, dims, dtype, codec
        self._formats = [(dim, "uint8" if codec else dtype) for dim in dims]
        self._formats += [(1, "float32")] * 2 if codec else []
        token_bytes = sum(dim * numpy_dtype(name).itemsize for dim, name in self._formats)
        self.page_bytes = heads * PAGE_SIZE * token_bytes
        self.planes = [p.full(allocatable((heads, 0, dim)), 0, name) for dim, name in self._formats]
        self.lock = threading.RLock()
        self.leased: dict[int, PageIds] = {}
        self.ended: deque[int] = deque()
        self._references = np.zeros(0, np.int32)
        self._keys = itertools.count()

    @property
    def capacity(self) -> int:
        """In pages."""
        return len(self._references)

    def lease(self, ids: PageIds) -> Lease:
        key = next(self._keys)
        self._references[ids] += 1
        self.leased[key] = ids
        return Lease(self, key)

    def holders(self, page: int) -> int:
        return int(self._references[page])

    @property
    def codes(self) -> Codes | None:
        return Codes(self.codec, (self.planes[2], self.planes[3])) if self.codec else None

    def tokens(self, side: int, slots: NDArray[np.int32]) -> Expr:
        """K (side 0) or V (side 1) as floats, `[H, len(slots), D]`."""
        return pool_tokens(Expr(self.p, self.planes[side]), self.codes, side, slots)

    def free_pages(self, count: int, spare: int = 0) -> PageIds:
        """The `count` lowest pages that nobody holds. If the pool must grow, `spare` more come."""
        free = np.flatnonzero(self._references == 0)
        if len(free) < count:
            self._grow(max(count + spare - len(free), self.capacity // 2))
            free = np.flatnonzero(self._references == 0)
        return free[:count].astype(np.int32)

    def write(self, slots: NDArray[np.int32], tokens: list[Any]) -> None:
        """`tokens` has `[H, len(slots), D]` for each plane."""
        store(self.p, self.planes, slots, tokens)
        self.p.schedule(self.planes, ())

    def read(self, slots: NDArray[np.int32]) -> list[Any]:
        indices = self.p.from_numpy(slots)
        tokens = [self.p.take(plane, indices, 1) for plane in self.planes]
        self.p.schedule(self.planes, tokens)
        return tokens

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        """Locks the pool, and takes back the pages that were dropped before or during the edit."""
        with self.lock:
            self._tidy()
            yield
            self._tidy()

    def _tidy(self) -> None:
        """Gives memory back once under a third of the pool is in use."""
        if not self.ended:
            return
        while self.ended:
            self._references[self.leased.pop(self.ended.popleft())] -= 1
        used = np.flatnonzero(self._references)
        if 3 * len(used) < self.capacity:
            # The edit may have succeeded already, and the pool is as good uncompacted.
            with contextlib.suppress(MemoryError):
                self._compact(used.astype(np.int32))

    def _grow(self, pages: int) -> None:
        slots = (self.capacity + pages) * PAGE_SIZE
        if slots >= 2**31:
            raise OutOfMemoryError(f"the cache would need {slots} slots; a pool has under 2**31")
        planes = []
        for plane, (dim, dtype) in zip(self.planes, self._formats, strict=True):
            added = self.p.full(allocatable((self.heads, pages * PAGE_SIZE, dim)), 0, dtype)
            planes.append(self.p.concat([plane, added], 1) if self.capacity else added)
        references = np.concatenate([self._references, np.zeros(pages, np.int32)])
        self.planes, self._references = planes, references

    def _compact(self, used: PageIds) -> None:
        planes = self.read(slots_of(used))
        renumbered = np.zeros(self.capacity, np.int32)
        renumbered[used] = np.arange(len(used))
        leased = {key: renumbered[ids] for key, ids in self.leased.items()}
        self.planes, self.leased, self._references = planes, leased, self._references[used]


def slots_of(pages: PageIds) -> NDArray[np.int32]:
    """Every slot of some pages, in order."""
    return np.asarray(pages[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE), np.int32).ravel()


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SIZE)
