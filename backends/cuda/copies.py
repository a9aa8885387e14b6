"""Launches the CUDA C++ kernels. Each list of words spells out a struct of `cpp/kernels.cu`."""

from functools import lru_cache, partial
from typing import Any

import numpy as np
from torch import Tensor

from ...backend_api import Kernel
from ...backend_api.calls import AttentionReshapeCall, CacheWriteCall
from .attention.operands import cdiv
from .device import Device
from .guard import guarded
from .primitives import TORCH_DTYPES

_TILE, _WARP, _THREADS = 32, 32, 256
_MOST_BLOCKS = 2**20
"""Beyond this many, each block loops."""
_DTYPES = [TORCH_DTYPES[name] for name in ("float16", "bfloat16", "float32", "float64")]
_CODECS = [None, "fp8", "int8"]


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
        device.run_cpp(f"reshape_{qkv.itemsize}", min(tiles, _MOST_BLOCKS), _THREADS, words)
    return q, k, v


@lru_cache(maxsize=2)
def _uploaded(device: Device, stream: object, slots: bytes) -> Tensor:
    """Every layer of a step writes the same slots. An upload is ordered only on its own stream."""
    return device.upload(np.frombuffer(slots, np.int32).copy())


def _write(device: Device, call: CacheWriteCall) -> list[Any]:
    batch, heads, tokens, _ = call.key.shape
    slots = _uploaded(device, device.stream(), call.slots.tobytes())
    words = [slots.data_ptr(), batch, heads, tokens]
    words += _DTYPES.index(TORCH_DTYPES[call.dtype]), _CODECS.index(call.codec)
    for side, source in enumerate((call.key, call.value)):
        words += *_strided(source), _DTYPES.index(source.dtype), source.shape[3]
        words += _strided(call.planes[side])
        words += _strided(call.planes[side + 2]) if call.codec else (0, 0, 0, 0)
    if warps := 2 * batch * heads * tokens:
        blocks = min(cdiv(warps * _WARP, _THREADS), _MOST_BLOCKS)
        device.run_cpp("write_cache", blocks, _THREADS, words)
    return call.planes


def kernels(device: Device) -> list[Kernel]:
    kernel = partial(Kernel, name="cupy", check=lambda call: device.lacks_cpp())
    return [
        kernel(op="attention_reshape", run=guarded(partial(_reshape, device))),
        kernel(op="update_cache", run=guarded(partial(_write, device)), features={"codec"}),
    ]
