"""A real GPU."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...backend_api import ArgumentError, BackendUnavailableError
from . import INSTALL
from .device import CPP_SOURCE, STALE_IN_A_GRAPH, Card, Device, Launch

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
        if self.is_capturing():
            raise ArgumentError(
                STALE_IN_A_GRAPH.format("this call's lengths, slots or host arrays")
            )
        tensor = torch.from_numpy(host)
        if not 0 < host.nbytes <= _MOST_PINNED_BYTES:
            return tensor.to(self.where)
        # Always a new buffer, so the caller may change `host` while the copy is still queued.
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return staged.copy_(tensor).to(self.where, non_blocking=True)

    def stream(self) -> object:
        # A captured call must come to `upload`, and be refused, even if an earlier one was alike.
        return object() if self.is_capturing() else _raw_stream(self.index)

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
        runner: Any = None
        compiled: Any = None
        index = self.index

        def run(*args: Any) -> None:
            nonlocal compiled, runner
            if compiled is None or torch.cuda.current_device() != index:
                compiled = self.run_triton(kernel, launch, *args)
            else:
                runner = runner or compiled[(*launch.grid, 1, 1)[:3]]
                runner(*args, stream=_raw_stream(index))

        return run

    def lacks_cpp(self) -> str | None:
        return _lacks_cupy(self.index)

    def run_cpp(self, kernel: str, blocks: int, threads: int, words: Sequence[int]) -> None:
        import cupy

        # CuPy passes a NumPy array of one element by value.
        packer, record = _layouts(len(words))
        fields = np.frombuffer(packer.pack(*words), record)
        with cupy.cuda.Device(self.index), _cupy_stream(self.index, _raw_stream(self.index)):
            _cupy_kernel(kernel)((blocks,), (threads,), (fields,))


def _raw_stream(index: int) -> int:
    """As Triton gets it. `torch.cuda.current_stream` takes many times as long."""
    return torch._C._cuda_getCurrentRawStream(index)  # type: ignore[no-any-return]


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
