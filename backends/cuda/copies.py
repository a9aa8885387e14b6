"""Launches the CUDA C++ copies. Each list of words spells out a struct of `cpp/kernels.cu`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...backend_api import Kernel
from ...backend_api.calls import AttentionReshapeCall, CacheWriteCall
from .attention.operands import cdiv
from .device import CPP_THREADS, MOST_CPP_BLOCKS, WARP, Device
from .guard import guarded
from .primitives import TORCH_DTYPES
from .tables import Recent, Tables

_TILE = 32
_DTYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}
_CODECS: dict[object, int] = {None: 0, "fp8": 1, "int8": 2}
_NO_SCALES: tuple[int, ...] = 0, 0, 0, 0

SlotTables = Tables[NDArray[np.int32]]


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
        device.cpp_launcher(f"reshape_{qkv.itemsize}", min(tiles, MOST_CPP_BLOCKS))(*words)
    return q, k, v


def _bind_write(
    device: Device, recent: Recent[SlotTables], call: CacheWriteCall
) -> Callable[[CacheWriteCall], list[Any]] | str:
    if reason := device.lacks_cpp():
        return reason
    _, k, v, dtype, slots, codec = call
    batch, heads, tokens, dim = k.shape
    if not (warps := 2 * batch * heads * tokens):
        return lambda call: call.planes
    blocks = min(cdiv(warps * WARP, CPP_THREADS), MOST_CPP_BLOCKS)
    launch = device.cpp_launcher("write_cache", blocks)
    sizes = batch, heads, tokens, _DTYPES[TORCH_DTYPES[dtype]], _CODECS[codec]
    k_form, v_form = (_DTYPES[k.dtype], dim), (_DTYPES[v.dtype], v.shape[3])
    latest: tuple[object, SlotTables, int] | None = None

    def write(call: CacheWriteCall) -> list[Any]:
        nonlocal latest
        stream, own = device.stream(), latest
        if own is None or own[0] != stream:
            tables = recent.get((stream, slots.shape)) or Tables(device, slots)
            own = latest = (
                stream,
                tables,
                tables.on_device("slots", np.ascontiguousarray).data_ptr(),
            )
            recent.keep((stream, slots.shape), tables)
        planes, k, v = call[:3]
        keys, values, (_, tables, address) = planes[0], planes[1], own
        k_scales = v_scales = _NO_SCALES
        if codec:
            k_scales, v_scales = _strided(planes[2]), _strided(planes[3])
        with tables.lock:
            tables.refill(slots)
            launch(
                address, *sizes,
                k.data_ptr(), *k.stride(), *k_form, keys.data_ptr(), *keys.stride(), *k_scales,
                v.data_ptr(), *v.stride(), *v_form, values.data_ptr(), *values.stride(), *v_scales,
            )  # fmt: skip
        return planes

    return guarded(write)


def kernels(device: Device) -> list[Kernel]:
    kernel, reshape = partial(Kernel, name="cupy", trusted=True), guarded(partial(_reshape, device))
    bind_write = guarded(partial(_bind_write, device, Recent()))
    return [
        kernel(op="attention_reshape", bind=lambda call: device.lacks_cpp() or reshape),
        kernel(op="update_cache", bind=bind_write, features={"codec", "invariant"}),
    ]
