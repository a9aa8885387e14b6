"""Attention with an online softmax, for prefill, decode, pages, codes and FP8 alike."""

import triton
import triton.language as tl

from . import records
from .records import SIZES, Bounds, Scales, Task, Terms, View
from .scores import INF, LOG2_E, block_scores, block_stays, per_head, safe_max, with_sink
from .sparse import key_stretch, next_tile, stretch_count, visible_span
from .tiles import (
    Block,
    Span,
    copy_in,
    entries,
    load_rows,
    load_slots,
    load_tokens,
    own_task,
    page_slots,
    part_of,
    query_block,
    store_rows,
    tile_count,
)

FP8_HEADROOM = tl.constexpr(8)
"""Weights reach 2**8 and not 1 before they are rounded to FP8, so that small ones survive."""
FP8_GAIN = tl.constexpr(2.0**FP8_HEADROOM.value)
PART_TAIL = tl.constexpr(records.PART_TAIL)
MOST_FUSED_EXPONENT = tl.constexpr(2.0**12)
"""Below this, rounding a row's maximum exponent changes its weights by under 1 in 10,000."""


@triton.jit
def _as_floats(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Exact: every code is a float16 and a bfloat16."""
    if tile.dtype == tl.uint8:  # FP8 before sm_89. Its bits are those of a float16 256 times less.
        bits = tile.to(tl.uint16)
        bits = (bits & 0x80) << 8 | (bits & 0x7F) << 7
        tile = bits.to(tl.float16, bitcast=True) * 256
    elif tile.dtype.is_fp8() and dtype.is_bf16():  # The direct conversion is four times slower.
        tile = tile.to(tl.float16).to(tl.float32)
    return tile.to(dtype)


@triton.jit
def _token_scales(x: View, block: Block, slots: tl.tensor, inside: tl.tensor) -> tl.tensor:
    pointers = entries(x, block.batch, block.kv_head, slots)
    scales = tl.load(pointers) if inside is None else tl.load(pointers, inside, 0.0)
    return scales[None, :]


@triton.jit
def _softmax_step(
    scores: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    unit: tl.tensor,
    P: tl.constexpr,
    FUSED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The weights `exp2(score * unit)`, the factor for earlier sums, and the new max and sum.

    With FUSED, subtracting and multiplying are one step, and a huge score doesn't cancel itself.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    base = safe_max(new_max)
    if FUSED:
        offset = -base * unit
        if P.fp8:
            offset += FP8_HEADROOM
        exponents = tl.fma(scores, unit[:, None], offset[:, None])
    else:
        exponents = (scores - base[:, None]) * unit[:, None]
        if P.fp8:
            exponents += FP8_HEADROOM
    weights = tl.exp2(exponents)
    shrink = tl.exp2((row_max - base) * unit)
    return weights, shrink[:, None], new_max, row_sum * shrink + tl.sum(weights, 1)


@triton.jit
def _attend_overlapped(
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    q: tl.tensor,
    k: View,
    v: View,
    unit: tl.tensor,
    block: Block,
    span: Span,
    P: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`_attend` for the inner tiles of a plain call, whose K and V come by TMA.

    A tile's QK is issued before the last tile's PV, which then runs during this tile's softmax.
    """
    batch, head, count = block.batch, block.kv_head, tile_count(span, False)
    if count > 0:
        start = span.inner * P.keys
        keys = load_tokens(k, batch, head, start, None, P.keys, P.dim, P.width, True)
        scores = tl.dot(q, tl.trans(keys))
        weights, shrink, row_max, row_sum = _softmax_step(scores, row_max, row_sum, unit, P, True)
        for tile in range(span.inner + 1, span.inner + count):
            keys = load_tokens(k, batch, head, tile * P.keys, None, P.keys, P.dim, P.width, True)
            scores = tl.dot(q, tl.trans(keys))
            values = load_tokens(
                v, batch, head, (tile - 1) * P.keys, None, P.keys, P.value_dim, P.value_width, True
            )
            acc = tl.dot(weights.to(q.dtype), values, acc * shrink)
            weights, shrink, row_max, row_sum = _softmax_step(
                scores, row_max, row_sum, unit, P, True
            )
        start += (count - 1) * P.keys
        values = load_tokens(v, batch, head, start, None, P.keys, P.value_dim, P.value_width, True)
        acc = tl.dot(weights.to(q.dtype), values, acc * shrink)
    return acc, row_max, row_sum


@triton.jit
def _attend(
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    q: tl.tensor,
    k: View,
    v: View,
    scales: Scales,
    q_scale: tl.tensor,
    shift: tl.tensor,
    unit: tl.tensor,
    terms: Terms,
    block: Block,
    span: Span,
    word: tl.tensor,
    P: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take in the span's edges, or else its other tiles."""
    batch, head = block.batch, block.kv_head
    for step in range(tile_count(span, EDGE)):
        tile, word = next_tile(span, step, word, P, EDGE)
        start = tile * P.keys
        key = start + tl.arange(0, P.keys)
        inside = key < block.bounds.keys if EDGE and not P.fp8 else None  # FP8's codes are padded.

        if P.page_size:
            page, slot = page_slots(terms, block, key, P)
            slots = page * P.page_size + slot
            keys = load_slots(k, block, page, slot, inside, P.dim, P.width, P)
        else:
            slots = key
            start += block.first_key
            keys = load_tokens(k, batch, head, start, inside, P.keys, P.dim, P.width, P.tma)
        products = tl.dot(q, tl.trans(_as_floats(keys, q.dtype)), input_precision=P.precision)
        if scales.k is not None:
            products *= _token_scales(scales.k, block, slots, inside)
        if shift is not None:
            products += shift[:, None]
        if P.fp8 and not P.defers_scale:
            products *= q_scale[:, None]
        scores, _ = block_scores(products, terms, block, tile, P, EDGE)

        weights, shrink, row_max, row_sum = _softmax_step(
            scores, row_max, row_sum, unit, P, not EDGE and not P.sparse
        )
        if terms.dropout is not None:
            weights = tl.where(block_stays(terms, block, key), weights, 0.0)

        if P.page_size:
            values = load_slots(v, block, page, slot, inside, P.value_dim, P.value_width, P)
        elif P.fp8 and P.tma:  # The tensor cores take FP8's V only with its tokens adjacent.
            values = tl.trans(copy_in(v, batch, head, 0, start).reshape(P.value_width, P.keys))
        else:
            values = load_tokens(
                v, batch, head, start, inside, P.keys, P.value_dim, P.value_width, P.tma
            )
        values = _as_floats(values, q.dtype)
        if P.page_size and scales.v is not None:
            weights *= _token_scales(scales.v, block, slots, inside)
        if P.fp8:
            # FP8's sums keep only about 14 bits, so each must cover only one tile. Triton would
            # fold a plain addition into the product.
            acc = tl.fma(acc, shrink, tl.dot(weights.to(q.dtype), values))
        elif scales.v is not None and q.dtype == tl.float16:  # Scales outrange float16.
            top = tl.maximum(tl.max(weights, 1), 1e-30)[:, None]
            acc = acc * shrink + tl.dot((weights / top).to(q.dtype), values) * top
        else:
            acc = tl.dot(weights.to(q.dtype), values, acc * shrink, input_precision=P.precision)
    return acc, row_max, row_sum


@triton.jit
def _is_sound(acc: tl.tensor, exponent: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """Whether fused exponents did no harm. What an earlier huge maximum spoilt is now 0 or NaN."""
    is_finite = tl.abs(tl.sum(acc, 1) + row_sum) < INF
    return tl.min((is_finite & (tl.abs(exponent) < MOST_FUSED_EXPONENT)).to(tl.int32), 0) > 0


@triton.jit
def _share(span: Span, task: Task) -> Span:
    """This program's part of the tiles, when the keys are split."""
    each = tl.cdiv(span.end - span.begin, task.splits)
    begin = span.begin + task.split * each
    return part_of(span, begin, begin + each)


@triton.jit
def _store(
    out: tl.tensor,
    lse: tl.tensor,
    block: Block,
    result: tl.tensor,
    row_lse: tl.tensor,
    P: tl.constexpr,
) -> None:
    tl.store(lse + block.index, row_lse, block.exists)
    store_rows(out, block.index, block.exists, result, P.value_dim)


@triton.jit
def _store_parts(
    parts: tl.tensor,
    index: tl.tensor,
    exists: tl.tensor,
    result: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    P: tl.constexpr,
) -> None:
    part = parts + index.to(tl.int64) * (P.value_dim + PART_TAIL)
    column = tl.arange(0, P.value_width)[None, :]
    tl.store(part[:, None] + column, result, exists[:, None] & (column < P.value_dim))
    tl.store(part + P.value_dim, row_max, exists)
    tl.store(part + (P.value_dim + 1), row_sum, exists)


@triton.jit(do_not_specialize=SIZES)
def forward(
    q: View,
    k: View,
    v: View,
    scales: Scales,
    out: tl.tensor,
    lse: tl.tensor,
    parts: tl.tensor,
    terms: Terms,
    kv_heads: tl.tensor,
    blocks: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    origin: tl.tensor,
    P: tl.constexpr,
) -> None:
    """One program a block of rows. Writes `out` `[B, Hq, L, Dv]` and `lse` `[B, Hq, L]`.

    A sequence whose keys are split writes `parts` instead. They lie `[B, Hq, L, splits]`, or
    `[queries, Hq, splits]` for each packed sequence.
    """
    block = query_block(terms, kv_heads, blocks, Bounds(queries, keys, low, high, origin), P)
    whole = visible_span(terms, block, P)
    task = own_task(terms, kv_heads, blocks, True)
    if parts is not None:
        whole = _share(whole, task)

    q_tile = load_rows(q, block, P.dim, P.width)
    deferred = tl.full([P.rows], terms.deferred, tl.float32)
    q_scale = None
    if P.fp8:
        q_scale = tl.load(entries(scales.q, block.batch, block.head, block.query), block.live, 1.0)
        if P.defers_scale:
            deferred *= q_scale
    unit = deferred * LOG2_E
    shift = None
    if scales.center is not None:
        column = tl.arange(0, P.width)
        center = tl.load(scales.center + block.kv_head * P.dim + column, column < P.dim, 0.0)
        shift = tl.sum(q_tile.to(tl.float32) * center[None, :], 1)

    acc = tl.full([P.rows, P.value_width], 0, tl.float32)
    row_max = tl.full([P.rows], -INF, tl.float32)
    row_sum = tl.full([P.rows], 0, tl.float32)
    for nth in range(stretch_count(whole, P)):
        span, inners, edges = key_stretch(whole, nth, terms, block, P)
        if not P.all_edges:
            if P.overlaps:
                acc, row_max, row_sum = _attend_overlapped(
                    acc, row_max, row_sum, q_tile, k, v, unit, block, span, P
                )
            else:
                acc, row_max, row_sum = _attend(
                    acc, row_max, row_sum, q_tile, k, v, scales, q_scale, shift, unit,
                    terms, block, span, inners, P, False,
                )  # fmt: skip
            if not P.sparse:  # After huge scores, start again and take every tile as an edge.
                is_sound = _is_sound(acc, safe_max(row_max) * unit, row_sum)
                inner_end = tl.where(is_sound, span.inner_end, span.inner)
                span = Span(span.begin, span.inner, inner_end, span.end)
                acc, row_sum = tl.where(is_sound, acc, 0.0), tl.where(is_sound, row_sum, 0.0)
                row_max = tl.where(is_sound, row_max, -INF)
        acc, row_max, row_sum = _attend(
            acc, row_max, row_sum, q_tile, k, v, scales, q_scale, shift, unit,
            terms, block, span, edges, P, True,
        )  # fmt: skip
    row_max *= deferred

    if P.fp8:
        channels = scales.v.data + block.batch * scales.v.batch + block.kv_head * scales.v.head
        acc *= tl.load(channels + tl.arange(0, P.value_width))[None, :] / FP8_GAIN
        row_sum /= FP8_GAIN
    is_empty = (row_sum == 0) | ~block.live
    kept = 1.0
    if terms.sinks is not None:
        sink = per_head(terms.sinks, block.batch, block.head)
        sink = tl.where(task.split == 0, sink, -INF)
        row_max, row_sum, kept, _sunk = with_sink(row_max, row_sum, sink)
        is_empty &= row_sum == row_sum  # A NaN sink spoils even a row with no key.
    if terms.dropout is not None:
        kept *= terms.dropout.gain
    result = tl.where((is_empty | ~block.live)[:, None], 0.0, acc * (kept / row_sum)[:, None])
    row_max, row_sum = tl.where(block.live, row_max, -INF), tl.where(block.live, row_sum, 0.0)

    if parts is None:
        _store(out, lse, block, result, row_max + tl.log(row_sum), P)
    elif terms.tasks is None:
        index = block.index * task.splits + task.split
        _store_parts(parts, index, block.exists, result, row_max, row_sum, P)
    elif task.splits == 1:  # Known only now, so one kernel serves every mix of lengths.
        _store(out, lse, block, result, row_max + tl.log(row_sum), P)
    else:
        row = block.query * (kv_heads * P.group) + block.head
        index = task.first_part + row * task.splits + task.split
        _store_parts(parts, index, block.exists, result, row_max, row_sum, P)


@triton.jit(do_not_specialize=["splits", "heads", "queries"])
def merge_splits(
    parts: tl.tensor,
    merges: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    MOST: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program a row. Of packed queries, `merges` lists the token, first part and splits."""
    row = tl.program_id(0).to(tl.int64)
    if merges is None:
        first = row * splits
    else:
        line, head = merges + row // heads * 3, row % heads
        splits = tl.load(line + 2)
        row, first = head * queries + tl.load(line), tl.load(line + 1) + head * splits
    split, column = tl.arange(0, MOST), tl.arange(0, WIDTH)
    part, exists = parts + (first + split) * (DIM + PART_TAIL), split < splits
    row_max = tl.load(part + DIM, exists, -INF)
    top = tl.max(row_max, 0)
    weights = tl.load(part + (DIM + 1), exists, 0.0) * tl.exp(row_max - safe_max(top))
    row_sum = tl.sum(weights, 0)
    tile = tl.load(part[:, None] + column[None, :], exists[:, None] & (column < DIM)[None, :], 0.0)
    result = tl.where(row_sum == 0, 0.0, tl.sum(tile * weights[:, None], 0) / row_sum)
    tl.store(out + row * DIM + column, result, column < DIM)
    tl.store(lse + row, top + tl.log(row_sum))
