"""All that differs between a GPU and the emulator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

CPP_SOURCE = Path(__file__).parent / "cpp" / "kernels.cu"
WARP, CPP_THREADS = 32, 256
MOST_CPP_BLOCKS = 2**20
"""Beyond this many, each block loops."""
STALE_IN_A_GRAPH = (
    "a CUDA graph is being captured, and would replay {} as they are now; "
    "make this call outside the graph"
)


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # the most that one block may have


class Launch(NamedTuple):
    grid: tuple[int, ...]
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # the most that a thread may have

    @property
    def options(self) -> dict[str, Any]:
        """Triton's. Its default for fusing multiplies and adds changes between versions."""
        return {
            "num_warps": self.warps,
            "num_stages": self.stages,
            "maxnreg": self.registers,
            "enable_fp_fusion": True,
        }


class Device(ABC):
    """Work goes to torch's current stream, and nothing here waits for it but `synchronize`."""

    where: torch.device
    dlpack: tuple[int, int]  # `where`, as `__dlpack_device__` gives it
    description: str
    card: Card
    emulated: bool

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(size=shape, dtype=dtype, device=self.where)

    def allocator(self, shape: Sequence[int], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        """`empty`, for many calls."""
        return partial(self.null(dtype).new_empty, tuple(shape))

    @cache  # noqa: B019 - A process has only a few devices.
    def null(self, dtype: torch.dtype) -> torch.Tensor:
        """Stands for a tensor that a call lacks. A kernel sees a null pointer."""
        return self.empty((0,), dtype)

    @abstractmethod
    def upload(self, host: NDArray[Any], into: torch.Tensor | None = None) -> torch.Tensor:
        """`host` must be an array that `torch.from_numpy` takes. `into` is a buffer to refill."""

    @abstractmethod
    def stream(self) -> object:
        """Equal for two calls only if the later may use what the earlier uploaded."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def is_capturing(self) -> bool:
        """Whether work goes into a CUDA graph, and doesn't run."""
        return False

    @abstractmethod
    def run_triton(self, kernel: Any, launch: Launch, *args: Any) -> object:
        """It raises Triton's `OutOfResources` if the compiled kernel doesn't fit the card."""

    def launcher(self, kernel: Any, launch: Launch) -> Callable[..., object]:
        """`run_triton`, for calls that differ only in addresses, which are aligned alike."""
        return partial(self.run_triton, kernel, launch)

    @abstractmethod
    def lacks_cpp(self) -> str | None:
        """Why `run_cpp` can't work, if it can't."""

    @abstractmethod
    def cpp_launcher(self, kernel: str, blocks: int) -> Callable[..., None]:
        """For a kernel of `CPP_SOURCE`. It takes the 64-bit words of the kernel's one struct."""
