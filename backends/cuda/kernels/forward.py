"""Attention with an online softmax, for prefill, decode, pages, codes and FP8 alike."""

import triton
import triton.language as tl

from . import records
from .centers import with_centers
from .hidden import defused, hides_keys, in_all_rows, is_finite, spoilt
from .records import Scales, Sizes, Task, Terms, View
from .scores import INF, LOG2_E, block_scores, block_stays, per_head, safe_max, with_sink
from .sparse import key_stretch, next_tile, stretch_count, visible_span
from .tiles import (
    TASK_FIELDS,
    Block,
    Span,
    as_edges,
    copy_in,
    entries,
    is_given,
    is_packed,
    listed_keys,
    load_columns,
    load_rows,
    load_slots,
    load_tokens,
    own_task,
    page_slots,
    part_of,
    query_block,
    quotient,
    revealed_sizes,
    store_rows,
    tile_count,
    within,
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
    dim, value_dim = block.sizes.dim, block.sizes.value_dim
    if count > 0:
        start = span.inner * P.keys
        keys = load_tokens(k, batch, head, start, None, P.keys, dim, P.width, True)
        scores = tl.dot(q, tl.trans(keys))
        weights, shrink, row_max, row_sum = _softmax_step(scores, row_max, row_sum, unit, P, True)
        for tile in range(span.inner + 1, span.inner + count):
            keys = load_tokens(k, batch, head, tile * P.keys, None, P.keys, dim, P.width, True)
            scores = tl.dot(q, tl.trans(keys))
            values = load_tokens(
                v, batch, head, (tile - 1) * P.keys, None, P.keys, value_dim, P.value_width, True
            )
            acc = tl.dot(weights.to(q.dtype), values, acc * shrink)
            weights, shrink, row_max, row_sum = _softmax_step(
                scores, row_max, row_sum, unit, P, True
            )
        start += (count - 1) * P.keys
        values = load_tokens(v, batch, head, start, None, P.keys, value_dim, P.value_width, True)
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
    q_tail: tl.tensor,
    unit: tl.tensor,
    terms: Terms,
    block: Block,
    span: Span,
    word: tl.tensor,
    P: tl.constexpr,
    EDGE: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take in the span's edges, or else its other tiles. CAREFUL keeps a hidden key's V out."""
    batch, head, bounds = block.batch, block.kv_head, block.bounds
    dim, value_dim = block.sizes.dim, block.sizes.value_dim
    # Every row sees the whole of an inner tile, so its V can share a scale, which costs far less.
    shares_scale: tl.constexpr = P.fp8 and not EDGE
    source = scales.tile_codes if shares_scale else v
    gathers: tl.constexpr = P.paged or terms.indices is not None
    first = 0
    if P.paged and terms.positions is None:  # A server may have freed the pages behind a window.
        first = tl.maximum(quotient(block.start, block.sizes.by_group) + bounds.low, 0)
    stages: tl.constexpr = 1 if CAREFUL and q.dtype != tl.float32 else None
    for step in tl.range(tile_count(span, EDGE), num_stages=stages):
        tile, word = next_tile(span, step, word, P, EDGE)
        start = tile * P.keys
        key = start + tl.arange(0, P.keys)
        if terms.indices is not None:
            key = listed_keys(terms.indices, block, key)
        inside = None
        if EDGE and not P.fp8:  # FP8's codes are padded.
            inside = within(key, first, bounds.keys) if P.paged else key < bounds.keys

        if gathers:
            if P.paged:
                page, slot = page_slots(terms, block, key, P)
            else:
                page, slot = batch, block.first_key + key
            slots, column = page * P.pool_page + slot, tl.arange(0, P.width)[None, :]
            stop = value_dim if P.tail_width else dim
            keys = load_slots(k, block, page, slot, inside, dim, column, stop, P, P.int4_keys)
        else:
            slots = key
            start += block.first_key
            keys = load_tokens(k, batch, head, start, inside, P.keys, dim, P.width, P.tma)
        keys = _as_floats(keys, q.dtype)
        products = tl.dot(q, tl.trans(keys), input_precision=P.precision)
        if P.tail_width:
            tail_column = value_dim + tl.arange(0, P.tail_width)[None, :]
            tail = load_slots(k, block, page, slot, inside, dim, tail_column, dim, P, P.int4_keys)
            tail = tl.trans(_as_floats(tail, q.dtype))
            products = tl.dot(q_tail, tail, products, input_precision=P.precision)
        if scales.k is not None:
            products *= _token_scales(scales.k, block, slots, inside)
        if terms.centers is not None:
            products = with_centers(products, q, terms.centers, block, tile * P.keys, P)
        if P.fp8 and not P.defers_scale:
            products *= q_scale[:, None]
        scores, _ = block_scores(products, terms, block, tile, key, P, EDGE)

        weights, shrink, row_max, row_sum = _softmax_step(
            scores, row_max, row_sum, unit, P, not EDGE and not P.sparse
        )
        if terms.dropout is not None:
            weights = tl.where(block_stays(terms, block, key), weights, 0.0)

        if P.tail_width:
            values = keys
        elif gathers:
            value_column = tl.arange(0, P.value_width)[None, :]
            values = load_slots(
                v, block, page, slot, inside, value_dim, value_column, value_dim, P, P.int4_values
            )
        elif P.fp8 and P.tma:  # The tensor cores take FP8's V only with its tokens adjacent.
            values = tl.trans(copy_in(source, batch, head, 0, start).reshape(P.value_width, P.keys))
        else:
            values = load_tokens(
                source, batch, head, start, inside, P.keys, value_dim, P.value_width, P.tma
            )
        values = _as_floats(values, q.dtype)
        if scales.v is None:
            if CAREFUL:
                values, is_spoilt = defused(values, hides_keys(terms, bounds, P))
                weights = spoilt(weights, scores, is_spoilt)
        elif not shares_scale:
            weights *= _token_scales(scales.v, block, slots, inside)
            if EDGE:  # Codes are always finite, but a scale may not be.
                weights = tl.where(scores == -INF, 0.0, weights)

        # FP8's sums keep only about 14 bits, so each covers only one tile.
        if shares_scale:
            size = tl.load(entries(scales.tile_scales, batch, head, tile))
            acc = tl.fma(tl.dot(weights.to(q.dtype), values), size, acc * shrink)
        elif P.fp8 or (scales.v is not None and q.dtype == tl.float16):  # Scales outrange these.
            top = tl.maximum(tl.max(weights, 1), 1e-30)[:, None] / (FP8_GAIN if P.fp8 else 1.0)
            acc = tl.fma(tl.dot((weights * (1 / top)).to(q.dtype), values), top, acc * shrink)
        else:
            acc = tl.dot(weights.to(q.dtype), values, acc * shrink, input_precision=P.precision)
    return acc, row_max, row_sum


@triton.jit
def _kept_if(
    is_sound: tl.tensor, acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    acc, row_sum = tl.where(is_sound, acc, 0.0), tl.where(is_sound, row_sum, 0.0)
    return acc, tl.where(is_sound, row_max, -INF), row_sum


@triton.jit
def _sums(
    q: tl.tensor,
    k: View,
    v: View,
    scales: Scales,
    q_scale: tl.tensor,
    q_tail: tl.tensor,
    unit: tl.tensor,
    terms: Terms,
    block: Block,
    whole: Span,
    P: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's weighted sum of V, its maximum score and its sum of weights.

    A hidden V that isn't finite spoils the first, so such a block is done again with care.
    CAREFUL takes that care from the start.
    """
    acc = tl.full([P.rows, P.value_width], 0, tl.float32)
    row_max = tl.full([P.rows], -INF, tl.float32)
    row_sum = tl.full([P.rows], 0, tl.float32)
    if not CAREFUL:
        for nth in range(stretch_count(whole, P)):
            span, inners, edges = key_stretch(whole, nth, terms, block, P)
            if not P.all_edges:
                if P.overlaps:
                    acc, row_max, row_sum = _attend_overlapped(
                        acc, row_max, row_sum, q, k, v, unit, block, span, P
                    )
                else:
                    acc, row_max, row_sum = _attend(
                        acc, row_max, row_sum, q, k, v, scales, q_scale, q_tail, unit,
                        terms, block, span, inners, P, False, False,
                    )  # fmt: skip
                if not P.sparse:
                    # After huge scores, start again and take every tile as an edge. What an earlier
                    # huge maximum spoilt is now 0 or NaN.
                    is_small = tl.abs(safe_max(row_max) * unit) < MOST_FUSED_EXPONENT
                    is_sound = in_all_rows(is_small & is_finite(tl.sum(acc, 1) + row_sum))
                    inner_end = tl.where(is_sound, span.inner_end, span.inner)
                    span = Span(span.begin, span.inner, inner_end, span.end)
                    acc, row_max, row_sum = _kept_if(is_sound, acc, row_max, row_sum)
            acc, row_max, row_sum = _attend(
                acc, row_max, row_sum, q, k, v, scales, q_scale, q_tail, unit,
                terms, block, span, edges, P, True, False,
            )  # fmt: skip
    if CAREFUL or scales.v is None:
        if not CAREFUL:
            is_clean = in_all_rows(is_finite(tl.sum(acc, 1)) | ~block.live)
            is_clean |= ~hides_keys(terms, block.bounds, P)
            whole = part_of(whole, whole.begin, tl.where(is_clean, whole.begin, whole.end))
            acc, row_max, row_sum = _kept_if(is_clean, acc, row_max, row_sum)
        whole = as_edges(whole)
        for nth in range(stretch_count(whole, P)):
            tiles, _inners, word = key_stretch(whole, nth, terms, block, P)
            acc, row_max, row_sum = _attend(
                acc, row_max, row_sum, q, k, v, scales, q_scale, q_tail, unit,
                terms, block, tiles, word, P, True, True,
            )  # fmt: skip
    return acc, row_max, row_sum


@triton.jit
def _share(span: Span, task: Task) -> Span:
    """This program's part of the tiles, when the keys are split."""
    each = tl.cdiv(span.end - span.begin, task.splits)
    begin = span.begin + task.split * each
    return part_of(span, begin, begin + each)


@triton.jit
def _store_parts(
    parts: tl.tensor,
    index: tl.tensor,
    exists: tl.tensor,
    result: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    dim: tl.tensor,
) -> None:
    part = parts + index * (dim + PART_TAIL)
    column = tl.arange(0, result.shape[1])[None, :]
    tl.store(part[:, None] + column, result, exists[:, None] & (column < dim))
    tl.store(part + dim, row_max, exists)
    tl.store(part + (dim + 1), row_sum, exists)


@triton.jit
def _store_lse(
    lse: tl.tensor,
    index: tl.tensor,
    exists: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    WITH_MAX: tl.constexpr,
) -> None:
    if WITH_MAX:  # A maximum passes over NaN, and the sum doesn't.
        index *= 2
        tl.store(lse + index + 1, row_max + 0 * row_sum, exists)
    tl.store(lse + index, row_max + tl.log(row_sum), exists & is_given(lse))


@triton.jit
def forward(
    q: View,
    k: View,
    v: View,
    scales: Scales,
    out: tl.tensor,
    lse: tl.tensor,
    parts: tl.tensor,
    terms: Terms,
    opaque_sizes: Sizes,
    P: tl.constexpr,
) -> None:
    """One program a block of rows. Writes `out` `[B, Hq, L, Dv]` and any `lse` `[B, Hq, L]`.

    A sequence whose keys are split writes `parts` instead. They lie `[B, Hq, L, splits]`, or
    `[queries, Hq, splits]` for each packed sequence.
    """
    sizes = revealed_sizes(opaque_sizes, P)
    task = own_task(terms, sizes, True)
    if task.splits == 0:  # The grid has room for more splits than these lengths need.
        return
    block = query_block(terms, sizes, task, P)
    whole = _share(visible_span(terms, block, P), task)

    q_tile = load_rows(q, block, sizes.value_dim if P.tail_width else sizes.dim, P.width)
    q_tail = None
    if P.tail_width:
        tail_column = sizes.value_dim + tl.arange(0, P.tail_width)[None, :]
        q_tail = load_columns(q, block, tail_column, sizes.dim)
    deferred = tl.full([P.rows], terms.deferred, tl.float32)
    q_scale = None
    if P.fp8:
        q_scale = tl.load(entries(scales.q, block.batch, block.head, block.query), block.live, 1.0)
        if P.defers_scale:
            deferred *= q_scale
    # Beside float32 products, care costs next to nothing.
    acc, row_max, row_sum = _sums(
        q_tile, k, v, scales, q_scale, q_tail, deferred * LOG2_E,
        terms, block, whole, P, q_tile.dtype == tl.float32,
    )  # fmt: skip
    row_max *= deferred
    if P.fp8:
        acc, row_sum = acc / FP8_GAIN, row_sum / FP8_GAIN

    is_empty = (row_sum == 0) | ~block.live
    kept = tl.full([P.rows], 1, tl.float32)
    if is_given(terms.sinks.data):
        sink = per_head(terms.sinks, block.batch, block.head)
        sink = tl.where(task.split == 0, sink, -INF)
        row_max, row_sum, kept, _sunk = with_sink(row_max, row_sum, sink)
        is_empty &= row_sum == row_sum  # A NaN sink spoils even a row with no key.
    if terms.dropout is not None:
        kept *= terms.dropout.gain
    result = tl.where((is_empty | ~block.live)[:, None], 0.0, acc * (kept / row_sum)[:, None])
    row_max, row_sum = tl.where(block.live, row_max, -INF), tl.where(block.live, row_sum, 0.0)

    if task.splits == 1:
        _store_lse(lse, block.index, block.exists, row_max, row_sum, P.with_max)
        store_rows(out, block.index, block.exists, result, sizes.value_dim)
    else:
        packed_row = block.query * (sizes.kv_heads * sizes.group) + block.head
        row = tl.where(is_packed(terms), packed_row, block.index)
        index = task.first_part + row * task.splits + task.split
        _store_parts(parts, index, block.exists, result, row_max, row_sum, sizes.value_dim)


@triton.jit
def mend(
    q: View,
    k: View,
    v: View,
    out: View,
    lse: tl.tensor,
    terms: Terms,
    opaque_sizes: Sizes,
    P: tl.constexpr,
) -> None:
    """Redoes another library's `out` and `lse` for the heads into which a hidden key has leaked.

    The last query must see every key. A key that isn't finite then shows in that query's output,
    and nothing else need be read. A KV head's programs take its blocks of rows in turn.
    """
    sizes = revealed_sizes(opaque_sizes, P)
    task = own_task(terms, sizes, False)
    first_head = (tl.program_id(0) // sizes.blocks % sizes.kv_heads).to(tl.int64) * sizes.group
    column = tl.arange(0, P.value_width)[None, :]
    last = entries(out, task.sequence, first_head, sizes.queries - 1) + column
    is_clean = tl.min(is_finite(tl.load(last, column < sizes.value_dim, 0.0)).to(tl.int32)) > 0
    tiles = tl.where(is_clean, 0, tl.cdiv(sizes.queries * sizes.group, P.rows))
    for first in tl.range(0, tiles - task.tile, sizes.blocks, num_stages=1):
        block = query_block(terms, sizes, Task(task.sequence, task.tile + first, 0, 1, 0), P)
        q_tile = load_rows(q, block, sizes.dim, P.width)
        unit = tl.full([P.rows], terms.deferred * LOG2_E, tl.float32)
        acc, row_max, row_sum = _sums(
            q_tile, k, v, Scales(None, None, None, None, None, None), None, None, unit,
            terms, block, visible_span(terms, block, P), P, True,
        )  # fmt: skip
        result = tl.where((row_sum == 0)[:, None], 0.0, acc / row_sum[:, None])
        places = entries(out, block.batch, block.head, block.query)[:, None] + column
        tl.store(places, result, block.live[:, None] & (column < sizes.value_dim))
        row_lse = row_max * terms.deferred + tl.log(row_sum)
        tl.store(lse + block.index, row_lse, block.live & is_given(lse))


@triton.jit(do_not_specialize=["splits", "heads", "queries", "grains"])
def merge_splits(
    parts: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    merges: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    grains: tl.tensor,
    GRAIN: tl.constexpr,
    WIDTH: tl.constexpr,
    MOST: tl.constexpr,
    WITH_MAX: tl.constexpr,
) -> None:
    """One program for each `WIDTH` columns of a row.

    Of packed queries, `merges` lists the token, first part and splits.
    """
    row, dim = tl.program_id(0).to(tl.int64), grains * GRAIN
    first = row * splits
    if is_given(merges):
        line, head = merges + row // heads * TASK_FIELDS, row % heads
        splits = tl.load(line + 2)
        row, first = head * queries + tl.load(line), tl.load(line + 1) + head * splits
    if splits < 2:  # This row was written whole.
        return
    split, column = tl.arange(0, MOST), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    part, exists = parts + (first + split) * (dim + PART_TAIL), split < splits
    row_max = tl.load(part + dim, exists, -INF)
    top = tl.max(row_max, 0)
    weights = tl.load(part + (dim + 1), exists, 0.0) * tl.exp(row_max - safe_max(top))
    row_sum = tl.sum(weights, 0)
    tile = tl.load(part[:, None] + column[None, :], exists[:, None] & (column < dim)[None, :], 0.0)
    result = tl.where(row_sum == 0, 0.0, tl.sum(tile * weights[:, None], 0) / row_sum)
    tl.store(out + row * dim + column, result, column < dim)
    _store_lse(lse, row, tl.program_id(1) == 0, top, row_sum, WITH_MAX)
