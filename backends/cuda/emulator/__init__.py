"""A stand-in for a GPU: the same kernel sources, run slowly on CPU tensors."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray

from ....backend_api import ArgumentError
from ..device import CPP_THREADS, Card, Device, Launch
from . import host_build

_DLPACK_CPU = 1
_PROCESSORS = 2
"""Enough that keys are split at times. Each split is one more program to interpret."""
CARDS = {
    "sm_80": Card(80, _PROCESSORS, 163 * 1024),
    "sm_89": Card(89, _PROCESSORS, 99 * 1024),
    "sm_90": Card(90, _PROCESSORS, 227 * 1024),
    "sm_100": Card(100, _PROCESSORS, 227 * 1024),
    "sm_120": Card(120, _PROCESSORS, 99 * 1024),
}


class Emulator(Device):
    where, dlpack = torch.device("cpu"), (_DLPACK_CPU, 0)
    emulated = True

    def __init__(self, card: str) -> None:
        if card not in CARDS:
            raise ArgumentError(f"device is {card!r}; it must be one of {', '.join(CARDS)}")
        self.card, self.description = CARDS[card], f"the CPU, as {card}"

    def upload(self, host: NDArray[Any], into: torch.Tensor | None = None) -> torch.Tensor:
        if into is None:
            return torch.from_numpy(host)
        into.numpy()[...] = host
        return into

    def stream(self) -> None:
        """There is only one."""

    def synchronize(self) -> None:
        """Everything has run already."""

    def run_triton(self, kernel: Any, launch: Launch, *args: Any) -> None:
        from . import interpreter  # It imports ml_dtypes, which is slow.

        interpreter.run(kernel, launch.grid, args)

    def lacks_cpp(self) -> str | None:
        return None if host_build.compiler() else "needs a C++17 compiler, as c++ or in CXX"

    def cpp_launcher(self, kernel: str, blocks: int) -> Callable[..., None]:
        return lambda *words: host_build.run(kernel, blocks, CPP_THREADS, words)
