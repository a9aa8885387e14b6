"""A pool: the sections that a cache shares with its clones, and the memory that they share."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...backend_api.errors import ArgumentError, OutOfMemoryError
from ...backend_api.primitives import AllPrimitives
from .form import PAGE_SIZE, Form
from .ledger import PageIds
from .section import Section

_TYPICAL_TOKENS, _TYPICAL_COPIES = 4096, 128
"""A bounded pool is first shared out as if for rows that hold so many."""


class Pool:
    """Hold `lock` around every use.

    With `max_bytes`, the sections together stay within that. One that runs out of pages takes
    memory from the others, so there is no fixed split.
    """

    def __init__(self, p: AllPrimitives, form: Form, max_bytes: int | None = None) -> None:
        self.p, self.form, self.max_bytes = p, form, max_bytes
        self.signature = repr(form)
        """Quick to hash, unlike the form."""
        self.lock = threading.RLock()
        self.readers: dict[threading.Lock, int] = {}
        """For each kernel that reads without `lock`: a lock that it holds, and its cache's id."""
        self.is_in_host_memory = p.array_type is np.ndarray
        """A kernel may then read its own pages while other threads write to theirs."""
        self.sections = [Section(p, form, own) for own in form.sections()]
        places = {
            number: (index, layer)
            for index, section in enumerate(self.sections)
            for layer, number in enumerate(section.numbers)
            if not section.holds_copies
        }
        self.places = [places[number] for number in range(len(form.layers))]
        """For each layer: the index of its section, and its own within that."""
        self.copies = next((n for n, x in enumerate(self.sections) if x.holds_copies), None)
        """The index of that section, if there is one."""
        numbers = () if self.copies is None else self.sections[self.copies].numbers
        self.places_of_copies = {number: layer for layer, number in enumerate(numbers)}
        self._bounded: list[Section] = []
        if max_bytes is not None:
            self._bounded = [section for section in self.sections if section.page_bytes]
            self._reserve_all(max_bytes)
        _pools.add(weakref.ref(self, _pools.discard))

    @property
    def reserved_bytes(self) -> int:
        return sum(section.capacity * section.page_bytes for section in self.sections)

    def free_bytes(self) -> int:
        """Of a bounded pool."""
        self.tidy()
        return self._usable_bytes() - sum(x.count_used() * x.page_bytes for x in self._bounded)

    def free_pages(self, section: Section, count: int, useful: int | None = None) -> PageIds:
        self.reserve({section: count})
        return section.free_pages(count, useful)

    def reserve(self, needs: Mapping[Section, int]) -> None:
        """Sees that sections of a bounded pool have so many free pages. Pages may be renumbered."""
        least = [section.count_used() + needs.get(section, 0) for section in self._bounded]
        if all(pages <= x.capacity for pages, x in zip(least, self._bounded, strict=True)):
            return
        if (excess := self._bytes_of(least) - self._usable_bytes()) > 0:
            needed = sum(count * section.page_bytes for section, count in needs.items())
            raise OutOfMemoryError(
                f"the pool has {needed - excess} free bytes, and this needs {needed}, in whole "
                f"pages; its max_bytes is {self.max_bytes}, so drop or shorten a cache first"
            )
        self._share_out(least, least)

    def tidy(self) -> None:
        """Takes back dropped pages, and shrinks what may shrink once under a third is in use.

        An edit calls this before it starts, and again when it is done.
        """
        for section in self.sections:
            if section.ended or section.may_be_miscounted:
                section.end_leases()
                if section not in self._bounded:
                    section.shrink_if_sparse()

    def wait_for_readers(self, cache: object) -> None:
        for reader, cache_id in self.readers.copy().items():
            if cache_id == id(cache):
                with reader:
                    pass

    def scheduled(self, planes: list[Any], read: Callable[..., Any], *args: Any) -> Any:
        """`read(*args)`. A lazy framework then starts on the planes, and on what was read."""
        result = None
        try:
            result = read(*args)
            return result
        finally:
            results = result if isinstance(result, tuple | list) else (result,)
            self.p.schedule(planes, [x for x in results if x is not None])

    def _bytes_of(self, pages: list[int]) -> int:
        return sum(count * x.page_bytes for count, x in zip(pages, self._bounded, strict=True))

    def _usable_bytes(self) -> int:
        """What a lone section can't fit a page into is of no use."""
        return self.reserved_bytes if len(self._bounded) == 1 else self.max_bytes or 0

    def _reserve_all(self, max_bytes: int) -> None:
        if max_bytes < (least := self._bytes_of([1] * len(self._bounded))):
            raise ArgumentError(
                f"max_bytes is {max_bytes}, but one page of {PAGE_SIZE} tokens takes {least} "
                "bytes; give at least that"
            )
        # A system may promise memory that it lacks, and then kill the process that fills it.
        if max_bytes > (memory := self.p.total_memory() or max_bytes):
            raise OutOfMemoryError(f"max_bytes is {max_bytes}, but the device has {memory} bytes")
        typical = [
            _TYPICAL_COPIES
            if x.holds_copies
            else x.pages_for(min(x.window_size or _TYPICAL_TOKENS, _TYPICAL_TOKENS))
            for x in self._bounded
        ]
        self._share_out([1] * len(typical), typical, is_exact=True)

    def _share_out(self, least: list[int], weights: list[int], is_exact: bool = False) -> None:
        """Each section gets its `least` pages, and a share of the rest by its `weights`."""
        spare, total = (self.max_bytes or 0) - self._bytes_of(least), self._bytes_of(weights)
        wanted = [
            min(own + spare * weight // total, max(section.most_pages, own))
            for section, own, weight in zip(self._bounded, least, weights, strict=True)
        ]
        for section, capacity in zip(self._bounded, wanted, strict=True):
            if capacity < section.capacity:
                section.shrink(capacity)
        for section, own, capacity in zip(self._bounded, least, wanted, strict=True):
            if capacity > section.capacity:
                section.grow(capacity if is_exact else max(own, section.capacity), capacity)


_pools: set[weakref.ref[Pool]] = set()


def _forget_other_threads() -> None:
    """To a forked child, an op in another thread is just an op that was interrupted."""
    for each in _pools.copy():
        if (pool := each()) is not None:
            pool.lock, pool.readers = threading.RLock(), {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
