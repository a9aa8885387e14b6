"""A tensor's memory as a NumPy array, and the check that this memory is there."""

from operator import mul
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backend_api import ArgumentError, ArgumentTypeError
from ..backend_api.dtypes import numpy_dtype

_BFLOAT16 = numpy_dtype("bfloat16")


def span(x: Tensor) -> int:
    """How many items lie from the first entry of `x` to its last."""
    if x.is_contiguous():
        return int(x.numel())
    strides = x.stride()
    return int(sum(map(mul, x.shape, strides)) - sum(strides) + 1)


def check_storage(x: Tensor) -> None:
    """Sharding and offloading shrink a tensor's storage, and leave its shape as it was."""
    needed, held = (x.storage_offset() + span(x)) * x.itemsize, x.untyped_storage().nbytes()
    if needed > held and x.numel():
        raise ArgumentError(
            f"a tensor of shape {tuple(x.shape)} needs {needed} bytes, but its storage has "
            f"{held}; the storage was freed or resized"
        )


class _Exporter:
    """Hands a tensor to `np.from_dlpack`, in a third of the time of the tensor's own method."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __dlpack__(self, **requests: Any) -> Any:
        return torch._C._to_dlpack_versioned(self._tensor)


def on_host(x: Tensor) -> Any:
    """A view of a CPU tensor, for the length of one call: it doesn't follow a resized storage.

    `Tensor.numpy` would forbid resizing that storage for good, and FSDP resizes its parameters.
    """
    check_storage(x)
    if x.is_neg():
        x = x.resolve_neg()
    if x.dtype is torch.bfloat16:
        return np.from_dlpack(_Exporter(x.view(torch.int16))).view(_BFLOAT16)
    try:
        return np.from_dlpack(_Exporter(x))
    except (BufferError, RuntimeError):
        raise ArgumentTypeError(f"a tensor has dtype {x.dtype}, which no op takes") from None
