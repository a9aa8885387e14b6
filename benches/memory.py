"""How much host memory a call takes."""

import ctypes
import platform
import threading
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


class PeakMemory:
    """Watches how far this process's resident memory rises, apart from mapped files."""

    def __init__(self) -> None:
        import psutil

        if platform.libc_ver()[0] == "glibc":  # Or freed memory would be used again unseen.
            ctypes.CDLL(None).malloc_trim(0)
        self._process = psutil.Process()
        self._start = self._resident()

    def _resident(self) -> int:
        info = self._process.memory_info()
        return int(info.rss - getattr(info, "shared", 0))

    def during(self, work: Callable[[], Result]) -> tuple[Result, float]:
        """The result, and the highest rise in MiB since this was made, sampled each millisecond."""
        samples, done = [self._start], threading.Event()

        def sample() -> None:
            while not done.wait(0.001):
                samples.append(self._resident())

        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            result = work()
        finally:
            done.set()
            sampler.join()
        return result, (max(*samples, self._resident()) - self._start) / 2**20
