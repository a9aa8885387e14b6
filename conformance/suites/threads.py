"""The same op from several threads at once, on inputs of the same shapes."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from ..case import Case
from ..inputs import Session
from ..judge import flattened
from ..oracle import Oracle
from .typical_calls import Typical, attention_calls, call_with_array_options, layer_calls

_THREADS, _ROUNDS = 3, 8
_RULE = "Calls from several threads at once give what each would give alone."


@contextlib.contextmanager
def _switching_often() -> Iterator[None]:
    """Left to itself, Python would let a thread finish all of its short calls in one turn."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def _at_once(call: Typical, s: Session) -> Any:
    feeds = [[s(spec) for spec in call.inputs] for _ in range(_THREADS)]
    if isinstance(s.be, Oracle):
        return [[call.run(s.be, *feed)] * _ROUNDS for feed in feeds]
    for array in flattened(feeds):
        s.be.synchronize(array)
    start = threading.Barrier(_THREADS)

    def work(feed: list[Any]) -> Any:
        start.wait()
        results = [call.run(s.be, *feed) for _ in range(_ROUNDS)]
        for array in flattened(results):
            s.be.synchronize(array)
        return results

    with _switching_often(), ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(work, feeds))


def cases() -> Iterator[Case]:
    for call in (*attention_calls(), call_with_array_options(), *layer_calls()):
        program = partial(_at_once, call)
        yield Case(call.op, f"on-threads-{call.label}", program, dtypes=("float32",), rule=_RULE)
