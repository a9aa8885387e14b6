"""Runs cases in a child process, so that a crash or a hang fails one run and not the suite."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from ..backend_api import AnyAttnError, Backend, BackendUnavailableError
from .catalogue import cases
from .runner import FAILED, Outcome, Profile, Run, outcome

Loader = Callable[[], Backend[Any]]
_LOAD_SECONDS = 120


def _serve(load: Loader, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent ends this process.
    os.dup2(2, 1)  # What a backend prints must not land in the report.
    try:
        backend = load()
        parent.send(Profile.of(backend))
    except AnyAttnError as error:
        parent.send(str(error))
        return
    by_name = {str(case): case for case in cases(full=True, large=True)}
    parent.send("ready")
    while True:
        try:
            name, dtype, kernel = parent.recv()
        except EOFError:
            return
        parent.send(outcome(backend, Run(by_name[name], dtype, kernel)))


class IsolatedBackend:
    """`load` must be picklable. A child that dies is replaced for the next run."""

    def __init__(self, load: Loader, timeout: float) -> None:
        self._load, self._timeout = load, timeout
        self.profile = self._start()

    def outcome(self, run: Run) -> Outcome:
        if not self._child.is_alive():
            self._start()
        try:
            self._pipe.send((str(run.case), run.dtype, run.kernel))
            result: Outcome = self._receive(self._timeout)
        except (ChildProcessError, BrokenPipeError) as error:
            return Outcome(FAILED, f"the backend {error}")
        return result

    def close(self) -> None:
        self._child.kill()
        self._child.join()

    def _start(self) -> Profile:
        context = multiprocessing.get_context("spawn")  # A GPU context doesn't survive fork.
        self._pipe, theirs = context.Pipe()
        self._child = context.Process(target=_serve, args=(self._load, theirs), daemon=True)
        self._child.start()
        theirs.close()
        try:
            profile = self._receive(_LOAD_SECONDS)
            if not isinstance(profile, Profile):
                raise BackendUnavailableError(profile)
            self._receive(_LOAD_SECONDS)
        except ChildProcessError as error:
            raise BackendUnavailableError(f"while loading, the backend {error}") from None
        return profile

    def _receive(self, timeout: float) -> Any:
        if not self._pipe.poll(timeout):
            self.close()
            raise ChildProcessError(f"hung: no answer within {timeout:g} s")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionResetError):
            self._child.join(5)
            self.close()
            code = self._child.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise ChildProcessError(f"crashed: {cause}") from None
