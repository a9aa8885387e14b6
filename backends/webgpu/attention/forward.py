"""The attention kernels: `decode` for a few rows, and `flash` for any number.

In a packed call, `flash` hands the sequences that have few rows to the decode shader.
"""

from collections.abc import Hashable
from operator import attrgetter
from typing import Any

import numpy as np

from ....backend_api import dropout
from ....backend_api.calls import AttentionCall
from ....backend_api.plan import AttentionPlan, plan_of
from ..device.array import Array, Owner, Table, layout_of
from ..dispatch.pieces import ceil_div
from ..layers.elementwise import with_rows_in_reach
from . import centers, packed, padded
from .builder import Pass
from .problem import DECODE_HEAD_DIM, DECODE_ROWS, FLASH_HEAD_DIM, Problem, has_room_for_a_tile
from .sequences import Sequences, sequences_of, widest_line

FEATURES = (
    "causal", "window", "mask", "bias", "extra_bias", "alibi_slopes", "softcap", "sinks",
    "q_offset", "q_lengths", "kv_lengths", "pages", "return_lse", "codes", "key_positions",
    "cu_seqlens_q", "cu_seqlens_k", "block_table", "key_range", "block_mask", "block_size",
    "dropout_p", "seed", "key_centers",
)  # fmt: skip

LONGEST = 2**28
"""Of queries, keys and the span of their positions, so that differences fit int32."""

_MOST_LAUNCHES = 256
_arrays_of = attrgetter("mask", "extra_bias", "bias", "alibi_slopes", "sinks", "block_mask")
_NO_ARRAYS = (None,) * 6
_settings_of = attrgetter("scale", "softcap", "return_lse", "block_size", "dropout_p")
_OPTION_OPERANDS = "lines_or_mask", "bias", "slopes", "block_mask", "ranges"

Launch = list[tuple[Pass, dict[str, Any]]]
"""A call's programs, each with the operands that every layer gives it."""


class _Planned:
    """What all the calls with one plan share on one device."""

    def __init__(self, device: Owner, plan: AttentionPlan) -> None:
        self.flash_refusal = _refusal(device, plan, FLASH_HEAD_DIM)
        self.decode_refusal = _too_many_rows(plan) or _refusal(device, plan, DECODE_HEAD_DIM)
        self.owned_queries = int(plan.queries.sum()) if plan.is_packed else plan.sizes.queries
        self.sequences: Sequences | None = None
        self.launches: dict[Hashable, Launch] = {}


def _planned(device: Owner, plan: AttentionPlan) -> _Planned:
    return plan.derived((device, device.limits), lambda plan: _Planned(device, plan))


def _too_many_rows(plan: AttentionPlan) -> str | None:
    sizes = plan.sizes
    queries = plan.queries.max(initial=0) if plan.is_packed else sizes.queries
    if (rows := sizes.q_heads // sizes.kv_heads * queries) > DECODE_ROWS:
        return f"takes up to {DECODE_ROWS} queries for each KV head, not {rows}"
    return None


def _refusal(device: Owner, plan: AttentionPlan, widest: int) -> str | None:
    sizes, positions = plan.sizes, plan.key_positions
    if sizes.head_dim > widest:
        return f"takes head sizes up to {widest}, not {sizes.head_dim}"
    span = 0 if positions is None or not positions.size else np.ptp(positions)
    if max(sizes.queries, sizes.keys, span) > LONGEST:
        return f"takes up to {LONGEST} queries, keys and positions"
    if not device.limits.binds(4 * widest_line(plan)):
        return "a row's page table and positions don't fit one binding"
    if not has_room_for_a_tile(device.limits, sizes, 0):
        return "a tile of rows doesn't fit one binding"
    return None


def _key_blocks(call: AttentionCall) -> int:
    return ceil_div(call.sizes.keys, call.block_size[1]) if call.block_size else 0


def declines(is_decode: bool, call: AttentionCall) -> str | None:
    device = call.q.device
    planned = _planned(device, plan_of(call))
    refusal = planned.decode_refusal if is_decode else planned.flash_refusal
    if call.key_centers and not refusal:
        refusal = centers.declines(call.key_centers)
    if refusal or call.block_mask is None:
        return refusal
    one_head = call.block_mask.layout.sliced(0, range(1)).sliced(1, range(1))
    is_bound = device.limits.binds(one_head.reach)
    if is_bound and has_room_for_a_tile(device.limits, call.sizes, _key_blocks(call)):
        return None
    return "one head's block mask doesn't fit one binding"


def _problem(
    call: AttentionCall, is_decode: bool, sequences: Sequences, operands: dict[str, Any]
) -> Problem:
    device, sizes, k, v = call.q.device, sequences.sizes, operands["k"], operands["v"]
    arrays = {**operands, "ranges": sequences.ranges}
    layouts = {name: x.layout for name, x in arrays.items() if type(x) is Array}
    page_size = call.pages.size if call.pages else 0
    if page_size and "bias" not in layouts and "lines_or_mask" not in layouts:
        # So that a growing cache finds the same program until it takes another page.
        sizes = sizes._replace(keys=ceil_div(sizes.keys, page_size) * page_size)
    is_aligned = k.layout.has_aligned_quads and v.layout.has_aligned_quads
    has_options = any(name in layouts for name in _OPTION_OPERANDS)
    has_options |= bool(call.softcap or call.dropout_p or sequences.positions)
    return Problem(
        device.limits,
        is_decode,
        device.has_teams,
        call.cu_seqlens_q is not None,
        sizes,
        (*layouts.items(), ("sequences", sequences.layout)),
        call.codes.codec if call.codes else None,
        call.key_centers is not None,
        float(call.scale),
        float(call.softcap or 0),
        page_size if call.block_table is None else k.shape[2],
        sequences.positions,
        call.block_size or (0, 0),
        _key_blocks(call),
        float(call.dropout_p),
        is_aligned,
        has_options or not is_aligned,  # Odd layouts are slow anyway, so they share one shader.
    )


def _prepared(
    call: AttentionCall, is_decode: bool, plan: AttentionPlan, operands: dict[str, Any]
) -> Launch:
    device = call.q.device
    planned = _planned(device, plan)
    sequences = planned.sequences = planned.sequences or sequences_of(device, plan)
    problem = _problem(call, is_decode, sequences, operands)
    tables = {"sequences": sequences.table, "ranges": sequences.ranges}
    if not plan.is_packed:
        return [(padded.program(problem), tables)]
    programs = packed.programs(device, plan, problem)
    return [(program, {**tables, "lines_or_mask": lines}) for program, lines in programs]


def _counters(device: Owner, seed: int) -> Table:
    return device.table(np.array(dropout.counters(seed), np.uint32).view(np.int32))


def attention(is_decode: bool, call: AttentionCall) -> tuple[Array, Array | None]:
    """A model calls this in every layer, so all that it can is prepared once for each plan."""
    device, codes = call.q.device, call.codes
    batch, heads, _, queries, _, _, value_dim = call.sizes
    out = device.empty((batch, heads, queries, value_dim), call.dtype)
    lse = device.empty((batch, heads, queries), "float32") if call.return_lse else None
    if not (batch and heads and queries):
        return out, lse
    q, k, v = with_rows_in_reach(call.q), with_rows_in_reach(call.k), with_rows_in_reach(call.v)
    k_scales, v_scales = codes.scales if codes else (None, None)
    mask, extra_bias, bias, slopes, sinks, block_mask = arrays = _arrays_of(call)
    operands = {
        "out": out, "lse": lse, "q": q, "k": k, "v": v, "k_scales": k_scales, "v_scales": v_scales,
        "lines_or_mask": extra_bias if mask is None else mask, "bias": bias, "slopes": slopes,
        "sinks": sinks, "block_mask": block_mask,
        # In a table, so that a new seed needs no new program.
        "counters": None if call.seed is None else _counters(device, call.seed),
    }  # fmt: skip

    key: tuple[Hashable, ...] = (
        is_decode,
        device.has_teams,
        q.layout,
        k.layout,
        v.layout,
        _settings_of(call),
    )
    if codes:
        key += codes.codec, codes.scales[0].layout, codes.scales[1].layout, not call.key_centers
    if arrays != _NO_ARRAYS:
        key += tuple(map(layout_of, arrays))
    plan = plan_of(call)
    planned = _planned(device, plan)
    if (launch := planned.launches.get(key)) is None:
        if len(planned.launches) >= _MOST_LAUNCHES:
            planned.launches.clear()
        launch = planned.launches[key] = _prepared(call, is_decode, plan, operands)

    if call.key_centers:
        operands |= centers.operands_of(call.key_centers)
    for (program, scratch), tables in launch:
        operands |= tables
        operands["scratch"] = device.scratch(scratch)
        device.run(program, operands)
    if planned.owned_queries < queries:
        packed.fill_from(out, planned.owned_queries, 0)
        if lse is not None:
            packed.fill_from(lse, planned.owned_queries, -np.inf)
    return out, lse
