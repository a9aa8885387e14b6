"""Launches the CUDA C++ copies. Each list of words spells out a struct of `cpp/kernels.cu`."""

from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...backend_api import Kernel
from ...backend_api.calls import AttentionReshapeCall, CacheWriteCall
from .attention.operands import cdiv
from .device import CPP_THREADS, MOST_CPP_BLOCKS, WARP, Device
from .guard import guarded
from .primitives import TORCH_DTYPES

_TILE = 32
_DTYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}
_CODECS = {None: 0, "fp8": 1, "int8": 2}
_NO_SCALES = ((0, 0, 0, 0),) * 2


def _strided(x: Tensor) -> tuple[int, ...]:
    return x.data_ptr(), *x.stride()


def _reshape(device: Device, call: AttentionReshapeCall) -> tuple[Tensor, Tensor, Tensor]:
    qkv, past_key, past_value = call
    (heads, dim, past), tokens = past_key.shape, len(qkv)
    q = device.empty((heads, tokens, dim), qkv.dtype)
    k = device.empty((heads, dim, past + tokens), qkv.dtype)
    v = device.empty((heads, past + tokens, dim), qkv.dtype)
    new_q, new_k, new_v = qkv.unflatten(1, (3, heads, dim)).permute(1, 2, 0, 3)
    copies = (
        (new_q, q),
        (new_k.mT, k[:, :, past:]),
        (new_v, v[:, past:]),
        (past_key, k[:, :, :past]),
        (past_value, v[:, :past]),
    )
    words: list[int] = []
    tiles = 0
    for source, target in copies:
        _, rows, columns = source.shape
        tiles += heads * cdiv(rows, _TILE) * cdiv(columns, _TILE)
        words += *_strided(source), *_strided(target), rows, columns, tiles
    if tiles:
        device.run_cpp(f"reshape_{qkv.itemsize}", min(tiles, MOST_CPP_BLOCKS), CPP_THREADS, words)
    return q, k, v


@lru_cache(maxsize=2)
def _uploaded(device: Device, stream: object, slots: bytes) -> Tensor:
    """Every layer of a step writes the same slots. An upload is ordered only on its own stream."""
    return device.upload(np.frombuffer(slots, np.int32).copy())


def _write(device: Device, call: CacheWriteCall) -> list[Any]:
    planes, k, v, dtype, slots, codec = call
    (batch, heads, tokens, dim), on_device = (
        k.shape,
        _uploaded(device, device.stream(), slots.tobytes()),
    )
    k_scales, v_scales = map(_strided, planes[2:]) if codec else _NO_SCALES
    words = (
        on_device.data_ptr(), batch, heads, tokens, _DTYPES[TORCH_DTYPES[dtype]], _CODECS[codec],
        *_strided(k), _DTYPES[k.dtype], dim, *_strided(planes[0]), *k_scales,
        *_strided(v), _DTYPES[v.dtype], v.shape[3], *_strided(planes[1]), *v_scales,
    )  # fmt: skip
    if warps := 2 * batch * heads * tokens:
        blocks = min(cdiv(warps * WARP, CPP_THREADS), MOST_CPP_BLOCKS)
        device.run_cpp("write_cache", blocks, CPP_THREADS, words)
    return call.planes


def kernels(device: Device) -> list[Kernel]:
    kernel = partial(Kernel, name="cupy", check=lambda call: device.lacks_cpp())
    return [
        kernel(op="attention_reshape", run=guarded(partial(_reshape, device))),
        kernel(op="update_cache", run=guarded(partial(_write, device)), features={"codec"}),
    ]
