"""Between torch tensors and the backend of their device, with no copy."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from ..backend_api import ArgumentError, ArgumentTypeError, Backend
from ..backend_api.dtypes import numpy_dtype
from ..runtime.registry import get_backend


class Bridge:
    def __init__(self, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ArgumentTypeError(f"the tensors are on {device}; they must be on cpu or cuda")
        self.device = device
        self.be: Backend[Any] = get_backend(device.type, device=device.index)

    def array(self, x: torch.Tensor | None) -> Any:
        if x is None:
            return None
        if x.device != self.device:
            raise ArgumentError(f"one tensor is on {self.device} and one on {x.device}; move one")
        return x.detach() if x.is_cuda else on_host(x)

    def integers(self, x: torch.Tensor | None) -> Any:
        """Lengths and offsets, which may be on the host whatever the device."""
        return self.array(x) if x is None or x.is_cuda else on_host(x)

    def tensor(self, x: Any) -> torch.Tensor:
        if not isinstance(x, np.ndarray):
            return x.contiguous()
        x = np.require(x, requirements=["C", "W"])
        if x.dtype.kind == "V":
            return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(x)


def on_host(x: torch.Tensor) -> Any:
    if x.dtype == torch.bfloat16:
        return on_host(x.detach().view(torch.int16)).view(numpy_dtype("bfloat16"))
    return x.numpy(force=True)


class Underivable(torch.autograd.Function):  # type: ignore[misc]
    """`apply(why, work, *args)` is `work(*args)`, but differentiating it raises `why`.

    Left to itself, autograd would take the result for a constant.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(why: str, work: Callable[..., Any], *args: Any) -> Any:
        return work(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.why = inputs[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise ArgumentError(ctx.why)

    jvp = backward
