"""Storage: the pages, on the device, of layers that hold the same positions."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import Codes, HostInts
from ...backend_api.checks.arrays import allocatable
from ...backend_api.codes import code_bytes, sides_of
from ...backend_api.errors import OutOfMemoryError
from ...backend_api.layers import KVLayer
from ...backend_api.primitives import AllPrimitives
from ...fallback.expr import Expr
from ...fallback.pages import pool_tokens
from .form import Form, Plane, SectionForm, head_sizes
from .ledger import Ledger, PageIds, assign_at_once
from .rotation import rotations_of

_ELEMENTS_AT_ONCE = 2**21
_SPARE_SHARE = 16
"""A section that is filled at one go gets a sixteenth more, or the next token would copy it all."""
_LARGE_BYTES = 2**26
"""A smaller section grows by half, and a larger one by a quarter, which lowers its peak."""

Slots = NDArray[np.int32]


class Section(Ledger):
    """Page n is the slots from `n * page_size` on, in every plane of every layer here.

    Layers are counted within the section. Hold the pool's lock around every use.
    """

    def __init__(self, p: AllPrimitives, form: Form, own: SectionForm) -> None:
        super().__init__(own.page_size)
        self.p, self.dtype = p, form.dtype
        self.numbers, self.window_size, self.holds_states, self.holds_copies = own
        self.records = [form.layers[number] for number in own.layers]
        self.codecs = [None if own.holds_copies else form.codec_of(x) for x in self.records]
        self.has_int4_keys = any(map(form.has_copies, self.records))
        kinds = {x: rotations_of(p, *x) for x in {*zip(self.records, self.codecs, strict=True)}}
        self.rotations = [kinds[x] for x in zip(self.records, self.codecs, strict=True)]
        self.plane_forms = [form.planes(record, own.holds_copies) for record in self.records]
        self.axis = 0 if own.holds_states else 1
        """That of the slots, in every plane."""
        self.page_bytes = self.page_size * sum(x.slot_bytes for xs in self.plane_forms for x in xs)
        self.most_pages = (2**31 - 1) // self.page_size
        largest = max((sum(x.slot_elements for x in xs) for xs in self.plane_forms), default=0)
        self.pages_at_once = max(1, _ELEMENTS_AT_ONCE // (self.page_size * largest or 1))
        """Work on many pages goes in pieces of this size, a layer at a time, to spare memory."""

        self.layers = [[self._blank(x, 0) for x in planes] for planes in self.plane_forms]
        self.generation = 0
        """Page numbers and the planes' shapes stay as they are for as long as this does."""
        self.unfinished: Callable[[Section], None] | None = None
        """The rest of a change that was cut short. It runs before the planes are next used."""
        self._token_ids = np.zeros(0, np.int64)
        self._last_token_id = 0

    def layer(self, index: int) -> list[Any]:
        """A layer's planes. Whoever writes to one puts what `put` returns back into this list."""
        self.finish()
        return self.layers[index]

    def finish(self) -> None:
        if self.unfinished:
            self.unfinished(self)
            self.unfinished = None

    def keys_and_values(self, layer: int, planes: list[Any]) -> tuple[Any, Any, Codes | None]:
        """A layer's `planes` as a kernel takes them. Where V isn't stored, it is a view of K."""
        record, codec = self.records[layer], self.codecs[layer]
        if type(record) is KVLayer:
            return planes[0], planes[1], Codes(codec, (planes[2], planes[3])) if codec else None
        width = code_bytes(codec and sides_of(codec)[1], head_sizes(record)[1][1])
        v = self.p.slice(planes[0], 2, 0, width, 1)
        return planes[0], v, Codes(codec, (planes[1], planes[1])) if codec else None

    def tokens(self, layer: int, side: int, slots: Slots) -> Expr:
        """K (side 0), less any centers, or V (side 1) as floats, `[H, len(slots), D]`."""
        *sides, codes = self.keys_and_values(layer, self.layer(layer))
        dim = head_sizes(self.records[layer])[1][side]
        tokens = pool_tokens(Expr(self.p, sides[side]), codes, side, dim, slots)
        turns = self.rotations[layer]
        return tokens.wrap(turns.turned(side, tokens.data, back=True)) if turns else tokens

    def read(self, layer: int, slots: Slots) -> list[Any]:
        planes, indices = self.layer(layer), self.p.from_numpy(slots)
        entries = [self.p.take(plane, indices, self.axis) for plane in planes]
        self.p.schedule(planes, entries)
        return entries

    def write(self, layer: int, slots: Slots, entries: list[Any]) -> None:
        """The inverse of `read`."""
        planes, indices = self.layer(layer), self.p.from_numpy(slots)
        self.forget_token_ids(slots)
        for side, values in enumerate(entries):
            planes[side] = self.p.put(planes[side], indices, values, self.axis)
        self.p.schedule(planes, ())

    def copy_pages(self, sources: PageIds, targets: PageIds) -> None:
        for first in range(0, len(sources), self.pages_at_once):
            some = slice(first, first + self.pages_at_once)
            old, new = self.slots_of(sources[some]), self.slots_of(targets[some])
            for layer in range(len(self.layers)):
                self.write(layer, new, self.read(layer, old))

    def slots_of(self, pages: PageIds) -> Slots:
        """Every slot of some pages, in order."""
        slots = pages[:, None] * self.page_size + np.arange(self.page_size)
        return np.asarray(slots, np.int32).ravel()

    def pages_for(self, slots: int) -> int:
        return -(-slots // self.page_size)

    def token_ids(self) -> HostInts:
        """`[slots]`: a number that all copies of one token have in common, or 0 for none yet.

        By these, eviction finds a page that already holds the tokens which it is about to gather.
        """
        missing = self.capacity * self.page_size - len(self._token_ids)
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
        """The `count` lowest pages that nobody holds. A bounded pool must have reserved them.

        If the section must grow, it tries for more than that, though not for over `useful` in all.
        """
        free = np.flatnonzero(self.references == 0)
        if len(free) < count:
            least = self.capacity + count - len(free)
            share = 2 if self.capacity * self.page_bytes < _LARGE_BYTES else 4
            wanted = max(least + count // _SPARE_SHARE, self.capacity + self.capacity // share)
            self.grow(least, min(wanted, useful or wanted))
            free = np.flatnonzero(self.references == 0)
        return free[:count].astype(np.int32)

    def grow(self, least: int, wanted: int) -> None:
        """To `wanted` pages in all, or as near to that as memory allows."""
        if least > self.most_pages:
            slots = least * self.page_size
            raise OutOfMemoryError(f"the cache would need {slots} slots; a pool has under 2**31")
        wanted = min(wanted, self.most_pages)
        for capacity in dict.fromkeys((wanted, (least + wanted) // 2)):
            if capacity > least:
                with contextlib.suppress(MemoryError):
                    return self._lengthen(capacity)
        return self._lengthen(least)

    def shrink_if_sparse(self) -> None:
        if 3 * (used := self.count_used()) < self.capacity:
            # The edit before this may have succeeded already, and the section is as good unshrunk.
            with contextlib.suppress(MemoryError):
                self.shrink(used + used // _SPARE_SHARE)

    def shrink(self, capacity: int) -> None:
        """Moves the pages that lie beyond `capacity` into free ones, and then cuts each plane."""
        self.finish()
        beyond = (np.flatnonzero(self.references[capacity:]) + capacity).astype(np.int32)
        targets = self.free_pages(len(beyond))
        self.copy_pages(beyond, targets)
        renumbered, references = np.arange(self.capacity, dtype=np.int32), self.references.copy()
        renumbered[beyond], references[targets] = targets, references[beyond]
        ids = self._token_ids
        if self._last_token_id:
            ids = self.token_ids().copy()
            ids[self.slots_of(targets)] = ids[self.slots_of(beyond)]
        shrunk = {
            "leased": {key: renumbered[pages] for key, pages in self.leased.items()},
            "references": references[:capacity],
            "_token_ids": ids[: capacity * self.page_size],
            "generation": self.generation + 1,
            "unfinished": Section._cut_planes,
        }
        assign_at_once((self, shrunk))
        self.finish()

    def _blank(self, plane: Plane, pages: int) -> Any:
        shape = *plane.before, pages * self.page_size, *plane.after
        return self.p.full(allocatable(shape), 0, plane.dtype)

    def _lengthen(self, capacity: int) -> None:
        """A plane at a time, so that only one is ever held twice."""
        added = capacity - self.capacity
        references = np.concatenate([self.references, np.zeros(added, np.int32)])
        self.finish()
        self.unfinished = Section._cut_planes
        for planes, forms in zip(self.layers, self.plane_forms, strict=True):
            for side, form in enumerate(forms):
                longer = self._blank(form, added)
                if self.capacity:
                    longer = self.p.concat([planes[side], longer], self.axis)
                self.p.schedule([longer], ())
                planes[side] = longer
        grown = {"references": references, "unfinished": None, "generation": self.generation + 1}
        assign_at_once((self, grown))

    def _cut_planes(self) -> None:
        p, slots = self.p, self.capacity * self.page_size
        for planes in self.layers:
            for side in range(len(planes)):
                if p.shape(planes[side])[self.axis] > slots:
                    shorter = p.take(planes[side], p.arange(slots), self.axis)
                    p.schedule([shorter], ())
                    planes[side] = shorter
