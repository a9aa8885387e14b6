"""The gradients, in two passes that need no atomics: by blocks of rows, then by tiles of keys."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ....backend_api import calls
from .dropout import stays
from .hidden import hides_keys, in_all_rows, only_finite, spoilt_vectors
from .mod_ops import indices
from .records import Bounds, Pairs, Sizes, Terms, View
from .scores import (
    INF,
    LOG2_E,
    STRIDED,
    adjusted,
    block_scores,
    block_stays,
    pairs,
    per_head,
    safe_max,
    with_sink,
)
from .sparse import allowed, key_stretch, next_tile, row_stretch, stretch_count, visible_span
from .tiles import (
    Block,
    Span,
    as_edges,
    clamp,
    entries,
    first_tokens,
    is_given,
    load_rows,
    load_tokens,
    own_task,
    part_of,
    query_block,
    quotient,
    revealed_sizes,
    row_bounds,
    store_rows,
    tile_count,
    tiles_between,
    where_given,
    within,
)

COARSE_LSE = tl.constexpr(calls.COARSE_LSE)
SCRATCH_STEP = tl.constexpr(16)
"""A head's packed rows are rounded up to this, or Triton would recompile for their stride."""


class Scratch(NamedTuple):
    """What the first pass leaves for the second, `[B, Hkv, rows, ...]`.

    Rows that give no gradient hold zeros and a base of inf, so the second pass needn't mask them.
    Such rows fill a padded batch up to whole tiles. Packed sequences have none between them.
    A q or `d_out` that isn't finite becomes zeros and a base of NaN, which a mask can hide.
    """

    q: Any
    d_out: Any
    base: Any  # A weight is `exp((score - base) * deferred)`.
    delta: Any  # d_lse - out . d_out


@triton.jit
def _renormalised(
    q: tl.tensor, k: View, terms: Terms, block: Block, whole: Span, P: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's maximum score, the factor for its weights, and its sink's weight."""
    row_max = tl.full([P.rows], -INF, tl.float32)
    row_sum = tl.full([P.rows], 0, tl.float32)
    for nth in range(stretch_count(whole, P)):
        span, _inners, edges = key_stretch(whole, nth, terms, block, P)
        for step in tl.range(0, span.end - span.begin, num_stages=1):
            tile, edges = next_tile(span, step, edges, P, True)
            start = tile * P.keys
            key = start + tl.arange(0, P.keys)
            inside = key < block.bounds.keys
            start += block.first_key
            keys = load_tokens(
                k,
                block.batch,
                block.kv_head,
                start,
                inside,
                P.keys,
                block.sizes.dim,
                P.width,
                P.tma,
            )
            products = tl.dot(q, tl.trans(keys), input_precision=P.precision)
            scores, _ = block_scores(products, terms, block, tile, key, P, True)
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            base = safe_max(new_max)
            row_sum *= tl.exp((row_max - base) * terms.deferred)
            row_sum += tl.sum(tl.exp((scores - base[:, None]) * terms.deferred), 1)
            row_max = new_max
    kept, sunk = tl.full([P.rows], 1, tl.float32), tl.full([P.rows], 0, tl.float32)
    if is_given(terms.sinks.data):
        sink = per_head(terms.sinks, block.batch, block.head)
        _top, row_sum, kept, sunk = with_sink(row_max * terms.deferred, row_sum, sink)
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    return safe_max(row_max), kept / row_sum, sunk / row_sum


@triton.jit
def _d_products(
    d_scores: tl.tensor,
    slope: tl.tensor,
    scores: tl.tensor,
    terms: Terms,
    P: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tensor:
    if terms.softcap is not None or P.mods is not None:
        d_scores *= slope
    if EDGE:  # A hidden pair's weight is 0, but its other factors may be NaN.
        d_scores = tl.where(scores == -INF, 0.0, d_scores)
    return d_scores


@triton.jit
def _add_dq(
    dq: tl.tensor,
    q: tl.tensor,
    d_out: tl.tensor,
    base: tl.tensor,
    delta: tl.tensor,
    k: View,
    v: View,
    dbias: Pairs,
    terms: Terms,
    block: Block,
    span: Span,
    word: tl.tensor,
    P: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tensor:
    batch, head, sizes, unit = block.batch, block.kv_head, block.sizes, terms.deferred * LOG2_E
    for step in range(tile_count(span, EDGE)):
        tile, word = next_tile(span, step, word, P, EDGE)
        start = tile * P.keys
        key = start + tl.arange(0, P.keys)
        inside = key < block.bounds.keys if EDGE else None
        start += block.first_key
        keys = load_tokens(k, batch, head, start, inside, P.keys, sizes.dim, P.width, P.tma)
        values = load_tokens(
            v, batch, head, start, inside, P.keys, sizes.value_dim, P.value_width, P.tma
        )
        products = tl.dot(q, tl.trans(keys), input_precision=P.precision)
        d_weights = tl.dot(d_out, tl.trans(values), input_precision=P.precision)
        scores, slope = block_scores(products, terms, block, tile, key, P, EDGE)
        if terms.dropout is not None:
            d_weights *= tl.where(block_stays(terms, block, key), terms.dropout.gain, 0.0)
        d_scores = tl.exp2((scores - base[:, None]) * unit) * (d_weights - delta[:, None])
        # Where the bias broadcasts, many scores share an entry.
        if dbias is not None:
            places = pairs(
                dbias, batch, block.head[:, None], block.query[:, None], key[None, :], STRIDED
            )
            tl.atomic_add(
                places, d_scores, where_given(dbias.data, scores != -INF, P), sem="relaxed"
            )
        if P.mods is not None:  # noqa: SIM102 - Triton would read the field of a None.
            if terms.mods.sums is not None:
                given, _ = block_scores(products, terms, block, tile, key, P, EDGE, False)
                rows, queries = block.head[:, None], block.query[:, None]
                b, h, i, j = indices(terms.mods, batch, rows, queries, key[None, :])
                P.mods.add_gradients(d_scores, scores != -INF, given, terms.mods, b, h, i, j)
        d_products = _d_products(d_scores, slope, scores, terms, P, EDGE)
        if EDGE:
            keys = only_finite(keys)
        dq = tl.dot(d_products.to(q.dtype), keys, dq, input_precision=P.precision)
    return dq


@triton.jit
def backward_rows(
    q: View,
    k: View,
    v: View,
    out: View,
    lse: tl.tensor,
    d_out: View,
    d_lse: tl.tensor,
    dq: tl.tensor,
    dbias: Pairs,
    dsinks: tl.tensor,
    scratch: Scratch,
    terms: Terms,
    opaque_sizes: Sizes,
    P: tl.constexpr,
) -> None:
    """Writes `dq`, `scratch` and each row's part of `dsinks` `[B, Hq, L]`, and adds to `dbias`."""
    sizes = revealed_sizes(opaque_sizes, P)
    task = own_task(terms, sizes, True)
    block = query_block(terms, sizes, task, P)
    whole = visible_span(terms, block, P)
    # This equals `block.index`, which would hold registers through the loops if it were used here.
    row_of_batch = block.batch if terms.tasks is None else 0
    lse_index = (row_of_batch * sizes.kv_heads * sizes.group + block.head) * sizes.queries
    lse_index += block.first_query + block.query
    row_lse = tl.load(lse + lse_index, block.live, -INF)
    counts = row_lse != -INF
    block = Block(
        block.batch, block.kv_head, block.start, block.first_query, block.first_key, block.bounds,
        sizes, block.head, block.query, block.index, block.exists, counts,
    )  # fmt: skip
    q_tile = load_rows(q, block, sizes.dim, P.width)

    # Rows with a coarse lse are normalised afresh. In nearly every block that loop is empty.
    is_coarse = (tl.abs(row_lse) >= COARSE_LSE) & (tl.abs(row_lse) < INF)
    end = tl.where(in_all_rows(~is_coarse), whole.begin, whole.end)
    again = as_edges(part_of(whole, whole.begin, end))
    row_max, factor, sunk = _renormalised(q_tile, k, terms, block, again, P)
    base = tl.where(counts, tl.where(is_coarse, row_max, row_lse / terms.deferred), INF)

    d_out_tile = load_rows(d_out, block, sizes.value_dim, P.value_width)
    out_tile = load_rows(out, block, sizes.value_dim, P.value_width).to(tl.float32)
    lse_gradient = tl.load(d_lse + lse_index, counts & is_given(d_lse), 0.0)
    if is_given(dsinks):
        sink = per_head(terms.sinks, block.batch, block.head)
        share = tl.where(is_coarse, sunk, tl.exp(sink - row_lse))
        d_sink = -share * (tl.sum(out_tile * d_out_tile.to(tl.float32), 1) - lse_gradient)
        tl.store(dsinks + block.index, tl.where(counts, d_sink, 0.0), block.exists)
    # Every gradient is linear in d_out, so that carries the new factor.
    d_out_tile = (d_out_tile * tl.where(is_coarse, factor, 1.0)[:, None]).to(q_tile.dtype)
    delta = tl.sum(out_tile * d_out_tile.to(tl.float32), 1)
    delta -= lse_gradient * tl.where(is_coarse, factor, 1.0)

    row = block.start + tl.arange(0, P.rows)
    if terms.tasks is None:
        place = (block.batch * sizes.kv_heads + block.kv_head) * sizes.blocks * P.rows + row
        owned = tl.full([P.rows], True, tl.int1)
    else:
        head_rows = tl.cdiv(sizes.queries * sizes.group, SCRATCH_STEP) * SCRATCH_STEP
        place = block.kv_head * head_rows + (block.first_query * sizes.group + row)
        owned = block.exists
    hides = hides_keys(terms, block.bounds, P)
    is_spoilt = spoilt_vectors(q_tile, hides) | spoilt_vectors(d_out_tile, hides)
    store_rows(scratch.q, place, owned & ~is_spoilt, q_tile, P.width)
    store_rows(scratch.d_out, place, owned & ~is_spoilt, d_out_tile, P.value_width)
    store_rows(scratch.q, place, owned & is_spoilt, tl.zeros_like(q_tile), P.width)
    store_rows(scratch.d_out, place, owned & is_spoilt, tl.zeros_like(d_out_tile), P.value_width)
    tl.store(scratch.base + place, tl.where(is_spoilt, float("nan"), base), owned)
    tl.store(scratch.delta + place, -delta, owned)

    acc = tl.full([P.rows, P.width], 0, tl.float32)
    for nth in range(stretch_count(whole, P)):
        span, inners, edges = key_stretch(whole, nth, terms, block, P)
        if not P.all_edges:
            acc = _add_dq(
                acc, q_tile, d_out_tile, base, delta, k, v, dbias,
                terms, block, span, inners, P, False,
            )  # fmt: skip
        acc = _add_dq(
            acc, q_tile, d_out_tile, base, delta, k, v, dbias, terms, block, span, edges, P, True
        )
    acc = tl.where(counts[:, None], acc * (terms.scale * terms.deferred), 0.0)
    store_rows(dq, block.index, block.exists, acc, sizes.dim)


@triton.jit
def _row_span(bounds: Bounds, sizes: Sizes, start: tl.tensor, P: tl.constexpr) -> Span:
    """The tiles of rows that see any of the keys from `start` on."""
    last = tl.minimum(start + P.keys, bounds.keys) - 1
    queries = tl.where(start <= last, bounds.queries, 0)
    first = clamp(start - bounds.high, 0, queries) * sizes.group
    stop = clamp(last - bounds.low + 1, 0, queries) * sizes.group
    if P.all_edges:
        full, full_stop = first, first
    else:
        full = clamp(last - bounds.high, 0, queries) * sizes.group
        full_stop = clamp(start - bounds.low + 1, 0, queries) * sizes.group
    return tiles_between(first, stop, full, full_stop, P.rows)


@triton.jit
def _per_row(first: tl.tensor, owned: tl.tensor, P: tl.constexpr) -> tl.tensor:
    pointers = first + tl.arange(0, P.rows)
    return (tl.load(pointers) if owned is None else tl.load(pointers, owned, 0.0))[None, :]


@triton.jit
def _add_dk_dv(
    dk: tl.tensor,
    dv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    q: View,
    d_out: View,
    bases: View,
    deltas: View,
    terms: Terms,
    batch: tl.tensor,
    kv_head: tl.tensor,
    first_query: tl.tensor,
    left: tl.tensor,
    bounds: Bounds,
    sizes: Sizes,
    span: Span,
    word: tl.tensor,
    P: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles lie `[keys, rows]` here, so that no result in registers need be transposed."""
    unit, key = terms.deferred * LOG2_E, left + tl.arange(0, P.keys)[:, None]
    for step in range(tile_count(span, EDGE)):
        tile, word = next_tile(span, step, word, P, EDGE)
        start = tile * P.rows
        row = start + tl.arange(0, P.rows)
        # What follows a packed sequence is its neighbour, which may hold NaN.
        owned = row < bounds.queries * sizes.group if EDGE and terms.tasks is not None else None
        start += first_query * sizes.group
        q_tile = load_tokens(q, batch, kv_head, start, owned, P.rows, P.width, P.width, P.tma)
        d_out_tile = load_tokens(
            d_out, batch, kv_head, start, owned, P.rows, P.value_width, P.value_width, P.tma
        )
        base = _per_row(entries(bases, batch, kv_head, start), owned, P)

        row = row[None, :]
        query = quotient(row, sizes.by_group)
        head = kv_head * sizes.group + (row - query * sizes.group)
        visible = None
        if EDGE:
            first = clamp(key - bounds.high, 0, bounds.queries) * sizes.group
            stop = clamp(key - bounds.low + 1, 0, bounds.queries) * sizes.group
            visible = within(row, first, tl.where(key < bounds.keys, stop, 0))
            if P.sparse:
                visible = allowed(
                    visible, terms, batch, first_query, head, query, left, key, bounds, P
                )
        products = tl.dot(keys, tl.trans(q_tile), input_precision=P.precision)
        scores, slope = adjusted(products, terms, batch, head, query, key, key, bounds, visible, P)
        weights = tl.exp2((scores - base) * unit)
        kept = tl.where(scores == -INF, 0.0, weights) if EDGE else weights  # A base may be NaN.
        if terms.dropout is not None:
            staying = stays(terms.dropout, batch, head, query, key)
            kept = tl.where(staying, kept, 0.0)
        dv = tl.dot(kept.to(keys.dtype), d_out_tile, dv, input_precision=P.precision)
        delta = _per_row(entries(deltas, batch, kv_head, start), owned, P)
        if terms.dropout is None:  # As the sum's starting value, delta takes no registers.
            delta = tl.broadcast_to(delta, P.keys, P.rows)
            centred = tl.dot(values, tl.trans(d_out_tile), delta, input_precision=P.precision)
        else:
            d_weights = tl.dot(values, tl.trans(d_out_tile), input_precision=P.precision)
            centred = d_weights * tl.where(staying, terms.dropout.gain, 0.0) + delta
        d_products = _d_products(weights * centred, slope, scores, terms, P, EDGE)
        dk = tl.dot(d_products.to(keys.dtype), q_tile, dk, input_precision=P.precision)
    return dk, dv


@triton.jit
def backward_keys(
    q: View,
    d_out: View,
    bases: View,
    deltas: View,
    k: View,
    v: View,
    dk: tl.tensor,
    dv: tl.tensor,
    seen_by: tl.tensor,
    terms: Terms,
    opaque_sizes: Sizes,
    P: tl.constexpr,
) -> None:
    """One program a tile of keys. The first four arguments are `Scratch`'s.

    With key ranges, `seen_by` has two queries for each tile: no query outside them sees it.
    """
    sizes = revealed_sizes(opaque_sizes, P)
    task = own_task(terms, sizes, False)
    pair = (tl.program_id(0) // sizes.blocks).to(tl.int64)
    batch, head, left = task.sequence, pair % sizes.kv_heads, task.tile * P.keys
    first_query, first_key = first_tokens(terms, sizes, batch)
    bounds = row_bounds(terms, sizes, batch)
    whole = _row_span(bounds, sizes, left, P)
    if P.sparse and is_given(seen_by):
        line = seen_by + 2 * (
            pair // sizes.kv_heads * sizes.blocks + tl.program_id(0) % sizes.blocks
        )
        first_row, row_stop = tl.load(line) * sizes.group, tl.load(line + 1) * sizes.group
        whole = part_of(whole, first_row // P.rows, tl.cdiv(row_stop, P.rows))
    key = left + tl.arange(0, P.keys)
    inside = key < bounds.keys
    start = first_key + left
    k_tile = load_tokens(k, batch, head, start, inside, P.keys, sizes.dim, P.width, False)
    v_tile = load_tokens(
        v, batch, head, start, inside, P.keys, sizes.value_dim, P.value_width, False
    )

    dk_acc = tl.full([P.keys, P.width], 0, tl.float32)
    dv_acc = tl.full([P.keys, P.value_width], 0, tl.float32)
    for nth in range(stretch_count(whole, P)):
        span, inners, edges = row_stretch(
            whole, nth, terms, batch, head, first_query, left, bounds, sizes, P
        )
        if not P.all_edges:
            dk_acc, dv_acc = _add_dk_dv(
                dk_acc, dv_acc, k_tile, v_tile, q, d_out, bases, deltas,
                terms, batch, head, first_query, left, bounds, sizes, span, inners, P, False,
            )  # fmt: skip
        dk_acc, dv_acc = _add_dk_dv(
            dk_acc, dv_acc, k_tile, v_tile, q, d_out, bases, deltas,
            terms, batch, head, first_query, left, bounds, sizes, span, edges, P, True,
        )  # fmt: skip
    if terms.dropout is not None:
        dv_acc *= terms.dropout.gain
    # Keys past `kv_lengths` went unmasked through the inner tiles.
    dk_acc = tl.where(inside[:, None], dk_acc * (terms.scale * terms.deferred), 0.0)
    dv_acc = tl.where(inside[:, None], dv_acc, 0.0)
    index = pair * sizes.keys + (first_key + key)
    exists = key < sizes.keys if terms.tasks is None else inside
    store_rows(dk, index, exists, dk_acc, sizes.dim)
    store_rows(dv, index, exists, dv_acc, sizes.value_dim)
