"""Which of a pool's pages are held, kept right through Ctrl-C and `fork`.

Python raises `KeyboardInterrupt` only between its own instructions, as a function is entered or a
call returns. So the cache takes locks by a plain `with`, runs no Python code in a finaliser, which
would swallow the interrupt, and makes changes that belong together by `assign_at_once`. To a
forked child, an op in another thread is just an op that was interrupted.
"""

import os
import threading
import traceback
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backend_api.errors import AnyAttnError

PageIds = NDArray[np.int32]
Change = tuple[object, dict[str, Any]]
"""An object, and new values for some of its attributes."""


def assign_at_once(*changes: Change) -> None:
    """All happen in one call into C, where neither a signal nor a thread can come between."""
    targets = [vars(target) for target, _ in changes]
    list(map(dict.update, targets, [values for _, values in changes]))


LET_GO_AFTER = AnyAttnError, MemoryError, KeyboardInterrupt


def let_go(error: BaseException) -> None:
    """A traceback's variables hold pages. Its handler may want those, and a notebook keeps it."""
    for each in (error, error.__cause__):
        if each is not None:
            traceback.clear_frames(each.__traceback__)


class _LeaseKey(weakref.ref["Lease"]):
    __slots__ = ()
    __hash__ = object.__hash__  # A plain weak reference has no hash once its object is gone.


class Lease:
    """Holds some pages, in order, for as long as it lives.

    So neither a dropped cache nor an op that fails halfway can leak a page.
    """

    __slots__ = ("__weakref__", "_ledger", "key")

    def __init__(self, ledger: "Ledger") -> None:
        # A lease can end in any thread and in the middle of any op, so it only leaves word.
        self._ledger, self.key = ledger, _LeaseKey(self, ledger.ended.append)

    @property
    def ids(self) -> PageIds:
        """Valid while the pool is locked: compaction renumbers pages."""
        return self._ledger.leased[self.key]


class Ledger:
    """The leases on a pool's pages, and how many hold each. Hold `lock` around every use."""

    def __init__(self, capacity: int) -> None:
        self.lock = threading.RLock()
        self.readers: dict[threading.Lock, int] = {}
        """For each kernel that reads without `lock`: a lock that it holds, and its cache's id."""
        self.leased: dict[_LeaseKey, PageIds] = {}
        self.ended: deque[Any] = deque()
        self.references = np.zeros(capacity, np.int32)
        self._may_be_miscounted = False
        _ledgers.add(weakref.ref(self, _ledgers.discard))

    @property
    def capacity(self) -> int:
        """In pages."""
        return len(self.references)

    def lease(self, ids: PageIds) -> Lease:
        lease = Lease(self)
        before, self._may_be_miscounted = self._may_be_miscounted, True
        self.leased[lease.key] = ids
        self.references[ids] += 1
        self._may_be_miscounted = before
        return lease

    def end_leases(self) -> None:
        """Takes back the pages that were dropped, after which `references` is exact."""
        if self._may_be_miscounted:
            self.references[:] = 0
            for held in self.leased.values():
                self.references[held] += 1
        self._may_be_miscounted = True
        while self.ended:
            if (ids := self.leased.pop(self.ended[0], None)) is not None:
                self.references[ids] -= 1
            self.ended.popleft()
        self._may_be_miscounted = False

    def count_free(self) -> int:
        self.end_leases()
        return self.capacity - int(np.count_nonzero(self.references))

    def wait_for_readers(self, cache: object = None) -> None:
        """Those of one cache, or else all."""
        for reader, cache_id in self.readers.copy().items():
            if cache is None or cache_id == id(cache):
                with reader:
                    pass


_ledgers: set[weakref.ref[Ledger]] = set()


def _forget_other_threads() -> None:
    for each in _ledgers.copy():
        if (ledger := each()) is not None:
            ledger.lock, ledger.readers = threading.RLock(), {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
