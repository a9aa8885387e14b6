"""The gated delta rule for decode, and the causal convolution. Each is one dispatch."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ....backend_api import Kernel
from ....backend_api.calls import CausalConvCall, DeltaCall, HostInts
from ....backend_api.primitives import Shape
from ....fallback.recurrent.sequences import sequence_table
from ..device.array import Array
from ..dispatch.layout import ITEM_BYTES, Layout, packed
from ..dispatch.pieces import MAX_ITERATIONS, MEMORY_WORK, Limits, ceil_div
from ..dispatch.programs import THREADS, Program, dispatch, program_of
from .elementwise import copy

_DECODE_TOKENS = 16
"""A thread takes a sequence's tokens one by one, so more go to the fallback's matrix products."""
_DELTA_BUFFERS = 9
_MOST_THREADS = 2**31

Run = Callable[[Any], tuple[Array, Array]]


@lru_cache(maxsize=1024)
def _program(
    limits: Limits,
    name: str,
    shape: Shape,
    work_each: int,
    settings: tuple[tuple[str, Any], ...],
    layouts: tuple[tuple[str, Layout], ...],
) -> Program:
    """With a thread for each index of `shape`, whose second axis has the sequences."""
    operands = {"sequences": packed((shape[1], 5), "int32")}
    for operand, x in layouts:
        if name == "delta_rule" and len(x.shape) == 3:
            x = x.inserted(3, 1)
        operands[operand] = x.expanded((1,) * (5 - len(x.shape)) + x.shape)
    count, most = math.prod(shape), max(THREADS, limits.work // work_each)
    params, plane_dtype = dict(settings), operands["last"].dtype
    constants = {
        "IN_PLACE": params.pop("is_in_place"),
        "HALF_PLANE": plane_dtype != "float32",
        "dtype": operands["out"].dtype,
        "plane_dtype": plane_dtype,
    }
    spans = [range(first, min(first + most, count)) for first in range(0, count, most)]
    dispatches = (
        dispatch(limits, name, operands, ceil_div(len(x), THREADS), len(x) * work_each, constants,
                 **params, shape=shape, first=x.start, stop=x.stop)
        for x in spans
    )  # fmt: skip
    return program_of(limits, dispatches)


def _launcher(
    like: Array, name: str, table: HostInts, shape: Shape, work_each: int, **settings: Any
) -> Callable[..., None]:
    """It takes the shader's arrays by name."""
    device = like.device
    sequences = device.table(table.astype(np.int32))
    program_for = partial(_program, device.limits, name, shape, work_each, (*settings.items(),))

    def launch(**given: Array | None) -> None:
        arrays = {name: x for name, x in given.items() if x is not None}
        program = program_for(tuple((name, x.layout) for name, x in arrays.items()))
        device.run(program, {**arrays, "sequences": sequences})

    return launch


def _new_output(like: Array, cu_seqlens: HostInts | None, tokens: int) -> Array:
    """The shaders write nothing for tokens past the last sequence."""
    if cu_seqlens is None or cu_seqlens[-1] == tokens:
        return like.device.empty(like.shape, like.dtype)
    return copy(like.device.constant(bytes(ITEM_BYTES[like.dtype]), like.dtype), like.shape)


def _too_large(limits: Limits, layouts: Iterable[Layout]) -> str | None:
    fits = all(limits.binds(x.reach) for x in layouts)
    return None if fits else "needs each array to fit one binding"


def _out_of_reach(count: int, call: Any) -> str | None:
    layouts = (x.layout for x in call[:count] if x is not None)
    return _too_large(call[0].device.limits, layouts)


def _bind_delta(call: DeltaCall) -> Run | str:
    device, (count, key_heads, heads, tokens, key_dim, value_dim) = call.q.device, call.sizes
    if 0 in call.sizes:
        return "takes no empty array"
    table = sequence_table(call, call.q.shape[0], tokens)
    longest, state_shape = int(table[:, 2].max()), call.sizes.state_shape
    if longest > _DECODE_TOKENS or 2 * longest * key_dim > MAX_ITERATIONS:
        return f"is for decode, with at most {_DECODE_TOKENS} tokens of a sequence"
    if device.storage_buffers < _DELTA_BUFFERS:
        return f"needs {_DELTA_BUFFERS} storage buffers, not {device.storage_buffers}"
    results = packed(call.v.shape, call.dtype), packed(state_shape, "float32")
    if reason := _too_large(device.limits, results):
        return reason
    is_in_place = call.slots is not None
    launch = _launcher(
        call.q, "delta_rule", table, (1, count, heads, value_dim),
        3 * max(longest, 1) * key_dim * MEMORY_WORK, is_in_place=is_in_place, key_dim=key_dim,
        group=heads // key_heads, scale=call.scale, normalizes=call.normalize,
    )  # fmt: skip

    def run(call: DeltaCall) -> tuple[Array, Array]:
        q, k, v, g, beta, state = call[:6]
        out = _new_output(v, call.cu_seqlens, tokens)
        state, last = (
            (None, state) if is_in_place else (state, device.empty(state_shape, "float32"))
        )
        launch(q=q, k=k, v=v, g=g, beta=beta, state=state, last=last, out=out)
        return out, last

    return run


def _bind_conv(call: CausalConvCall) -> Run | str:
    device, (lines, tokens, channels), dtype = call.x.device, call.x.shape, call.x.dtype
    count, rows, _ = state_shape = call.state_shape(call.x.shape, call.weight.shape)
    table = sequence_table(call, lines, tokens)
    shape = 1, count, int(table[:, 2].max(initial=rows)), channels
    if rows > MAX_ITERATIONS or math.prod(shape) > _MOST_THREADS:
        return "counts in 32 bits, and takes only short filters"
    if reason := _too_large(device.limits, (packed(x, dtype) for x in (call.x.shape, state_shape))):
        return reason
    is_in_place = call.slots is not None
    settings = {"rows": rows, "has_silu": call.activation is not None, "is_in_place": is_in_place}
    launch = _launcher(call.x, "causal_conv", table, shape, (rows + 2) * MEMORY_WORK, **settings)

    def run(call: CausalConvCall) -> tuple[Array, Array]:
        x, weight, bias, state = call[:4]
        out = _new_output(x, call.cu_seqlens, tokens)
        state, last = (None, state) if is_in_place else (state, device.empty(state_shape, dtype))
        launch(x=x, weight=weight, bias=bias, state=state, last=last, out=out)
        return out, last

    return run


KERNELS = (
    Kernel(
        name="decode",
        op="gated_delta_rule",
        bind=_bind_delta,
        features={"normalize", "per_channel", "cu_seqlens", "slots", "invariant"},
        check=partial(_out_of_reach, 6),
        trusted=True,
    ),
    Kernel(
        name="fused",
        op="causal_conv1d",
        bind=_bind_conv,
        features={"bias", "state", "activation", "cu_seqlens", "slots", "invariant"},
        check=partial(_out_of_reach, 4),
        trusted=True,
    ),
)
