"""A call's arrays and settings, as the inputs that both attention kernels bind."""

import enum
import functools
import struct
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ....backend_api.calls import AttentionCall
from ....backend_api.plan import AttentionPlan
from ..primitives import MlxPrimitives
from ..programs import DEVICE_ELEMENTS

_CODE_TYPES = {"fp8": mx.uint8, "int8": mx.int8}  # Kernels tell the codec by the type.


class Settings(NamedTuple):
    """What may differ between calls that share a plan: the SETTING_ entries of plan.metal."""

    scale: int  # as a float's bits
    softcap: int
    given: int
    page_size: int  # 0 without pages
    is_pool: bool


class Given(enum.IntEnum):
    """The GIVEN_ bits of plan.metal, each named for an optional input."""

    mask = 1
    own_bias = 2
    wide_bias = 4
    slopes = 8
    sinks = 16
    k_scales = 32
    positions = 64


def inputs_of(p: MlxPrimitives, call: AttentionCall, plan: AttentionPlan) -> dict[str, mx.array]:
    """The inputs among the members of `Arrays` in common.metal, and the settings."""
    sizes, dtype = call.sizes, call.q.dtype
    scores = len(plan.sequences), sizes.q_heads, sizes.queries, sizes.keys
    k, v = call.k, call.v
    if call.codes and (code_type := _CODE_TYPES[call.codes.codec]) != k.dtype:
        k, v = (mx.view(x, code_type, stream=p.device) for x in (k, v))
    k_scales, v_scales = call.codes.scales if call.codes else (None, None)
    own_bias, wide_bias = _biases(p, call)

    def by_slot(x: mx.array | None) -> mx.array | None:
        return p.expand(x, (1, *x.shape)) if x is not None and call.pages else x

    def by_score(x: mx.array | None) -> mx.array | None:
        return None if x is None else p.expand(x, scores)

    def by_head(x: mx.array | None) -> mx.array | None:
        if x is None:
            return None
        return p.expand(p.reshape(p.cast(x, "float32"), (*x.shape, 1, 1)), (*scores[:2], 1, 1))

    table, positions = plan.derived("metal tables", _tables)
    inputs = {
        "q": (call.q, dtype),
        "k": (by_slot(k), k.dtype),
        "v": (by_slot(v), k.dtype),
        "mask": (by_score(call.mask), mx.bool_),
        "own_bias": (by_score(own_bias), dtype),
        "wide_bias": (by_score(wide_bias), mx.float32),
        "slopes": (by_head(call.alibi_slopes), mx.float32),
        "sinks": (by_head(call.sinks), mx.float32),
        "k_scales": (by_slot(k_scales), mx.float32),
        "v_scales": (by_slot(v_scales), mx.float32),
        "table": (table, mx.int32),
        "positions": (positions, mx.int32),
    }
    arrays = {
        name: unread(kind) if x is None or x.size == 0 else _in_device_space(p, x)
        for name, (x, kind) in inputs.items()
    }
    given = sum(bit for bit in Given if inputs[bit.name][0] is not None)
    scale, softcap = struct.unpack("2i", struct.pack("2f", call.scale, call.softcap or 0))
    settings = Settings(scale, softcap, given, _page_size(call), call.pages is not None)
    return {**arrays, "settings": _uploaded_settings(settings)}


@functools.cache
def unread(dtype: mx.Dtype) -> mx.array:
    """Stands for an input that is absent or empty. Not lazy, so any thread may use it."""
    return mx.array([[[[0] * DEVICE_ELEMENTS]]], dtype)


def _page_size(call: AttentionCall) -> int:
    if call.pages is not None:
        return call.pages.size
    return 0 if call.block_table is None else int(call.k.shape[2])


def _biases(p: MlxPrimitives, call: AttentionCall) -> tuple[mx.array | None, mx.array | None]:
    """One in q's dtype and one in float32, so that the usual ones are read as they are."""
    own = wide = None
    for bias in (x for x in (call.bias, call.extra_bias) if x is not None):
        if own is None and bias.dtype == call.q.dtype:
            own = bias
        else:
            widened = p.cast(bias, "float32")
            wide = widened if wide is None else p.add(wide, widened)
    return own, wide


def _in_device_space(p: MlxPrimitives, x: mx.array) -> mx.array:
    """A small array of rank 4 has an axis of size 1, along which it can seem larger."""
    if x.size >= DEVICE_ELEMENTS:
        return x
    axis = x.shape.index(1)
    return p.expand(x, (*x.shape[:axis], DEVICE_ELEMENTS, *x.shape[axis + 1 :]))


def _uploaded(table: NDArray[Any]) -> mx.array:
    flat = np.zeros(max(table.size, DEVICE_ELEMENTS), np.int32)
    flat[: table.size] = table.ravel()
    return mx.array(flat)


@functools.lru_cache(maxsize=256)
def _uploaded_settings(settings: Settings) -> mx.array:
    return _uploaded(np.array(settings))


def _tables(plan: AttentionPlan) -> tuple[mx.array | None, mx.array | None]:
    """The page table, and the keys' positions counted from each sequence's first."""
    table, positions = plan.page_table, plan.key_positions
    return (
        None if table is None else _uploaded(table),
        None if positions is None else _uploaded(positions - positions[:, :1]),
    )
