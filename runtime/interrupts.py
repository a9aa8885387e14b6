"""Holds signals back while code runs that would lose a handler's exception, or be broken by it.

Ctrl-C is one such signal. A timeout's SIGALRM and a server's SIGTERM are others.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import compress
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

# The functions of `signal` turn each result into an enum, which takes twenty times as long.
_signal = import_module("_signal")
_NUMBERS = [int(number) for number in signal.valid_signals()]


class _Deferral:
    """Stands in for the handlers that are written in Python.

    It passes signals straight on once its block has ended, or in a child that another thread
    forked. So it does no harm if it is left in a handler's place.
    """

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()
        self.handlers: dict[int, Handler] = {}
        self.arrived: dict[int, FrameType | None] = {}

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.thread == threading.get_ident():
            self.arrived.setdefault(number, frame)
        else:
            self.handlers[number](number, frame)

    def begin(self) -> None:
        for number in compress(_NUMBERS, map(callable, map(_signal.getsignal, _NUMBERS))):
            handler = _signal.getsignal(number)
            if not (type(handler) is _Deferral and handler.thread == self.thread):
                self.handlers[number] = handler
                _signal.signal(number, self)

    def deliver(self) -> None:
        """Runs the handler of every signal that has arrived, even if an earlier one raises."""
        if self.arrived:
            number = next(iter(self.arrived))
            try:
                self.handlers[number](number, self.arrived.pop(number))
            finally:
                self.deliver()

    def end(self) -> None:
        try:
            self.thread = None
            for number, handler in self.handlers.items():
                if _signal.getsignal(number) is self:  # A delivered handler may have set another.
                    _signal.signal(number, handler)
        finally:
            self.deliver()


@contextmanager
def interrupts_deferred() -> Iterator[Callable[[], None]]:
    """Signal handlers run at the end of the block, or when the function that it gives is called."""
    deferral = _Deferral()
    try:
        if threading.current_thread() is threading.main_thread():  # Handlers run in no other.
            deferral.begin()
        yield deferral.deliver
    finally:
        deferral.end()
