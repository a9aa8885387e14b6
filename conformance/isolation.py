"""Runs cases in child processes, so that a crash or a hang fails one run and not the suite."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from ..backend_api import AnyAttnError, Backend, BackendUnavailableError
from .catalogue import cases
from .runner import Profile, Run, Trial, failure, trial

Loader = Callable[[], Backend[Any]]
_LOAD_SECONDS = 120


def _serve(load: Loader, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent ends this process.
    os.dup2(2, 1)  # What a backend prints must not land in the report.
    try:
        backend = load()
    except AnyAttnError as error:
        parent.send(str(error))
        return
    by_name = {str(case): case for case in cases(full=True, large=True)}
    parent.send(Profile.of(backend))
    while True:
        try:
            name, dtype, kernel = parent.recv()
        except EOFError:
            return
        parent.send(trial(backend, Run(by_name[name], dtype, kernel)))


class _Child:
    """A backend in a process that is started when needed, and again after it dies."""

    def __init__(self, load: Loader, timeout: float) -> None:
        self._load, self._timeout = load, timeout
        self._process: BaseProcess | None = None

    def start(self) -> Profile:
        context = multiprocessing.get_context("spawn")  # A GPU context doesn't survive fork.
        self._pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(self._load, theirs), daemon=True)
        process.start()
        self._process = process
        theirs.close()
        try:
            profile = self._receive(process, _LOAD_SECONDS)
        except ChildProcessError as error:
            raise BackendUnavailableError(f"while loading, the backend {error}") from None
        if not isinstance(profile, Profile):
            raise BackendUnavailableError(profile)
        return profile

    def outcome(self, run: Run) -> Trial:
        if self._process is None or not self._process.is_alive():
            self.start()
        assert self._process is not None
        try:
            self._pipe.send((str(run.case), run.dtype, run.kernel))
            result: Trial = self._receive(self._process, self._timeout)
        except (ChildProcessError, BrokenPipeError) as error:
            return failure(f"the backend {error}", run.case.promise)
        return result

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()

    def _receive(self, process: BaseProcess, timeout: float) -> Any:
        if not self._pipe.poll(timeout):
            self.close()
            raise ChildProcessError(f"hung: no answer within {timeout:g} s")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionResetError):
            process.join(5)
            self.close()
            code = process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise ChildProcessError(f"crashed: {cause}") from None


class IsolatedBackend:
    """Up to `jobs` copies of a backend, each in a child process. `load` must be picklable."""

    def __init__(self, load: Loader, timeout: float, jobs: int) -> None:
        self._children = [_Child(load, timeout) for _ in range(jobs)]
        self.profile = self._children[0].start()
        self._closed = False

    def outcomes(self, runs: Iterable[Run]) -> Iterator[tuple[Run, Trial]]:
        """In order. A case's runs go to one child, which computes its truth only once."""
        idle = deque(self._children)

        def run_case(own: list[Run]) -> list[tuple[Run, Trial]]:
            child = idle.popleft()
            try:
                return [(run, child.outcome(run)) for run in own if not self._closed]
            finally:
                idle.appendleft(child)

        by_case = [list(own) for _, own in groupby(runs, lambda run: run.case)]
        with ThreadPoolExecutor(len(self._children)) as pool:
            try:
                for results in pool.map(run_case, by_case):
                    yield from results
            finally:
                self.close()  # On Ctrl-C, the pool would otherwise wait for every case.

    def close(self) -> None:
        self._closed = True
        for child in self._children:
            child.close()
