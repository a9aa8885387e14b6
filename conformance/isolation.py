"""Runs cases in child processes, so that a crash or a hang fails one run and not the suite."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import Empty, SimpleQueue
from typing import Any

from ..backend_api import AnyAttnError, Backend, BackendUnavailableError
from ..backend_api.kernels import FALLBACK
from .catalogue import by_name, cases
from .runner import CHECKS, FAILED, PASSED, Profile, Run, Trial, failure, trial

Loader = Callable[[], Backend[Any]]
_LOAD_SECONDS = 120
_TICK_SECONDS = 0.2
_CALL_BYTES = 4096
_SURVIVAL_RULE = "A call returns or raises. It never hangs, and never ends the process."


def _serve(load: Loader, parent: Connection, last_call: Any) -> None:
    """`last_call` is shared memory, from which the parent reads the call that crashed or hung."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent ends this process.
    os.dup2(2, 1)  # What a backend prints must not land in the report.
    try:
        backend = load()
    except AnyAttnError as error:
        parent.send(str(error))
        return

    def note(call: str) -> None:
        last_call.value = call.encode()[: _CALL_BYTES - 1]

    with suppress(EOFError, ConnectionError):  # The parent has gone.
        parent.send(Profile.of(backend))
        while True:
            tier, name, dtype, kernel = parent.recv()
            parent.send(trial(backend, Run(by_name(tier)[name], dtype, kernel), note))


class _Worker:
    """A backend in a process that is started when needed, and again after it dies."""

    def __init__(self, load: Loader, timeout: float) -> None:
        self._load, self._timeout = load, timeout
        self._process: BaseProcess | None = None
        self._lock, self._closed = threading.Lock(), False
        self._last_passed: dict[tuple[str, str], Run] = {}
        self._last_call: Any = multiprocessing.RawArray(ctypes.c_char, _CALL_BYTES)
        self._never_pass: set[Run] = set()
        self._given_a_fresh_start = {FALLBACK, CHECKS}
        simplest = next(case for case in cases() if case.op == "add")
        self._simplest = Run(simplest, "float32", FALLBACK)

    def start(self) -> Profile:
        context = multiprocessing.get_context("spawn")  # A GPU context doesn't survive fork.
        with self._lock:
            if self._closed:
                raise BackendUnavailableError("the run has ended")
            self._pipe, theirs = context.Pipe()
            arguments = self._load, theirs, self._last_call
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            self._process = process
        theirs.close()
        try:
            profile = self._receive(_LOAD_SECONDS)
        except ChildProcessError as error:
            raise BackendUnavailableError(f"while loading, the backend {error}") from None
        if not isinstance(profile, Profile):
            raise BackendUnavailableError(profile)
        return profile

    def trial(self, run: Run) -> Trial:
        if self._process is None or not self._process.is_alive():
            self.start()
        result = self._ask(run)
        if result.status == PASSED:
            self._last_passed[run.case.op, run.kernel] = run
        return result

    def replace_if_poisoned(self, failed: Run) -> None:
        """After a fault such as a bad address on a GPU, every later call may fail too.

        A start can take seconds, so it is spent only if a run that should pass no longer does,
        and once for a kernel that has no such run.
        """
        earlier = self._last_passed.get((failed.case.op, failed.kernel))
        if earlier is None and failed.kernel not in self._given_a_fresh_start:
            self._given_a_fresh_start.add(failed.kernel)
            self._kill()
        for witness in (self._simplest, earlier):
            if self._process is None or witness is None or witness in self._never_pass:
                continue
            if self._ask(witness).status == FAILED:
                self._kill()
                if self.trial(witness).status == FAILED:  # Even in a fresh process.
                    self._never_pass.add(witness)
                    self._kill()
                return

    def close(self) -> None:
        self._closed = True
        self._kill()

    def _ask(self, run: Run) -> Trial:
        self._last_call.value = b""
        try:
            with suppress(ConnectionError):  # If it has died, `_receive` says how.
                self._pipe.send((run.case.tier, str(run.case), run.dtype, run.kernel))
            result: Trial = self._receive(self._timeout)
        except ChildProcessError as error:
            calls = self._last_call.value.decode(errors="replace").splitlines()
            return failure(f"the backend {error}", _SURVIVAL_RULE, calls)
        return result

    def _kill(self, grace_seconds: float = 0) -> int:
        with self._lock:
            process, self._process = self._process, None
            if process is None:
                return 0
            process.join(grace_seconds)
            process.kill()
            process.join()
            return process.exitcode or 0

    def _receive(self, timeout: float) -> Any:
        # A process that the backend started can keep the pipe open after the worker is killed.
        deadline = time.monotonic() + timeout
        while not self._pipe.poll(min(timeout, _TICK_SECONDS)):
            if self._closed or time.monotonic() >= deadline:
                self._kill()
                raise ChildProcessError(f"hung: no answer within {timeout:g} s")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionResetError):
            code = self._kill(grace_seconds=5)
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise ChildProcessError(f"crashed: {cause}") from None


class IsolatedBackend:
    """Up to `jobs` copies of a backend, each in a child process. `load` must be picklable."""

    def __init__(self, load: Loader, timeout: float, jobs: int) -> None:
        self._workers = [_Worker(load, timeout) for _ in range(jobs)]
        self.profile = self._workers[0].start()

    def trials(self, runs: Sequence[Run]) -> Generator[tuple[Run, Trial] | None, None, None]:
        """Each result as it comes, and None several times a second while none does.

        A case's runs go to one worker, which computes its truth only once.
        """
        waiting = deque(list(own) for _, own in groupby(runs, lambda run: run.case))
        results: SimpleQueue[tuple[Run, Trial] | Exception] = SimpleQueue()

        def work(worker: _Worker, own: list[Run]) -> None:
            try:
                while True:
                    for run in own:
                        result = worker.trial(run)
                        results.put((run, result))
                        if result.status == FAILED:
                            worker.replace_if_poisoned(run)
                    try:
                        own = waiting.popleft()
                    except IndexError:
                        return
            except Exception as error:
                results.put(error)

        with ThreadPoolExecutor(len(self._workers)) as pool:
            try:
                # The worker that is already started gets the first case, and may need no other.
                firsts = [waiting.popleft() for _ in self._workers[: len(waiting)]]
                pool.map(work, self._workers, firsts)
                left = len(runs)
                while left:
                    try:
                        result = results.get(timeout=_TICK_SECONDS)
                    except Empty:
                        yield None
                        continue
                    if isinstance(result, Exception):
                        raise result
                    left -= 1
                    yield result
            finally:
                self.close()  # The pool would otherwise wait for every case.

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
