"""A call's arrays and settings, as the inputs that both attention kernels bind."""

import functools
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ....backend_api import dropout
from ....backend_api.calls import AttentionCall, HostInts, Pair
from ....backend_api.plan import AttentionPlan
from ..primitives import MlxPrimitives, from_host
from ..programs import DEVICE_ELEMENTS

ARRAYS = (
    "q", "k", "v", "k_scales", "v_scales", "centers", "mask", "blocks", "own_bias", "wide_bias",
    "slopes", "sinks",
)  # fmt: skip
NAMES = *ARRAYS, "settings", "tables"
"""Of what `inputs_of` gives. `Arrays` in common.metal has their shapes."""

GIVEN = {
    "mask": 1, "own_bias": 2, "wide_bias": 4, "slopes": 8, "sinks": 16, "k_scales": 32,
    "v_scales": 32, "positions": 64, "ranges": 128, "blocks": 256, "centers": 512, "dropout": 1024,
}  # fmt: skip
"""The GIVEN_ bits of plan.metal."""


class Settings(NamedTuple):
    """What may differ between calls that share a plan: the SETTING_ entries of plan.metal."""

    scale: int  # as a float's bits, like softcap and kept_scale
    softcap: int
    given: int
    page_size: int  # 0 without pages
    is_pool: bool
    block_queries: int
    block_keys: int
    dropout_threshold: int
    kept_scale: int
    row_counter: int
    key_counter: int


class Tables(NamedTuple):
    """A plan's pages, positions and key ranges, in one array on the device."""

    array: mx.array
    given: int


def tables_of(plan: AttentionPlan) -> Tables:
    parts: list[Any] = [] if plan.page_table is None else [plan.page_table]
    given = 0
    if (positions := plan.key_positions) is not None:
        parts.append(positions - positions[:, :1])
        given |= GIVEN["positions"]
    if plan.key_range is not None:
        parts.append(plan.key_range.transpose(1, 2, 0))
        given |= GIVEN["ranges"]
    return Tables(_uploaded(*parts), given)


def inputs_of(p: MlxPrimitives, call: AttentionCall, tables: Tables) -> list[mx.array]:
    q, k, v, given = call.q, call.k, call.v, tables.given
    inputs = [_bindable(p, q), _bindable(p, k), _bindable(p, v), *_absent(q.dtype)]
    for name, x in _optional_arrays(p, call).items():
        inputs[ARRAYS.index(name)] = _bindable(p, x)
        given |= GIVEN[name]
    pages = call.pages
    page_size = pages.size if pages else 0 if call.block_table is None else k.shape[2]
    settings, uploaded = _settings(
        call.scale, call.softcap, given, page_size, pages is not None, call.block_size,
        call.dropout_p, call.seed,
    )  # fmt: skip
    if centers := call.key_centers:  # They differ by layer, and Metal has no buffer to spare.
        uploaded = _uploaded(settings, centers.bounds, centers.first_keys)
    return [*inputs, uploaded, tables.array]


@functools.cache
def unread(dtype: mx.Dtype) -> mx.array:
    """Stands for an input that is absent or empty. Not lazy, so any thread may use it."""
    return mx.array([[[[0] * DEVICE_ELEMENTS]]], dtype)


@functools.cache
def _absent(dtype: mx.Dtype) -> list[mx.array]:
    others = {"mask": mx.bool_, "blocks": mx.bool_, "own_bias": dtype}
    return [unread(others.get(name, mx.float32)) for name in ARRAYS[3:]]


def _optional_arrays(p: MlxPrimitives, call: AttentionCall) -> dict[str, mx.array]:
    """Those that the call has, as views with every axis in full."""
    sizes, arrays = call.sizes, {}
    sequences = sizes.batch if call.cu_seqlens_q is None else len(call.cu_seqlens_q) - 1
    heads = sequences, sizes.q_heads
    if call.codes:
        arrays["k_scales"], arrays["v_scales"] = call.codes.scales
    if centers := call.key_centers:
        arrays["centers"] = mx.expand_dims(centers.vectors, 0, stream=p.device)
    if call.block_size:
        blocks = -(-sizes.queries // call.block_size[0]), -(-sizes.keys // call.block_size[1])
        arrays["blocks"] = p.expand(call.block_mask, (*heads, *blocks))
    if call.mask is not None or call.bias is not None:
        for name, x in {"mask": call.mask, **_biases(p, call)}.items():
            if x is not None:
                arrays[name] = p.expand(x, (*heads, sizes.queries, sizes.keys))
    for name, x in (("slopes", call.alibi_slopes), ("sinks", call.sinks)):
        if x is not None:
            by_head = p.reshape(p.cast(x, "float32"), (*x.shape, 1, 1))
            arrays[name] = p.expand(by_head, (*heads, 1, 1))
    return arrays


def _biases(p: MlxPrimitives, call: AttentionCall) -> dict[str, mx.array | None]:
    """One in q's dtype and one in float32, so that the usual ones are read as they are."""
    own = wide = None
    for bias in (x for x in (call.bias, call.extra_bias) if x is not None):
        if own is None and bias.dtype == call.q.dtype:
            own = bias
        else:
            widened = p.cast(bias, "float32")
            wide = widened if wide is None else p.add(wide, widened)
    return {"own_bias": own, "wide_bias": wide}


def _bindable(p: MlxPrimitives, x: mx.array) -> mx.array:
    """A small array of rank 4 has an axis of size 1, along which it can seem larger."""
    if x.size >= DEVICE_ELEMENTS:
        return x
    if x.size == 0:
        return unread(x.dtype)
    axis = x.shape.index(1)
    return p.expand(x, (*x.shape[:axis], DEVICE_ELEMENTS, *x.shape[axis + 1 :]))


def _uploaded(*tables: NDArray[Any]) -> mx.array:
    flat = [table.ravel() for table in tables]
    return from_host(np.concatenate([*flat, np.zeros(DEVICE_ELEMENTS, np.int32)], dtype=np.int32))


@functools.lru_cache(maxsize=256)
def _settings(
    scale: float,
    softcap: float | None,
    given: int,
    page_size: int,
    is_pool: bool,
    block_size: Pair | None,
    dropout_p: float,
    seed: int | None,
) -> tuple[HostInts, mx.array]:
    floats = np.array([scale, softcap or 0, dropout.kept_scale(dropout_p)], np.float32)
    scale_bits, softcap_bits, kept_bits = floats.view(np.int32).tolist()
    given |= 0 if seed is None else GIVEN["dropout"]
    settings = Settings(
        scale_bits, softcap_bits, given, page_size, is_pool, *(block_size or (1, 1)),
        dropout.threshold(dropout_p), kept_bits, *dropout.counters(seed or 0),
    )  # fmt: skip
    host = np.array(settings, np.int64)
    return host, _uploaded(host)
