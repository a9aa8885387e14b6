"""The attention kernels: `decode` for a few rows, and `flash` for any number.

In a packed call, `flash` hands the sequences that have few rows to the decode shader.
"""

from operator import attrgetter
from typing import Any

import numpy as np

from ....backend_api import dropout
from ....backend_api.calls import AttentionCall
from ....backend_api.plan import AttentionPlan
from ..device.array import Array, Owner, Table, layout_of
from ..dispatch.layout import Layout
from ..dispatch.pieces import ceil_div
from ..layers.elementwise import with_rows_in_reach
from . import centers, listed, mods, packed, padded
from .builder import Pass
from .problem import (
    DECODE_HEAD_DIM,
    FLASH_HEAD_DIM,
    INVARIANT_KEYS,
    WIDE_HEAD_DIM,
    Problem,
    decode_rows,
    has_room_for_a_tile,
)
from .sequences import Sequences, sequences_of, widest_line

FEATURES = (
    "causal", "window", "mask", "bias", "extra_bias", "alibi_slopes", "softcap", "sinks",
    "q_offset", "q_lengths", "kv_lengths", "pages", "return_lse", "codes", "key_positions",
    "cu_seqlens_q", "cu_seqlens_k", "block_table", "key_range", "block_mask", "block_size",
    "dropout_p", "seed", "key_centers", "mods", "mod_origins", "return_max",
)  # fmt: skip
DECODE_FEATURES = *FEATURES, "key_indices", "invariant"

LONGEST = 2**28
"""Of queries, keys and the span of their positions, so that differences fit int32."""

_MOST_LAYOUTS = 128
"""A model's layers may each have their pages at another offset in one array."""
_OPERANDS = (
    ("q", "q"), ("k", "k"), ("v", "v"), ("lines_or_mask", "extra_bias"), ("lines_or_mask", "mask"),
    ("bias", "bias"), ("slopes", "alibi_slopes"), ("sinks", "sinks"), ("block_mask", "block_mask"),
)  # fmt: skip
_OPTION_OPERANDS = "lines_or_mask", "bias", "slopes", "block_mask", "ranges"

Launch = list[tuple[Pass, Array | None]]
"""A call's passes, each with the lines of its schedule if the call is packed."""


def _too_many_rows(plan: AttentionPlan) -> str | None:
    sizes = plan.sizes
    queries = plan.queries.max(initial=0) if plan.is_packed else sizes.queries
    if (rows := sizes.q_heads // sizes.kv_heads * queries) > (most := decode_rows(sizes.head_dim)):
        return f"takes up to {most} queries for each KV head, not {rows}"
    return None


def _too_wide_a_window(plan: AttentionPlan) -> str | None:
    """Behind a window, which key is the first follows the chunks, so runs can't count from it."""
    keys = plan.keys_in_sight(4) if plan.key_positions is None else plan.sizes.keys
    if plan.left is not None and keys > (most := INVARIANT_KEYS - 64):
        return f"is invariant in a window of up to {most} keys"
    return None


def refusal(device: Owner, plan: AttentionPlan, widest: int, blocks: int) -> str | None:
    sizes, positions = plan.sizes, plan.key_positions
    if sizes.head_dim > widest:
        return f"takes head sizes up to {widest}, not {sizes.head_dim}"
    span = 0 if positions is None or not positions.size else np.ptp(positions)
    if max(sizes.queries, sizes.keys, span) > LONGEST:
        return f"takes up to {LONGEST} queries, keys and positions"
    if not device.limits.binds(4 * widest_line(plan)):
        return "a row's page table and positions don't fit one binding"
    if not has_room_for_a_tile(device.limits, sizes, blocks):
        return "a tile of rows doesn't fit one binding"
    return None


def key_blocks(call: AttentionCall) -> int:
    return ceil_div(call.sizes.keys, call.block_size[1]) if call.block_size else 0


def fields_of(call: AttentionCall) -> dict[str, str]:
    """For each array that the call has: the shaders' name, and the record's."""
    return {name: field for name, field in _OPERANDS if getattr(call, field) is not None}


def counters_table(device: Owner, seed: int) -> Table:
    """Dropout's counters are in a table, so that a new seed needs no new program."""
    return device.table(np.array(dropout.counters(seed), np.uint32).view(np.int32))


def declines(call: AttentionCall) -> str | None:
    """For what may differ between the calls of one bound kernel."""
    if call.block_mask is not None:
        one_head = call.block_mask.layout.sliced(0, range(1)).sliced(1, range(1))
        if not call.q.device.limits.binds(one_head.reach):
            return "one head's block mask doesn't fit one binding"
    # The parameters, K, V, the sequences, scratch, the mask, the bias, and q in `decode`.
    buffers = 8 + 2 * bool(call.codes) + 2 * bool(call.key_centers) + (call.key_indices is not None)
    reason = centers.declines(call.key_centers) if call.key_centers else None
    return reason or mods.declines(call, buffers)


def bind(is_decode: bool, call: AttentionCall) -> "_Attention | str":
    device, plan = call.q.device, AttentionPlan(call)
    widest = WIDE_HEAD_DIM if is_decode else FLASH_HEAD_DIM
    reason = refusal(device, plan, DECODE_HEAD_DIM if call.invariant else widest, key_blocks(call))
    if is_decode and not reason:
        if (
            call.key_indices is not None
        ):  # Each query has its own tiles, so there may be any number.
            reason = listed.declines(call)
        else:
            reason = _too_wide_a_window(plan) if call.invariant else _too_many_rows(plan)
    return reason or _Attention(is_decode, call, plan)


class _Attention:
    """A bound kernel. It has the plan's tables, and a launch for each layout that it has met."""

    def __init__(self, is_decode: bool, call: AttentionCall, plan: AttentionPlan) -> None:
        self._device: Owner = call.q.device
        self._is_decode, self._sequences = is_decode, sequences_of(self._device, plan)
        self._packed_plan = plan if plan.is_packed else None
        batch, heads, _, queries, _, _, value_dim = call.sizes
        self._shape, self._lse_shape = (batch, heads, queries, value_dim), call.lse_shape
        self._mod_lines = mods.lines_of(plan) if call.mods else np.zeros(0, np.int32)
        self._owned_queries = int(plan.queries.sum()) if plan.is_packed else queries
        fields = fields_of(call)
        self._names, self._arrays_of = tuple(fields), attrgetter(*fields.values())
        self._launches: dict[tuple[Layout, ...], Launch] = {}

    def __call__(self, call: AttentionCall) -> tuple[Array, Array | None]:
        device, shape = self._device, self._shape
        operands: dict[str, Any] = dict(zip(self._names, self._arrays_of(call), strict=False))
        if call.codes:
            operands["k_scales"], operands["v_scales"] = call.codes.scales
        if call.key_indices is not None:
            operands["listed"] = listed.sorted_keys(call.key_indices, self._sequences.sizes.keys)
        out = operands["out"] = device.empty(shape, call.dtype)
        lse = None
        if call.return_lse:
            lse = operands["lse"] = device.empty(self._lse_shape, "float32")
        launch = self._launches.get(tuple(map(layout_of, operands.values())))
        if launch is None:
            launch = self._launch(call, operands)

        operands["sequences"], operands["ranges"] = self._sequences.table, self._sequences.ranges
        if call.seed is not None:
            operands["counters"] = counters_table(device, call.seed)
        if call.key_centers:
            operands |= centers.operands_of(call.key_centers)
        if call.mods:
            operands["mod_words"] = mods.words_of(device, call.mods, self._mod_lines)
        for (program, scratch), lines in launch:
            if lines is not None:
                operands["lines_or_mask"] = lines
            operands["scratch"] = device.scratch(scratch)
            device.run(program, operands)
        if self._owned_queries < shape[2]:
            packed.fill_from(out, self._owned_queries, 0)
            if lse is not None:
                packed.fill_from(lse, self._owned_queries, -np.inf)
        return out, lse

    def _launch(self, call: AttentionCall, operands: dict[str, Array]) -> Launch:
        """It also replaces the operands that the shaders can't read in place."""
        if 0 in self._shape[:3]:
            return []
        operands.update({name: with_rows_in_reach(operands[name]) for name in "qkv"})
        problem = problem_of(call, self._is_decode, self._sequences, operands)
        launch: Launch = (
            [(padded.pass_of(problem), None)]
            if self._packed_plan is None
            else [*packed.passes(self._device, self._packed_plan, problem)]
        )
        if len(self._launches) >= _MOST_LAYOUTS:
            self._launches.clear()
        self._launches[tuple(map(layout_of, operands.values()))] = launch
        return launch


def problem_of(
    call: AttentionCall, is_decode: bool, sequences: Sequences, operands: dict[str, Any]
) -> Problem:
    device, sizes, k, v = call.q.device, sequences.sizes, operands["k"], operands["v"]
    arrays = {**operands, "ranges": sequences.ranges}
    layouts = {name: x.layout for name, x in arrays.items() if x is not None}
    page_size = call.pages.size if call.pages else 0
    if "listed" in layouts:
        sizes = sizes._replace(keys=layouts["listed"].shape[3])
    elif page_size and "bias" not in layouts and "lines_or_mask" not in layouts:
        # So that a growing cache finds the same program until it takes another page.
        sizes = sizes._replace(keys=ceil_div(sizes.keys, page_size) * page_size)
    is_aligned = k.layout.has_aligned_quads and v.layout.has_aligned_quads
    has_options = any(name in layouts for name in _OPTION_OPERANDS)
    has_options |= bool(call.softcap or call.dropout_p or sequences.positions or call.invariant)
    has_options |= call.mods is not None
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
        key_blocks(call),
        "listed" in layouts,
        float(call.dropout_p),
        is_aligned,
        has_options or not is_aligned,  # Odd layouts are slow anyway, so they share one shader.
        call.invariant,
        call.invariant and (call.window or [None])[0] is not None and "listed" not in layouts,
        mods.source_of(call.mods.program) if call.mods else "",
        call.mods is not None and call.mods.program.shown is not None,
        call.return_max,
    )
