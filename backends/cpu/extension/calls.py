"""What the calls of the extension share."""

import math
import os
import threading
from collections.abc import Callable, Collection
from functools import partial
from types import SimpleNamespace
from typing import Any, SupportsIndex

import numpy as np

from ....backend_api import Kernel
from ....backend_api.codes import EVERY_CODEC
from ..primitives import Array

NO_FLOAT64 = "computes in float32, so float64 would lose precision"

INVARIANT = frozenset({"invariant"})

Run = Callable[..., Any]
"""From an op's record to its result."""

main_thread = SimpleNamespace(ident=threading.main_thread().ident)
"""Only that thread hears Ctrl-C. One pass over an array is soon over, so such ops don't listen."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(main_thread, "ident", threading.get_ident()))


class Simd:
    """One build of the extension, with its number of threads."""

    def __init__(self, extension: Any, build: int, threads: SupportsIndex) -> None:
        self._extension, self._how = extension, {"build": build, "threads": threads}

    def bound(self, function: str, /, **constants: Any) -> Callable[..., None]:
        """A function of the extension, which takes its other arguments by name."""
        return partial(getattr(self._extension, function), self._how | constants)

    def kernel(
        self,
        op: Any,
        bind: Callable[["Simd", Any], Run | str],
        features: Collection[str] = (),
        check: Callable[[Any], str | None] | None = None,
    ) -> Kernel:
        return Kernel(
            name="simd",
            op=op,
            bind=partial(bind, self),
            features=features,
            check=check,
            codecs=EVERY_CODEC,
            trusted=True,
        )


def as_matrix(x: Array) -> Array:
    """The extension takes up to four axes."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def mapped_elements(function: Callable[..., None], x: Array) -> Array:
    """What a bound `elementwise` makes of x, with its axes lying in memory as x's do."""
    if not x.flags.c_contiguous and x.strides[-1] > min(map(abs, x.strides)) > 0:
        order = np.argsort([-abs(stride) for stride in x.strides], stable=True)
        return mapped_elements(function, x.transpose(order)).transpose(np.argsort(order))
    y = np.empty(x.shape, x.dtype)
    function(x=x if x.ndim <= 4 else x.reshape(-1), y=y if x.ndim <= 4 else y.reshape(-1))
    return y
