"""What a backend remembers of trying its kernels against the fallback, on a user's machine."""

import threading
import warnings
from collections.abc import Callable, Hashable


class Verdicts:
    def __init__(self, machine: str) -> None:
        self._machine = machine
        self.passed: set[tuple[str, Hashable]] = set()
        self.failures: dict[str, str] = {}
        """Why each kernel that has failed now declines every call."""
        self._lock = threading.Lock()

    def of(
        self, kernel: str, variant: Hashable, find_fault: Callable[[], str | None]
    ) -> str | None:
        """Why `kernel` must decline, if it must. Each variant of it is tried once."""
        with self._lock:
            if kernel not in self.failures and (kernel, variant) not in self.passed:
                if fault := find_fault():
                    self.failures[kernel] = f"failed its self-check: {fault.splitlines()[0]}"
                    self._warn(kernel, variant, fault)
                else:
                    self.passed.add((kernel, variant))
            return self.failures.get(kernel)

    def _warn(self, kernel: str, variant: Hashable, fault: str) -> None:
        warnings.warn(
            f"anyattn's {kernel} kernel failed its self-check for {variant} ({self._machine}), "
            "so slower code takes its calls. Please report this in anyattn's issue tracker, with "
            f"this message and the output of `anyattn info`. The fault: {fault}",
            RuntimeWarning,
            stacklevel=2,
        )
