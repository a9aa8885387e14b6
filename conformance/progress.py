"""Tells how far a long run has come: with a bar on a terminal, and in plain lines elsewhere."""

import sys
from time import monotonic

from tqdm import tqdm

from .runner import FAILED, Run, Trial

_SECONDS_BETWEEN_LINES = 10
_FAILURES_NAMED = 100


class Progress:
    """All of it goes to standard error, which leaves standard output to the report."""

    def __init__(self, total: int) -> None:
        self._bar = tqdm(total=total, unit="run", leave=False, disable=None)
        self._total, self._done, self._failed = total, 0, 0
        self._started = self._last_line = monotonic()

    def add(self, run: Run, trial: Trial) -> None:
        self._done += 1
        self._bar.update()
        if trial.status == FAILED:
            self._failed += 1
            if self._failed <= _FAILURES_NAMED:
                tqdm.write(f"failed: {run}", sys.stderr)

    def tick(self) -> None:
        """Also due while nothing finishes, so that a log shows a slow run to be alive."""
        now = monotonic()
        if self._bar.disable and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            counts = f"{self._done} of {self._total} runs done, {self._failed} failed"
            print(f"{counts}, after {now - self._started:.0f} s", file=sys.stderr, flush=True)

    def close(self) -> None:
        self._bar.close()
