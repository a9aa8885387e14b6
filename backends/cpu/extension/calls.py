"""What the layers' calls of the extension share."""

import math
import threading
from typing import Any, SupportsIndex

from ..primitives import Array

NO_FLOAT64 = "computes in float32, so float64 would lose precision"


class Caller:
    def __init__(self, extension: Any, build: int, threads: SupportsIndex) -> None:
        self._extension, self._build, self._threads = extension, build, threads


def declines_float64(call: Any) -> str | None:
    return NO_FLOAT64 if call.x.itemsize == 8 else None


def as_matrix(x: Array) -> Array:
    """The extension takes up to four axes."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def on_main_thread() -> bool:
    """Only that one hears Ctrl-C. One pass over x is soon over, so such ops don't listen."""
    return threading.current_thread() is threading.main_thread()
