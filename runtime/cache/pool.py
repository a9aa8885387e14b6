"""Storage: pages of K and V on the device."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import Codes, HostInts
from ...backend_api.checks.arrays import allocatable
from ...backend_api.dtypes import numpy_dtype
from ...backend_api.errors import ArgumentError, OutOfMemoryError
from ...backend_api.primitives import AllPrimitives
from ...fallback.expr import Expr
from ...fallback.pages import pool_tokens, store
from .ledger import Ledger, PageIds, assign_at_once

PAGE_SIZE = 64
"""Tokens in a page: a whole tile for a kernel, yet cheap to copy on write."""
MAX_LAYERS = 2**12
_MAX_PAGES = (2**31 - 1) // PAGE_SIZE
_ELEMENTS_AT_ONCE = 2**21
_SPARE_SHARE = 16
"""A pool that is filled at one go gets a sixteenth more, or the next token would copy all of it."""
_LARGE_BYTES = 2**26
"""A smaller pool grows by half, and a larger one by a quarter, which lowers its peak."""

Slots = NDArray[np.int32]


class Form(NamedTuple):
    """What a pool holds for each token."""

    heads: int
    dims: tuple[int, int]
    dtype: str
    codec: str | None
    num_layers: int

    @property
    def planes(self) -> list[tuple[int, str]]:
        """The last size and the dtype of each of a layer's planes."""
        if self.codec is None:
            return [(dim, self.dtype) for dim in self.dims]
        return [(dim, "uint8") for dim in self.dims] + [(1, "float32")] * 2


class Pool(Ledger):
    """For each layer, planes `[H, slots, D]` for K and V, shared by a cache and its clones.

    With a codec those hold codes, and two more planes `[H, slots, 1]` hold their scales. Page n is
    slots `n * PAGE_SIZE` onward, in every plane. Hold `lock` around every use.
    """

    def __init__(self, p: AllPrimitives, form: Form, max_bytes: int | None = None) -> None:
        self.p, self.form, self.max_bytes = p, form, max_bytes
        self.heads, self.dims, self.dtype, self.codec, self.num_layers = form
        heads, dims, _, _, num_layers = form
        token_bytes = sum(dim * numpy_dtype(name).itemsize for dim, name in form.planes)
        self.page_bytes = num_layers * heads * PAGE_SIZE * token_bytes
        self.pages_at_once = max(1, _ELEMENTS_AT_ONCE // (heads * PAGE_SIZE * sum(dims)))
        """Work on many pages goes in pieces of this size, a layer at a time, to spare memory."""

        capacity = 0 if max_bytes is None else self._pages_within(max_bytes)
        super().__init__(capacity)
        self.layers = [self._blank_planes(capacity) for _ in range(num_layers)]
        self.is_in_host_memory = isinstance(self.layers[0][0], np.ndarray)
        """A kernel may then read its own pages while other threads write to theirs."""
        self.generation = 0
        """Page numbers and the planes' shapes stay as they are for as long as this does."""
        self.unfinished: Callable[[Pool], None] | None = None
        """The rest of a change that was cut short. It runs before the planes are next used."""
        self._token_ids = np.zeros(0, np.int64)
        self._last_token_id = 0

    @property
    def planes(self) -> list[Any]:
        """Those of the first layer."""
        return self.layer(0)

    def layer(self, index: int) -> list[Any]:
        """A layer's planes. Whoever writes to one puts what `put` returns back into this list."""
        if self.unfinished:
            self.finish()
        return self.layers[index]

    def finish(self) -> None:
        if self.unfinished:
            self.unfinished(self)
            self.unfinished = None

    def scheduled(self, planes: list[Any], read: Callable[..., Any], *args: Any) -> Any:
        """`read(*args)`. A lazy framework then starts on the planes, and on what was read."""
        result = None
        try:
            result = read(*args)
            return result
        finally:
            results = result if isinstance(result, tuple | list) else (result,)
            self.p.schedule(planes, [x for x in results if x is not None])

    def codes(self, layer: int) -> Codes | None:
        if self.codec is None:
            return None
        planes = self.layer(layer)
        return Codes(self.codec, (planes[2], planes[3]))

    def tokens(self, layer: int, side: int, slots: Slots) -> Expr:
        """K (side 0), less any centers, or V (side 1) as floats, `[H, len(slots), D]`."""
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

    def free_pages(self, count: int, useful: int | None = None) -> PageIds:
        """The `count` lowest pages that nobody holds.

        If the pool must grow, it tries for more than that, though not for over `useful` in all.
        """
        free = np.flatnonzero(self.references == 0)
        if len(free) < count:
            if self.max_bytes is not None:
                raise OutOfMemoryError(
                    f"the pool has {len(free)} free pages of {PAGE_SIZE} tokens, and this needs "
                    f"{count}; its max_bytes is {self.max_bytes}, so drop or shorten a cache first"
                )
            least = self.capacity + count - len(free)
            share = 2 if self.capacity * self.page_bytes < _LARGE_BYTES else 4
            wanted = max(least + count // _SPARE_SHARE, self.capacity + self.capacity // share)
            self._grow(least, min(wanted, useful or wanted, _MAX_PAGES))
            free = np.flatnonzero(self.references == 0)
        return free[:count].astype(np.int32)

    def tidy(self) -> None:
        """Takes back dropped pages, and shrinks a pool that may, once under a third is in use.

        An edit calls this before it starts, and again when it is done.
        """
        if not (self.ended or self._may_be_miscounted):
            return
        self.end_leases()
        if self.max_bytes is None and 3 * np.count_nonzero(self.references) < self.capacity:
            # The edit may have succeeded already, and the pool is as good uncompacted.
            with contextlib.suppress(MemoryError):
                self._compact(np.flatnonzero(self.references).astype(np.int32))

    def _pages_within(self, max_bytes: int) -> int:
        if max_bytes < self.page_bytes:
            raise ArgumentError(
                f"max_bytes is {max_bytes}, but one page of {PAGE_SIZE} tokens takes "
                f"{self.page_bytes} bytes; give at least that"
            )
        # A system may promise memory that it lacks, and then kill the process that fills it.
        if max_bytes > (memory := self.p.total_memory() or max_bytes):
            raise OutOfMemoryError(f"max_bytes is {max_bytes}, but the device has {memory} bytes")
        return min(max_bytes // self.page_bytes, _MAX_PAGES)

    def _blank_plane(self, side: int, slots: int) -> Any:
        dim, dtype = self.form.planes[side]
        return self.p.full(allocatable((self.heads, slots, dim)), 0, dtype)

    def _blank_planes(self, pages: int) -> list[Any]:
        planes = [
            self._blank_plane(side, pages * PAGE_SIZE) for side in range(len(self.form.planes))
        ]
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
        """A plane at a time, so that only one is ever held twice."""
        references = np.concatenate([self.references, np.zeros(capacity - self.capacity, np.int32)])
        self.finish()
        self.unfinished = Pool._undo_resize
        for planes in self.layers:
            for side in range(len(planes)):
                planes[side] = self._lengthened(planes[side], side, capacity - self.capacity)
        resized = {"references": references, "unfinished": None, "generation": self.generation + 1}
        assign_at_once((self, resized))

    def _lengthened(self, plane: Any, side: int, pages: int) -> Any:
        longer = self._blank_plane(side, pages * PAGE_SIZE)
        if self.capacity:
            longer = self.p.concat([plane, longer], 1)
        self.p.schedule([longer], ())
        return longer

    def _undo_resize(self) -> None:
        p, slots = self.p, self.capacity * PAGE_SIZE
        for planes in self.layers:
            for side in range(len(planes)):
                if p.shape(planes[side])[1] > slots:
                    shorter = p.take(planes[side], p.arange(slots), 1)
                    p.schedule([shorter], ())
                    planes[side] = shorter

    def _compact(self, used: PageIds) -> None:
        kept = np.concatenate([used, used[: len(used) // _SPARE_SHARE]])  # The copies are free.
        slots, references = slots_of(kept), self.references[kept]
        references[len(used) :] = 0
        layers = [self.read(index, slots) for index in range(self.num_layers)]
        renumbered = np.zeros(self.capacity, np.int32)
        renumbered[used] = np.arange(len(used))
        compacted = {
            "layers": layers,
            "leased": {key: renumbered[ids] for key, ids in self.leased.items()},
            "references": references,
            "_token_ids": self.token_ids()[slots] if self._last_token_id else self._token_ids[:0],
            "generation": self.generation + 1,
        }
        assign_at_once((self, compacted))


def slots_of(pages: PageIds) -> Slots:
    """Every slot of some pages, in order."""
    return np.asarray(pages[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE), np.int32).ravel()


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SIZE)
