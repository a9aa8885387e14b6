"""Takes a backend through the chosen runs, and gives a report however early that ends."""

import json
import math
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import IO

from ..backend_api import BackendUnavailableError
from .coverage import idle_kernels
from .isolation import IsolatedBackend
from .progress import Progress
from .report import Report, entry
from .runner import FAILED, Run, Trial


@dataclass
class Stop:
    """The reasons to end before the last run."""

    deadline: float = math.inf
    """By `time.monotonic`."""
    at_first_failure: bool = False
    received: signal.Signals | None = None

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM are only noted, so that they can't cut a report in two."""

        def note(number: int, frame: object) -> None:
            self.received = signal.Signals(number)

        earlier = {each: signal.signal(each, note) for each in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for each, handler in earlier.items():
                signal.signal(each, handler)

    def reason(self) -> str | None:
        if self.received is not None:
            return f"it received {self.received.name}"
        return "the time limit was reached" if time.monotonic() >= self.deadline else None


def run_all(
    target: str,
    backend: IsolatedBackend,
    chosen: Sequence[Run],
    stop: Stop,
    log: IO[str] | None,
    started: float,
) -> Report:
    """`log` gets each result as a line of JSON, the moment that it is known."""
    done: dict[Run, Trial] = {}
    stopped = None

    def write(run: Run, trial: Trial) -> None:
        if log is not None:
            print(json.dumps(entry(target, run, trial)), file=log, flush=True)

    with closing(Progress(len(chosen))) as progress, closing(backend.trials(chosen)) as results:
        try:
            for result in results:
                # A signal to the whole process group also kills a worker, which is no failure.
                if stopped := stop.reason():
                    break
                progress.tick()
                if result is not None:
                    run, trial = result
                    done[run] = trial
                    progress.add(run, trial)
                    write(run, trial)
                    if stop.at_first_failure and trial.status == FAILED:
                        stopped = "a run failed"
                        break
        except BackendUnavailableError as error:
            stopped = f"a worker could not be started: {error}"

    in_order = {run: done[run] for run in chosen if run in done}
    for run, trial in list(idle_kernels(backend.profile, in_order)):
        in_order[run] = trial
        write(run, trial)
    not_run = len(chosen) - len(done)
    seconds = time.monotonic() - started
    return Report(target, backend.profile, in_order, seconds, stopped if not_run else None, not_run)
