"""The attention kernels: `decode` for a few rows, and `flash` for any number.

In a packed call, `flash` hands the sequences that have few rows to the decode shader.
"""

from functools import partial

import numpy as np

from ....backend_api.calls import AttentionCall
from ....backend_api.plan import plan_of
from ..device.array import Array
from ..layers.elementwise import with_rows_in_reach
from . import packed, padded
from .problem import DECODE_HEAD_DIM, DECODE_ROWS, FLASH_HEAD_DIM, Problem
from .sequences import sequences_of, widest_line

FEATURES = (
    "causal", "window", "mask", "bias", "extra_bias", "alibi_slopes", "softcap", "sinks",
    "q_offset", "q_lengths", "kv_lengths", "pages", "return_lse", "codes", "key_positions",
    "cu_seqlens_q", "cu_seqlens_k", "block_table",
)  # fmt: skip

LONGEST = 2**28
"""Of queries, keys and the span of their positions, so that differences fit int32."""

_OPERANDS = 12


def declines(call: AttentionCall, is_decode: bool) -> str | None:
    sizes, device, bounds = call.sizes, call.q.device, call.cu_seqlens_q
    if is_decode:
        queries = sizes.queries if bounds is None else (bounds[1:] - bounds[:-1]).max(initial=0)
        if (rows := sizes.q_heads // sizes.kv_heads * queries) > DECODE_ROWS:
            return f"takes up to {DECODE_ROWS} queries for each KV head, not {rows}"
    widest = DECODE_HEAD_DIM if is_decode else min(FLASH_HEAD_DIM, device.limits.binding // 512)
    if sizes.head_dim > widest:
        return f"takes head sizes up to {widest}, not {sizes.head_dim}"
    positions = call.key_positions
    span = 0 if positions is None or not positions.size else np.ptp(positions)
    if max(sizes.queries, sizes.keys, span) > LONGEST:
        return f"takes up to {LONGEST} queries, keys and positions"
    if not device.limits.binds(4 * widest_line(call)):
        return "a row's page table and positions don't fit one binding"
    if device.max_operands < _OPERANDS:
        return f"needs {_OPERANDS} storage buffers, and the device has {device.max_operands}"
    return None


def attention(call: AttentionCall, is_decode: bool) -> tuple[Array, Array | None]:
    device, sizes, codes = call.q.device, call.sizes, call.codes
    rows = sizes.batch, sizes.q_heads, sizes.queries
    out = device.empty((*rows, sizes.value_dim), call.dtype)
    lse = device.empty(rows, "float32") if call.return_lse else None
    if 0 in rows:
        return out, lse
    q, k, v = map(with_rows_in_reach, (call.q, call.k, call.v))
    k_scales, v_scales = codes.scales if codes else (None, None)
    operands = {
        "out": out, "lse": lse, "q": q, "k": k, "v": v, "k_scales": k_scales, "v_scales": v_scales,
        "mask": call.mask, "bias": call.bias, "extra_bias": call.extra_bias,
        "slopes": call.alibi_slopes, "sinks": call.sinks,
    }  # fmt: skip
    layouts = [(name, x.layout) for name, x in operands.items() if x is not None]
    plan = plan_of(call)
    sequences = plan.derived(device, partial(sequences_of, device))
    operands["sequences"] = sequences.table
    page_size = call.pages.size if call.pages else 0
    problem = Problem(
        device.limits,
        is_decode,
        device.has_teams,
        plan.is_packed,
        sequences.sizes,
        (*layouts, ("sequences", sequences.layout)),
        codes.codec if codes else None,
        float(call.scale),
        float(call.softcap or 0),
        page_size if call.block_table is None else k.shape[2],
        sequences.positions,
    )
    if plan.is_packed:
        packed.run(device, plan, problem, operands)
    else:
        padded.program(problem).run(device, operands)
    return out, lse
