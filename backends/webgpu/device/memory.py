"""A pool of buffers. Making a buffer, and the bind groups that name it, costs more than an op."""

import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any

SPARE_BYTES = 2**28
"""How much the pool keeps for reuse."""
_SMALLEST = 2**12


class Buffer:
    __slots__ = ("gpu", "lease", "number", "size")

    def __init__(self, gpu: Any, size: int, number: int) -> None:
        self.gpu, self.size, self.number = gpu, size, number
        self.lease: _Lease | None = None


class Memory:
    """Holds a buffer for as long as an array refers to it."""

    __slots__ = ("__weakref__", "buffer")
    buffer: Buffer


class _Lease(weakref.ref[Memory]):
    """Joins the pool's queue when its memory goes. A `__del__` would swallow Ctrl-C."""

    __slots__ = ("buffer",)
    buffer: Buffer


def size_class(nbytes: int) -> int:
    """A power of two for small buffers. Large ones waste at most an eighth."""
    power = 1 << (max(nbytes, _SMALLEST) - 1).bit_length()
    return power if power <= 2**20 else nbytes + -nbytes % (power // 16)


Heaps = defaultdict[int, list[tuple[int, Buffer]]]
"""For each size, the oldest buffer first."""


class BufferPool:
    """Hands out the oldest spare buffer, so a loop meets the same ones, and their bind groups.

    Its device's lock must be held around every call.
    """

    def __init__(self, create: Callable[[int], Any]) -> None:
        self._create, self._numbers = create, itertools.count()
        self._freed: deque[_Lease] = deque()
        self._recent: Heaps = defaultdict(list)  # The open batch may use these.
        self._idle: Heaps = defaultdict(list)
        # Or else the collector would finalise the buffer of an array that died in a cycle.
        self.buffers: set[Buffer] = set()

    def reused(self, size: int) -> Memory | None:
        """For a dispatch. They run in order, so earlier ones may still have it to read."""
        if self._freed:
            self._collect()
        recent, idle = self._recent[size], self._idle[size]
        spare = recent if recent and (not idle or recent[0] < idle[0]) else idle
        return self._lent(heappop(spare)[1]) if spare else None

    def idle(self, size: int) -> Memory | None:
        """For an upload. That lands before the whole open batch, so the batch mustn't use it."""
        idle = self._idle[size]
        return self._lent(heappop(idle)[1]) if idle else None

    def fresh(self, size: int) -> Memory:
        buffer = Buffer(self._create(size), size, next(self._numbers))
        self.buffers.add(buffer)
        return self._lent(buffer)

    def settle(self) -> None:
        """Call this when no dispatch waits to be sent."""
        self._collect()
        for size, recent in self._recent.items():
            while recent:
                heappush(self._idle[size], recent.pop())

    def trim(self, keep: int) -> set[Buffer]:
        """Lets go of spare buffers, the largest first, down to `keep` bytes."""
        self._collect()
        heaps = sorted([*self._idle.items(), *self._recent.items()], key=lambda each: -each[0])
        held, dropped = sum(size * len(spare) for size, spare in heaps), set()
        for size, spare in heaps:
            while spare and held > keep:
                dropped.add(spare.pop()[1])
                held -= size
        self.buffers -= dropped
        return dropped

    def _lent(self, buffer: Buffer) -> Memory:
        memory = Memory()
        lease = _Lease(memory, self._freed.append)
        memory.buffer = lease.buffer = buffer
        buffer.lease = lease
        return memory

    def _collect(self) -> None:
        while self._freed:
            buffer = self._freed.popleft().buffer
            buffer.lease = None
            heappush(self._recent[buffer.size], (buffer.number, buffer))
