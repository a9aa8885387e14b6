"""A real GPU."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...backend_api import ArgumentError, BackendUnavailableError
from . import INSTALL
from .device import CPP_SOURCE, CPP_THREADS, STALE_IN_A_GRAPH, Card, Device, Launch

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

    def upload(self, host: NDArray[Any], into: torch.Tensor | None = None) -> torch.Tensor:
        if self.is_capturing():
            raise ArgumentError(
                STALE_IN_A_GRAPH.format("this call's lengths, slots or host arrays")
            )
        tensor = torch.from_numpy(host)
        is_pinned = 0 < host.nbytes <= _MOST_PINNED_BYTES
        if is_pinned:  # Always a new buffer, so the caller may change `host` while the copy waits.
            tensor = _pinned_like(tensor).copy_(tensor)
        if into is None:
            return tensor.to(self.where, non_blocking=is_pinned)
        with torch.inference_mode():  # Outside it, a buffer that was made within it is read-only.
            return into.copy_(tensor, non_blocking=is_pinned)

    def stream(self) -> object:
        # A captured call must come to `upload`, and be refused, even if an earlier one was alike.
        # Triton gets the stream in this way too. `torch.cuda.current_stream` is far slower.
        return object() if self.is_capturing() else torch._C._cuda_getCurrentRawStream(self.index)

    def is_capturing(self) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.index).synchronize()

    def run_triton(self, kernel: Any, launch: Launch, *args: Any) -> object:
        with torch.cuda.device(self.index):
            # A new thread, such as autograd's, has no context yet, and a TMA descriptor needs one.
            torch.cuda.set_device(self.index)
            return kernel[launch.grid](*args, **launch.options)

    def launcher(self, kernel: Any, launch: Launch) -> Callable[..., object]:
        """Triton takes longer to find a call's compiled kernel than to launch it."""
        compiled: Any = None
        current_device, raw_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
        index, grid = self.index, (*launch.grid, 1, 1)[:3]

        def run(*args: Any) -> None:
            nonlocal compiled
            if compiled is None or current_device() != index:
                compiled = self.run_triton(kernel, launch, *args)
            else:  # The three Nones are what Triton's profiler would hook into.
                compiled.run(
                    *grid, raw_stream(index), compiled.function, compiled.packed_metadata,
                    None, None, None, *args,
                )  # fmt: skip

        return run

    def lacks_cpp(self) -> str | None:
        return _lacks_cupy(self.index)

    def cpp_launcher(self, kernel: str, blocks: int) -> Callable[..., None]:
        index, function, grid = self.index, _cupy_kernel(kernel), (blocks,)
        current_device, raw_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

        def run(*words: int) -> None:
            if current_device() != index:  # CuPy's current device is torch's.
                with torch.cuda.device(index):
                    return launch(words)
            return launch(words)

        def launch(words: tuple[int, ...]) -> None:
            packer, record = _layouts(len(words))
            with _cupy_stream(index, raw_stream(index)):
                # CuPy passes a NumPy array of one element by value.
                function(grid, (CPP_THREADS,), (np.frombuffer(packer.pack(*words), record),))

        return run


def _pinned_like(x: torch.Tensor) -> torch.Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True)


@functools.cache
def _layouts(words: int) -> tuple[struct.Struct, np.dtype[Any]]:
    return struct.Struct(f"{words}q"), np.dtype([("words", np.int64, (words,))])


@functools.cache
def _lacks_cupy(index: int) -> str | None:
    """Asked at the first call that could use CuPy, which takes seconds to import.

    Only compiling and loading a kernel shows that its library, headers and driver all agree.
    """
    try:
        import cupy

        with cupy.cuda.Device(index):
            _cupy_kernel("write_cache").compile()
    except Exception as error:  # CuPy's have no common base.
        extra = "cuda12" if str(torch.version.cuda).startswith("12.") else "cuda"
        return f'needs CuPy and NVRTC ({error}); to install: pip install "anyattn[{extra}]"'
    return None


@functools.lru_cache(maxsize=64)
def _cupy_stream(index: int, raw_stream: int) -> Any:
    import cupy

    return cupy.cuda.Stream.from_external(torch.cuda.current_stream(index))


@functools.cache
def _cupy_kernel(name: str) -> Any:
    """It compiles itself for each device on which it is launched."""
    import cupy

    return cupy.RawKernel(CPP_SOURCE.read_text(), name, options=("--std=c++17",))
