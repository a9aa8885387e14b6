"""A real GPU."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...backend_api import ArgumentError, BackendUnavailableError
from . import INSTALL
from .device import CPP_SOURCE, Card, Device, Launch

_DLPACK_CUDA = 2
_MOST_PINNED_BYTES = 2**26
"""torch keeps pinned memory for good, so a big array is copied plainly, and the host waits."""


class Gpu(Device):
    emulated = False

    def __init__(self, index: int | None) -> None:
        if torch.version.cuda is None:
            raise BackendUnavailableError(
                f"torch {torch.__version__} was built without CUDA",
                f"pip uninstall torch && {INSTALL}",
            )
        if not torch.cuda.is_available():
            raise BackendUnavailableError("torch finds no GPU that it can use")
        if index is not None and index >= torch.cuda.device_count():
            raise ArgumentError(
                f"device is {index}; it must be from 0 to {torch.cuda.device_count() - 1}"
            )
        self.index = torch.cuda.current_device() if index is None else index
        facts = torch.cuda.get_device_properties(self.index)
        capability = facts.major * 10 + facts.minor
        if capability < 80:
            raise BackendUnavailableError(f"{facts.name} is sm_{capability}; it needs sm_80")
        self.where, self.dlpack = torch.device("cuda", self.index), (_DLPACK_CUDA, self.index)
        self.description = f"{facts.name} (cuda:{self.index}, sm_{capability})"
        self.card = Card(
            capability, facts.multi_processor_count, facts.shared_memory_per_block_optin
        )

    def upload(self, host: NDArray[Any]) -> torch.Tensor:
        tensor = torch.from_numpy(host)
        if not 0 < host.nbytes <= _MOST_PINNED_BYTES:
            return tensor.to(self.where)
        # Always a new buffer, so the caller may change `host` while the copy is still queued.
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return staged.copy_(tensor).to(self.where, non_blocking=True)

    def stream(self) -> object:
        if torch.cuda.is_current_stream_capturing():
            return object()  # A captured copy hasn't run, and a graph must own what it reads.
        return torch.cuda.current_stream(self.index)

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.index).synchronize()

    def run_triton(self, kernel: Any, launch: Launch, *args: Any) -> None:
        with torch.cuda.device(self.index):
            # A new thread, such as autograd's, has no context yet, and a TMA descriptor needs one.
            torch.cuda.set_device(self.index)
            kernel[launch.grid](*args, **launch.options)

    def lacks_cpp(self) -> str | None:
        return _lacks_cupy()

    def run_cpp(self, kernel: str, blocks: int, threads: int, words: Sequence[int]) -> None:
        import cupy

        # CuPy passes a NumPy array of one element by value.
        struct = np.array(words, np.int64).view([("words", np.int64, (len(words),))])
        with cupy.cuda.Device(self.index), _cupy_stream(torch.cuda.current_stream(self.index)):
            _cupy_kernel(kernel)((blocks,), (threads,), (struct,))


@functools.cache
def _lacks_cupy() -> str | None:
    """Asked at the first call that could use CuPy, which takes seconds to import."""
    try:
        import cupy

        cupy.cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        return f"needs CuPy and NVRTC ({error}); to install: {INSTALL}"
    return None


@functools.lru_cache(maxsize=64)
def _cupy_stream(stream: torch.cuda.Stream) -> Any:
    import cupy

    return cupy.cuda.Stream.from_external(stream)


@functools.cache
def _cupy_kernel(name: str) -> Any:
    """It compiles itself for each device on which it is launched."""
    import cupy

    return cupy.RawKernel(CPP_SOURCE.read_text(), name, options=("--std=c++17",))
