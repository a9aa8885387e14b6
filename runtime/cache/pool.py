"""Storage: pages of K and V on the device, and their reference counts on the host."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import Codes, HostInts
from ...backend_api.checks.arrays import allocatable
from ...backend_api.dtypes import numpy_dtype
from ...backend_api.errors import ArgumentError, OutOfMemoryError
from ...backend_api.primitives import AllPrimitives
from ...fallback.expr import Expr
from ...fallback.pages import pool_tokens, store

PAGE_SIZE = 64
"""Tokens in a page: a whole tile for a kernel, yet cheap to copy on write."""
MAX_LAYERS = 2**12
_MAX_PAGES = (2**31 - 1) // PAGE_SIZE
_ELEMENTS_AT_ONCE = 2**21

PageIds = NDArray[np.int32]
Slots = NDArray[np.int32]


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
    """For each layer, planes `[H, slots, D]` for K and V, shared by a cache and its clones.

    With a codec those hold codes, and two more planes `[H, slots, 1]` hold their scales. Page n is
    slots `n * PAGE_SIZE` onward, in every plane. Hold `lock` around every use.
    """

    def __init__(
        self,
        p: AllPrimitives,
        heads: int,
        dims: tuple[int, int],
        dtype: str,
        codec: str | None = None,
        num_layers: int = 1,
        max_bytes: int | None = None,
    ) -> None:
        self.p, self.heads, self.dims, self.dtype, self.codec = p, heads, dims, dtype, codec
        self.num_layers, self.max_bytes = num_layers, max_bytes
        self.formats = [(dim, "uint8" if codec else dtype) for dim in dims]
        """The last size and the dtype of each of a layer's planes."""
        self.formats += [(1, "float32")] * 2 if codec else []
        token_bytes = sum(dim * numpy_dtype(name).itemsize for dim, name in self.formats)
        self.page_bytes = num_layers * heads * PAGE_SIZE * token_bytes
        self.pages_at_once = max(1, _ELEMENTS_AT_ONCE // (heads * PAGE_SIZE * sum(dims)))
        """Work on many pages goes in pieces of this size, a layer at a time, to spare memory."""

        capacity = 0 if max_bytes is None else self._pages_within(max_bytes)
        self.layers = [self._blank_planes(capacity) for _ in range(num_layers)]
        self.is_in_host_memory = isinstance(self.layers[0][0], np.ndarray)
        """A kernel may then read its own pages while other threads write to theirs."""
        self.references = np.zeros(capacity, np.int32)
        self.lock = threading.RLock()
        self.leased: dict[int, PageIds] = {}
        self.ended: deque[int] = deque()
        self.compactions = 0
        """Page numbers that were read stay right for as long as this stays the same."""
        self.unfinished_moves: Callable[[Pool], None] | None = None
        """The rest of an eviction that was cut short. It runs before the planes are next used."""
        self._keys = itertools.count()
        self._token_ids = np.zeros(0, np.int64)
        self._last_token_id = 0

    @property
    def form(self) -> tuple[int, tuple[int, int], str, str | None, int]:
        """The arguments that make another pool for such tokens."""
        return self.heads, self.dims, self.dtype, self.codec, self.num_layers

    @property
    def capacity(self) -> int:
        """In pages."""
        return len(self.references)

    @property
    def planes(self) -> list[Any]:
        """Those of the first layer."""
        return self.layer(0)

    def layer(self, index: int) -> list[Any]:
        """A layer's planes. Whoever writes to one puts what `put` returns back into this list."""
        if self.unfinished_moves:
            self.finish_moves()
        return self.layers[index]

    def finish_moves(self) -> None:
        if self.unfinished_moves:
            self.unfinished_moves(self)
            self.unfinished_moves = None

    def codes(self, layer: int) -> Codes | None:
        if self.codec is None:
            return None
        planes = self.layer(layer)
        return Codes(self.codec, (planes[2], planes[3]))

    def tokens(self, layer: int, side: int, slots: Slots) -> Expr:
        """K (side 0) or V (side 1) as floats, `[H, len(slots), D]`."""
        return pool_tokens(Expr(self.p, self.layer(layer)[side]), self.codes(layer), side, slots)

    def read(self, layer: int, slots: Slots) -> list[Any]:
        planes, indices = self.layer(layer), self.p.from_numpy(slots)
        tokens = [self.p.take(plane, indices, 1) for plane in planes]
        self.p.schedule(planes, tokens)
        return tokens

    def write(self, layer: int, slots: Slots, tokens: list[Any]) -> None:
        """`tokens` has `[H, len(slots), D]` for each plane."""
        planes = self.layer(layer)
        self.forget_token_ids(slots)
        store(self.p, planes, slots, tokens)
        self.p.schedule(planes, ())

    def token_ids(self) -> HostInts:
        """`[slots]`: a number that all copies of one token have in common, or 0 for none yet.

        By these, eviction finds a page that already holds the tokens which it is about to gather.
        """
        missing = self.capacity * PAGE_SIZE - len(self._token_ids)
        if missing:
            self._token_ids = np.concatenate([self._token_ids, np.zeros(missing, np.int64)])
        return self._token_ids

    def identify(self, slots: Slots) -> HostInts:
        """The ids of the tokens in these slots. Those that had none are given one."""
        ids = self.token_ids()
        unnamed = slots[ids[slots] == 0]
        first = self._last_token_id + 1
        self._last_token_id += len(unnamed)
        ids[unnamed] = np.arange(first, first + len(unnamed))
        return ids[slots]

    def forget_token_ids(self, slots: Slots) -> None:
        """Call this for slots that are to hold new tokens."""
        if self._last_token_id:
            self.token_ids()[slots] = 0

    def lease(self, ids: PageIds) -> Lease:
        key = next(self._keys)
        self.references[ids] += 1
        self.leased[key] = ids
        return Lease(self, key)

    def count_free(self) -> int:
        self._end_leases()
        return self.capacity - int(np.count_nonzero(self.references))

    def free_pages(self, count: int, spare: int = 0, useful: int | None = None) -> PageIds:
        """The `count` lowest pages that nobody holds.

        If the pool must grow, it tries for `spare` more, or for half its size, though not to
        beyond `useful` pages in all.
        """
        free = np.flatnonzero(self.references == 0)
        if len(free) < count:
            if self.max_bytes is not None:
                raise OutOfMemoryError(
                    f"the pool has {len(free)} free pages of {PAGE_SIZE} tokens, and this needs "
                    f"{count}; its max_bytes is {self.max_bytes}, so drop or shorten a cache first"
                )
            least = self.capacity + count - len(free)
            wanted = max(least + spare, self.capacity * 3 // 2)
            self._grow(least, min(wanted, useful or wanted, _MAX_PAGES))
            free = np.flatnonzero(self.references == 0)
        return free[:count].astype(np.int32)

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        """Locks the pool, and takes back the pages that were dropped before or during the edit."""
        with self.lock:
            self.tidy()
            yield
            self.tidy()

    def tidy(self) -> None:
        """Takes back dropped pages, and shrinks a pool that may, once under a third is in use."""
        if not self.ended:
            return
        self._end_leases()
        if self.max_bytes is None and 3 * np.count_nonzero(self.references) < self.capacity:
            # The edit may have succeeded already, and the pool is as good uncompacted.
            with contextlib.suppress(MemoryError):
                self._compact(np.flatnonzero(self.references).astype(np.int32))

    def _end_leases(self) -> None:
        while self.ended:
            self.references[self.leased.pop(self.ended.popleft())] -= 1

    def _pages_within(self, max_bytes: int) -> int:
        if max_bytes < self.page_bytes:
            raise ArgumentError(
                f"max_bytes is {max_bytes}, but one page of {PAGE_SIZE} tokens takes "
                f"{self.page_bytes} bytes; give at least that"
            )
        return min(max_bytes // self.page_bytes, _MAX_PAGES)

    def _blank_plane(self, side: int, slots: int) -> Any:
        dim, dtype = self.formats[side]
        return self.p.full(allocatable((self.heads, slots, dim)), 0, dtype)

    def _blank_planes(self, pages: int) -> list[Any]:
        planes = [self._blank_plane(side, pages * PAGE_SIZE) for side in range(len(self.formats))]
        if pages:
            self.p.schedule(planes, ())
        return planes

    def _grow(self, least: int, wanted: int) -> None:
        """To `wanted` pages in all, or as near to that as memory allows."""
        if least > _MAX_PAGES:
            slots = least * PAGE_SIZE
            raise OutOfMemoryError(f"the cache would need {slots} slots; a pool has under 2**31")
        for capacity in dict.fromkeys((wanted, (least + wanted) // 2)):
            if capacity > least:
                with contextlib.suppress(MemoryError):
                    return self._resize(capacity)
        return self._resize(least)

    def _resize(self, capacity: int) -> None:
        """A layer at a time, so that only one is ever held twice.

        After a failure some layers are longer than the pool, which does no harm.
        """
        references = np.concatenate([self.references, np.zeros(capacity - self.capacity, np.int32)])
        p, used = self.p, self.capacity * PAGE_SIZE
        for index in range(self.num_layers):
            planes = []
            for side, plane in enumerate(self.layer(index)):
                added = self._blank_plane(side, capacity * PAGE_SIZE - used)
                old = plane if p.shape(plane)[1] == used else p.slice(plane, 1, 0, used, 1)
                planes.append(p.concat([old, added], 1) if used else added)
            p.schedule(planes, ())
            self.layers[index] = planes
        self.references = references

    def _compact(self, used: PageIds) -> None:
        slots = slots_of(used)
        layers = [self.read(index, slots) for index in range(self.num_layers)]
        token_ids = self.token_ids()[slots] if self._last_token_id else self._token_ids[:0]
        renumbered = np.zeros(self.capacity, np.int32)
        renumbered[used] = np.arange(len(used))
        leased = {key: renumbered[ids] for key, ids in self.leased.items()}
        self.layers, self.leased, self.references = layers, leased, self.references[used]
        self._token_ids = token_ids
        self.compactions += 1


def slots_of(pages: PageIds) -> Slots:
    """Every slot of some pages, in order."""
    return np.asarray(pages[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE), np.int32).ravel()


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SIZE)
