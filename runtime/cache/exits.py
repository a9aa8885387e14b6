"""Ties a step's draft to the life of its `with` statement, so that Ctrl-C can't leave it open."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any


class Exit(partial[None]):
    """A step's `__exit__`, as a `with` statement holds it. The step is open while it has a draft.

    Ctrl-C can stop an `__exit__` before its first line. The statement then still drops this object,
    which is the draft's only owner, and so the step ends and gives its pages back.
    """

    draft: Any = None


class NewExitEachTime:
    """Makes each look-up of a step's `__exit__` give a new `Exit`, which the step is told of."""

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, step: Any, owner: type | None = None) -> Callable[..., None]:
        if step is None:
            return self._method
        bound = Exit(self._method, step)
        step.latest_exit = weakref.ref(bound)
        return bound


def no_exit() -> None:
    """Stands for a weak reference to an `Exit` that is gone."""
