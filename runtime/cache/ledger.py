"""Which of a pool's pages are held, kept right through Ctrl-C and `fork`.

Python raises `KeyboardInterrupt` only between its own instructions, as a function is entered or a
call returns. So the cache takes locks by a plain `with`, runs no Python code in a finaliser, which
would swallow the interrupt, and makes changes that belong together by `assign_at_once`.
"""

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

    __slots__ = ("__weakref__", "key", "ledger")

    def __init__(self, ledger: Any) -> None:
        # A lease can end in any thread and in the middle of any op, so it only leaves word.
        self.ledger, self.key = ledger, _LeaseKey(self, ledger.ended.append)

    @property
    def ids(self) -> PageIds:
        """Valid while the pool is locked: shrinking renumbers pages."""
        ids: PageIds = self.ledger.leased[self.key]
        return ids


class Ledger:
    """The leases on some pages, and how many hold each. Hold the pool's lock around every use."""

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.leased: dict[_LeaseKey, PageIds] = {}
        self.ended: deque[Any] = deque()
        self.references = np.zeros(0, np.int32)
        self.may_be_miscounted = False

    @property
    def capacity(self) -> int:
        """In pages."""
        return len(self.references)

    def lease(self, ids: PageIds) -> Lease:
        lease = Lease(self)
        before, self.may_be_miscounted = self.may_be_miscounted, True
        self.leased[lease.key] = ids
        self.references[ids] += 1
        self.may_be_miscounted = before
        return lease

    def end_leases(self) -> None:
        """Takes back the pages that were dropped, after which `references` is exact."""
        if self.may_be_miscounted:
            self.references[:] = 0
            for held in self.leased.values():
                self.references[held] += 1
        self.may_be_miscounted = True
        while self.ended:
            if (ids := self.leased.pop(self.ended[0], None)) is not None:
                self.references[ids] -= 1
            self.ended.popleft()
        self.may_be_miscounted = False

    def count_used(self) -> int:
        return int(np.count_nonzero(self.references))
