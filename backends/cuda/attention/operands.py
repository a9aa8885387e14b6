"""Tensors as the kernels take them."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..kernels.records import Layout, Pairs, PerHead, View, opaque

_MOST_TOKEN_STRIDE = 2**22
"""Offsets within a tile are int32."""


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def width_of(dim: int, least: int = 16) -> int:
    """The side of a tile that holds `dim`: a power of two, and enough for the tensor cores."""
    return max(least, 1 << max(dim - 1, 0).bit_length())


def view(x: Tensor) -> View:
    """Axes that `x` lacks, at the end, broadcast."""
    strides = [step if size > 1 else 0 for size, step in zip(x.shape, x.stride(), strict=True)]
    return View(x, *strides, *[0] * (4 - len(strides)))


def per_head(x: Tensor) -> PerHead:
    """Of `[H]`, or `[1 or B, H]`."""
    _, batch, head, *_ = view(x if x.ndim == 2 else x[None])
    return PerHead(x, opaque(batch), opaque(head))


def pairs_layout(arrays: list[Tensor]) -> int:
    """The `Layout` that suits all of a call's masks and biases."""
    views = [view(x) for x in arrays]
    if any(x.column != 1 for x in views):
        return Layout.STRIDED
    bits = [
        data.data_ptr() | batch | head | query | data.shape[3]
        for data, batch, head, query, _ in views
    ]
    return Layout.ADJACENT if any(x % 16 for x in bits) else Layout.WIDE


def pairs(x: Tensor, wide: bool = False) -> Pairs:
    data, batch, head, query, key = view(x.view(torch.uint8) if x.dtype == torch.bool else x)
    unit = 16 if wide else 1
    return Pairs(data, *map(opaque, (batch // unit, head // unit, query // unit, key)))


def sorted_lists(indices: Tensor) -> Pairs:
    """`key_indices`, with each list in order, so that a kernel finds a repeat beside its first."""
    if indices.dtype != torch.int32:
        indices = indices.clamp(-1, 2**31 - 1).int()
    return pairs(indices.sort(3).values.contiguous())


def vectors(x: Tensor) -> View:
    """`[B, H, T, D]` whose vectors can be read 16 bytes at a time, in a copy if need be.

    Triton sees alignment only in multiples of 16 elements. Without it there is no pipelining.
    """
    _, batch, head, token, column = view(x)
    is_aligned = (x.data_ptr() | batch | head | token) % 16 == 0
    if is_aligned and (column == 1 or x.shape[3] < 2) and token <= _MOST_TOKEN_STRIDE:
        return View(x, batch, head, token, 1)
    dim = x.shape[3]
    padded = x.new_empty((*x.shape[:3], cdiv(dim, 16) * 16))[..., :dim]
    return view(padded.copy_(x))._replace(column=1)


def in_place(x: Tensor) -> View:
    """For strides that don't follow a length. As constants, they show Triton their alignment."""
    strides = (step if step == 1 or step % 16 == 0 else tl.constexpr(step) for step in view(x)[1:])
    return View(x, *strides)


def packed_vectors(x: Tensor) -> View:
    """Like `vectors`, but a view of `[T, H, D]` is read in place at any head size."""
    _, _, head, token, column = view(x)
    return in_place(x) if column == 1 and head <= token <= _MOST_TOKEN_STRIDE else vectors(x)


def suits_tma(x: View) -> bool:
    """The copy engine takes no empty tensor and no broadcast."""
    sizes = zip(x.data.shape, x[1:], strict=True)
    return all(size == 1 or (size > 1 and stride > 0) for size, stride in sizes)


def streamed(x: View, tma: bool, rows: int, columns: int) -> Any:
    """What a kernel's loop reads in tiles of `[rows, columns]`."""
    if not tma:
        return x
    strides = [stride or 16 for stride in x[1:4]]  # That of an axis of size 1 is never used.
    return TensorDescriptor(x.data, list(x.data.shape), [*strides, 1], [1, 1, rows, columns])


def code_dtype(codec: str, capability: int) -> torch.dtype:
    """Before sm_89 Triton has no FP8, so the kernel gets the bits."""
    fp8 = torch.float8_e4m3fn if capability >= 89 else torch.uint8
    return {"int8": torch.int8, "int4": torch.uint8, "fp8": fp8}[codec]
