"""Launches the gated delta rule for decode, and the causal convolution."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ...backend_api import Kernel
from ...backend_api.calls import CausalConvCall, DeltaCall, HostInts
from ...fallback.recurrent.sequences import sequence_table
from .attention.operands import cdiv, width_of
from .device import Device, Launch
from .guard import guarded
from .kernels import recurrent
from .kernels.records import opaque

_DECODE_TOKENS = 16
"""A program takes a sequence's tokens one by one, so more go to the fallback's matrix products."""
_MOST_KEY_DIM, _STATE_TILE = 256, 4096
_CONV_TILE = 8, 128
_MOST_PROGRAMS = 2**31 - 1, 2**16 - 1  # along each axis of a grid
_NO_FLOAT64 = "computes in float32, so float64 would lose precision"
_ODD_SIZES = "takes no empty array, and none beyond a grid's size"

Run = Callable[[Any], tuple[Tensor, Tensor]]


@lru_cache(maxsize=1024)
def _strides(steps: tuple[int, ...]) -> recurrent.Strides:
    """Axes that a tensor lacks, at the end, broadcast."""
    return recurrent.Strides(*map(opaque, (*steps, 0, 0, 0)[:4]))


def _launcher(
    device: Device,
    kernel: Any,
    grid: tuple[int, int],
    call: DeltaCall | CausalConvCall,
    table: HostInts,
    numbers: tuple[int, ...],
    *constants: float,
) -> Callable[..., None] | str:
    """It takes the kernel's tensors. A plain batch uploads nothing, so a CUDA graph can hold it."""
    if not all(0 < n <= most for n, most in zip(grid, _MOST_PROGRAMS, strict=True)):
        return _ODD_SIZES
    has_table = call.cu_seqlens is not None or call.slots is not None
    rest = *map(opaque, map(int, (has_table, call.state is not None, *numbers))), *constants
    run, uploaded = device.launcher(kernel, Launch(grid)), (object(), device.null(torch.int64))

    def launch(*tensors: Tensor) -> None:
        nonlocal uploaded
        stream, on_device = uploaded
        if has_table and stream != device.stream():
            _, on_device = uploaded = device.stream(), device.upload(table)
        run(*tensors, *[_strides(x.stride()) for x in tensors], on_device, *rest)

    return launch


def _allocator(device: Device, cu_seqlens: HostInts | None, tokens: int) -> Callable[..., Tensor]:
    """The kernels write nothing for tokens past the last sequence."""
    if cu_seqlens is None or cu_seqlens[-1] == tokens:
        return device.empty
    return lambda shape, dtype: device.empty(shape, dtype).zero_()


def _bind_delta(device: Device, call: DeltaCall) -> Run | str:
    count, key_heads, heads, tokens, key_dim, value_dim = call.sizes
    table = sequence_table(call, len(call.q), tokens)
    if call.dtype == "float64":
        return _NO_FLOAT64
    if table[:, 2].max(initial=0) > _DECODE_TOKENS and not call.invariant:
        return f"is for decode, with at most {_DECODE_TOKENS} tokens of a sequence"
    if not 0 < key_dim <= _MOST_KEY_DIM:
        return f"keeps the state in registers, so it takes Dk from 1 to {_MOST_KEY_DIM}"
    keys = width_of(key_dim, 128)
    columns, state_shape = _STATE_TILE // keys, call.sizes.state_shape
    grid = count * heads, cdiv(value_dim, columns)
    numbers = tokens, heads, heads // key_heads, key_dim, value_dim, call.normalize
    launch = _launcher(
        device, recurrent.delta_rule, grid, call, table, numbers, call.scale, keys, columns
    )
    if isinstance(launch, str):
        return launch
    allocate, no_state = _allocator(device, call.cu_seqlens, tokens), device.null(torch.float32)

    def run(call: DeltaCall) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta, state = call[:6]
        out = allocate(v.shape, v.dtype)
        last = device.empty(state_shape, torch.float32) if call.slots is None else state
        launch(q, k, v, g, beta, no_state if state is None else state, last, out)
        return out, last

    return guarded(run)


def _bind_conv(device: Device, call: CausalConvCall) -> Run | str:
    (lines, tokens, channels), width = call.x.shape, call.weight.shape[1]
    if any(x is not None and x.itemsize == 8 for x in (call.x, call.state)):
        return _NO_FLOAT64
    table, state_shape = (
        sequence_table(call, lines, tokens),
        call.state_shape(call.x.shape, call.weight.shape),
    )
    tiles = cdiv(int(table[:, 2].max(initial=width - 1)), _CONV_TILE[0])
    grid = len(table) * tiles, cdiv(channels, _CONV_TILE[1])
    numbers = tokens, tiles, channels, width, call.bias is not None, call.activation is not None
    launch = _launcher(device, recurrent.causal_conv, grid, call, table, numbers, *_CONV_TILE)
    if isinstance(launch, str):
        return launch
    allocate = _allocator(device, call.cu_seqlens, tokens)

    def run(call: CausalConvCall) -> tuple[Tensor, Tensor]:
        x, weight, bias, state = call[:4]
        out = allocate(x.shape, x.dtype)
        last = device.empty(state_shape, x.dtype) if call.slots is None else state
        bias = device.null(weight.dtype) if bias is None else bias
        launch(x, weight, bias, device.null(x.dtype) if state is None else state, last, out)
        return out, last

    return guarded(run)


def kernels(device: Device) -> list[Kernel]:
    kernel = partial(Kernel, name="triton", trusted=True)
    shared = {"cu_seqlens", "slots", "invariant"}
    return [
        kernel(
            op="gated_delta_rule",
            bind=partial(_bind_delta, device),
            features=shared | {"normalize", "per_channel"},
        ),
        kernel(
            op="causal_conv1d",
            bind=partial(_bind_conv, device),
            features=shared | {"bias", "state", "activation"},
        ),
    ]
