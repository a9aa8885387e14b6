"""A call's arrays and settings, as the inputs that both attention kernels bind."""

import functools
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ....backend_api import dropout
from ....backend_api.calls import AttentionCall
from ....backend_api.plan import AttentionPlan
from ..primitives import MlxPrimitives, from_host
from ..programs import DEVICE_ELEMENTS
from . import mods

ARRAYS = (
    "q", "k", "v", "k_scales", "v_scales", "centers", "mask", "blocks", "own_bias", "wide_bias",
    "slopes", "sinks",
)  # fmt: skip
NAMES = *ARRAYS, "settings", "tables"
"""Of what `Inputs.of` gives. `Arrays` in common.metal has their shapes."""

_PLACES = {name: index for index, name in enumerate(ARRAYS)}
_PLACES["indices"] = _PLACES["wide_bias"]  # Metal has no buffer to spare.
_PAST_EVERY_KEY = 2**31 - 1

GIVEN = {
    "mask": 1, "own_bias": 2, "wide_bias": 4, "slopes": 8, "sinks": 16, "k_scales": 32,
    "v_scales": 32, "positions": 64, "ranges": 128, "blocks": 256, "centers": 512, "dropout": 1024,
    "indices": 2048,
}  # fmt: skip
"""The GIVEN_ bits of plan.metal."""

_SPARE = np.zeros(DEVICE_ELEMENTS, np.int32)


class Settings(NamedTuple):
    """The SETTING_ entries of plan.metal."""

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
    listed_keys: int  # K of `key_indices`
    mods_at: int = 0


class Inputs:
    """For calls that differ from `like` only in their arrays, their seed, their centers and their
    mods' numbers.
    """

    def __init__(self, p: MlxPrimitives, plan: AttentionPlan, like: AttentionCall) -> None:
        optional, (tables, given) = _optional_arrays(p, like), _tables(plan)
        for name in optional:
            given |= GIVEN[name]
        self._p, self._settings = p, _settings(like, given)
        self._rest = [*_absent(like.q.dtype), _uploaded(self._settings), _uploaded(*tables)]
        is_small = min(like.q.size, like.k.size, like.v.size) < DEVICE_ELEMENTS
        self._are_plain = not (optional or is_small or like.seed is not None or like.mods)
        self._mod_lines = mods.lines_of(plan) if like.mods else _SPARE
        self.mod_source = mods.source_of(like.mods.program if like.mods else None)

    def of(self, call: AttentionCall) -> list[mx.array]:
        inputs = [call.q, call.k, call.v, *self._rest]
        if self._are_plain:
            return inputs
        named = {"q": call.q, "k": call.k, "v": call.v, **_optional_arrays(self._p, call)}
        for name, x in named.items():
            inputs[_PLACES[name]] = bindable(self._p, x)
        if call.seed is not None or call.key_centers or call.mods:
            row_counter, key_counter = dropout.counters(call.seed or 0)
            settings = self._settings._replace(row_counter=row_counter, key_counter=key_counter)
            # The centers' tables and the mods' words follow, since Metal has no buffer to spare.
            centers = call.key_centers
            tables = (centers.bounds, centers.first_keys) if centers else ()
            size = sum(map(len, (settings, *tables, _SPARE)))
            words = mods.words_of(self._p, call.mods, self._mod_lines) if call.mods else []
            first = _uploaded(settings._replace(mods_at=size), *tables)
            inputs[len(ARRAYS)] = self._p.concat([first, *words], 0) if words else first
        return inputs


def _tables(plan: AttentionPlan) -> tuple[list[NDArray[Any]], int]:
    """A plan's pages, positions and key ranges, and the GIVEN_ bits for those."""
    tables: list[NDArray[Any]] = [] if plan.page_table is None else [plan.page_table]
    given = 0
    if (positions := plan.key_positions) is not None:
        tables.append(positions - positions[:, :1])
        given |= GIVEN["positions"]
    if plan.key_range is not None:
        tables.append(plan.key_range.transpose(1, 2, 0))
        given |= GIVEN["ranges"]
    return tables, given


def _settings(call: AttentionCall, given: int) -> Settings:
    """Dropout's counters are left at 0."""
    pages, kept_scale = call.pages, dropout.kept_scale(call.dropout_p)
    page_size = pages.size if pages else 0 if call.block_table is None else call.k.shape[2]
    floats = np.array([call.scale, call.softcap or 0, kept_scale], np.float32)
    scale_bits, softcap_bits, kept_bits = floats.view(np.int32).tolist()
    given |= 0 if call.seed is None else GIVEN["dropout"]
    return Settings(
        scale_bits, softcap_bits, given, page_size, pages is not None,
        *(call.block_size or (1, 1)), dropout.threshold(call.dropout_p), kept_bits, 0, 0,
        listed_keys(call) or 0,
    )  # fmt: skip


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
    if call.key_indices is not None:
        arrays["indices"] = _sorted_indices(p, call)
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


def listed_keys(call: AttentionCall) -> int | None:
    return None if call.key_indices is None else int(call.key_indices.shape[3])


def has_wide_bias(call: AttentionCall) -> bool:
    return call.extra_bias is not None or (
        call.bias is not None and call.bias.dtype != call.q.dtype
    )


def _sorted_indices(p: MlxPrimitives, call: AttentionCall) -> mx.array:
    """Sorting puts repeats side by side. The int32 are typed as the float32 that they replace."""
    x, sizes = call.key_indices, call.sizes
    if x.size == 0:
        return unread(mx.float32)
    with mx.stream(p.device):
        if x.dtype != mx.int32:
            x = mx.clip(x, -1, _PAST_EVERY_KEY).astype(mx.int32)
        x = mx.sort(p.fitting(x), 3).view(mx.float32)
    return p.expand(x, (sizes.batch, sizes.kv_heads, sizes.queries, x.shape[3]))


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


def bindable(p: MlxPrimitives, x: mx.array) -> mx.array:
    """A small array of rank 4 has an axis of size 1, along which it can seem larger."""
    if x.size >= DEVICE_ELEMENTS:
        return x
    if x.size == 0:
        return unread(x.dtype)
    axis = x.shape.index(1)
    return p.expand(x, (*x.shape[:axis], DEVICE_ELEMENTS, *x.shape[axis + 1 :]))


def _uploaded(*tables: ArrayLike) -> mx.array:
    """One after another, as int32. Dropout's counters keep their low 32 bits."""
    return from_host(np.concatenate([*tables, _SPARE], None, dtype=np.int32))
