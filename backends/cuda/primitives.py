"""The primitives on torch."""

import builtins
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...backend_api.dropout import MIX_FACTORS
from ...backend_api.dtypes import DTYPES, numpy_dtype
from ...backend_api.primitives import Shape
from ...fallback.defaults import host_memory
from .device import Device
from .guard import guarded, is_cupy

TORCH_DTYPES = {name: getattr(torch, name) for name in DTYPES - {"uint16", "uint32", "uint64"}}
"""torch has few ops for the wider unsigned integers."""


@functools.cache
def name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _plain(function: Callable[..., Tensor]) -> Any:
    return staticmethod(guarded(function))


class TorchPrimitives:
    """Arguments may be CuPy arrays too. Results are always tensors."""

    array_type = Tensor
    dtypes = frozenset(TORCH_DTYPES)

    def __init__(self, device: Device) -> None:
        self._device, self._where = device, device.where

    def owns(self, x: Any) -> bool:
        if isinstance(x, Tensor):
            return bool(x.device == self._where and x.layout == torch.strided and not x.is_nested)
        return is_cupy(x) and x.__dlpack_device__() == self._device.dlpack

    def array_signature(self, x: Tensor) -> object:
        return None if x.is_nested else (x.shape, x.dtype, x.device, x.layout)

    def shape(self, x: Tensor) -> Shape:
        return tuple(x.shape)

    def dtype_of(self, x: Tensor) -> str:
        return name_of(x.dtype)

    @guarded
    def from_numpy(self, x: NDArray[Any]) -> Tensor:
        is_viewable = all(stride >= 0 and stride % x.itemsize == 0 for stride in x.strides)
        if not (is_viewable and x.flags.writeable and x.flags.aligned):
            x = x.copy()
        if name_of(x.dtype) == "bfloat16":
            return self._device.upload(x.view(np.int16)).view(torch.bfloat16)
        return self._device.upload(x)

    @guarded
    def to_numpy(self, x: Tensor) -> NDArray[Any]:
        host: NDArray[Any]
        if x.dtype == torch.bfloat16:
            host = x.detach().view(torch.int16).numpy(force=True).view(numpy_dtype("bfloat16"))
        else:
            host = x.numpy(force=True)
        return host

    def total_memory(self) -> int | None:
        """A GPU refuses an allocation that it can't hold, but the emulator's host may not."""
        return host_memory() if self._device.emulated else None

    def synchronize(self, x: Tensor) -> None:
        self._device.synchronize()

    @guarded
    def strides(self, x: Tensor) -> Shape:
        return tuple(x.stride())

    @guarded
    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(TORCH_DTYPES[dtype])

    @guarded
    def full(self, shape: Shape, value: float, dtype: str) -> Tensor:
        kind = TORCH_DTYPES[dtype]
        if kind.is_floating_point and abs(value) > torch.finfo(kind).max:
            value = torch.tensor(value, dtype=torch.float64, device="cpu").to(kind).item()
        return torch.full(shape, value, dtype=kind, device=self._where)  # It refuses to overflow.

    @guarded
    def arange(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self._where)

    @guarded
    def slice(self, x: Tensor, axis: int, start: int, stop: int, step: int) -> Tensor:
        return x[(builtins.slice(None),) * axis + (builtins.slice(start, stop, step),)]

    @guarded
    def concat(self, arrays: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(arrays), axis)

    @guarded
    def take(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        return x.index_select(axis, indices)

    @guarded
    def put(self, destination: Tensor, indices: Tensor, values: Tensor, axis: int) -> Tensor:
        with torch.inference_mode():  # Outside it, a pool that was made within it is read-only.
            destination.index_copy_(axis, indices.long(), values)
        return destination

    contiguous = _plain(Tensor.contiguous)
    reshape = _plain(torch.reshape)
    permute = _plain(torch.permute)
    expand = _plain(Tensor.expand)
    add = _plain(torch.add)
    sub = _plain(torch.sub)
    mul = _plain(torch.mul)
    div = _plain(torch.div)
    maximum = _plain(torch.maximum)
    less = _plain(torch.lt)
    equal = _plain(torch.eq)
    where = _plain(torch.where)
    exp = _plain(torch.exp)
    expm1 = _plain(torch.expm1)
    log = _plain(torch.log)
    log1p = _plain(torch.log1p)
    sqrt = _plain(torch.sqrt)
    tanh = _plain(torch.tanh)
    sin = _plain(torch.sin)
    cos = _plain(torch.cos)
    erfc = _plain(torch.erfc)
    matmul = _plain(torch.matmul)

    @guarded
    def sum(self, x: Tensor, axis: int) -> Tensor:
        return x.sum(axis, keepdim=True, dtype=x.dtype)

    @guarded
    def max(self, x: Tensor, axis: int) -> Tensor:
        return x.amax(axis, keepdim=True)

    @guarded
    def encode_fp8(self, x: Tensor) -> Tensor:
        return x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)

    @guarded
    def decode_fp8(self, codes: Tensor) -> Tensor:
        return codes.view(torch.float8_e4m3fn).float()

    @guarded
    def encode_int8(self, x: Tensor) -> Tensor:
        return x.clamp(-127, 127).round().to(torch.int8).view(torch.uint8)

    @guarded
    def decode_int8(self, codes: Tensor) -> Tensor:
        return codes.view(torch.int8).float()

    @guarded
    def uniform(self, shape: Shape, seed: int | None) -> Tensor:
        generator = None if seed is None else torch.Generator(self._where).manual_seed(seed)
        return torch.rand(shape, generator=generator, dtype=torch.float32, device=self._where)

    @guarded
    def dropout_mask(self, row_words: Tensor, key_words: Tensor, threshold: int) -> Tensor:
        """In int32, whose products wrap as uint32's do, but whose shifts bring in the sign."""
        x = row_words + key_words
        x ^= x >> 16 & 0xFFFF
        x *= MIX_FACTORS[0] - 2**32
        x ^= x >> 13 & 0x7FFFF
        x *= MIX_FACTORS[1] - 2**32
        x ^= x >> 16 & 0xFFFF
        return x >> 8 & 0xFFFFFF >= threshold


def allows_tf32() -> bool:
    """Whether the user has turned TF32 on, by any of torch's ways to."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
