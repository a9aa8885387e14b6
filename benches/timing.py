"""Times contenders in turns, so that a machine's changing speed touches all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from ..backend_api import Backend

BURST_SECONDS = 0.05


@dataclass(frozen=True)
class Setup:
    """What is timed, on how many threads and how often."""

    backend: Backend[Any]
    threads: int
    rounds: int


class Measurement(NamedTuple):
    seconds: dict[str, float]
    ratios: dict[str, float]
    figures: Mapping[str, float] = MappingProxyType({})
    """Anything else, with its unit in its name."""


def _wait_until_idle() -> None:
    """The last contender's threads spin on for a while: OpenBLAS's for over 0.1 s."""
    for _ in range(50):
        used = time.process_time()
        time.sleep(0.02)
        if time.process_time() - used < 0.002:
            return


def _burst(work: Callable[[], object]) -> float:
    _wait_until_idle()
    times, deadline = [], time.perf_counter() + BURST_SECONDS
    while (start := time.perf_counter()) < deadline:
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each contender's seconds a call: the median over the rounds of a short burst's median."""
    results = [{name: _burst(work) for name, work in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(result[name] for result in results) for name in contenders}
