"""The output and its tangent in one pass.

With weights w and the scores' tangents t, `d_out = sum(w (t v + dv)) - sum(w t) out`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .records import SIZES, Bounds, Terms, View
from .scores import (
    INF,
    LOG2_E,
    block_scores,
    block_stays,
    pairs,
    per_head,
    safe_max,
    saturated,
    with_sink,
)
from .sparse import key_stretch, next_tile, stretch_count, visible_span
from .tiles import as_edges, load_rows, load_tokens, query_block, store_rows


class Tangents(NamedTuple):
    q: View
    k: View
    v: View
    bias: View | None
    sinks: View | None
    end: None = None  # See `records`.


@triton.jit(do_not_specialize=SIZES)
def jvp(
    q: View,
    k: View,
    v: View,
    d: Tangents,
    out: tl.tensor,
    d_out: tl.tensor,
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
    """One program a block of rows. Five products a tile dwarf a mask, so every tile has one."""
    block = query_block(terms, kv_heads, blocks, Bounds(queries, keys, low, high, origin), P)
    whole = as_edges(visible_span(terms, block, P))
    batch, head, unit = block.batch, block.kv_head, terms.deferred * LOG2_E
    q_tile = load_rows(q, block, P.dim, P.width)
    dq_tile = load_rows(d.q, block, P.dim, P.width)

    acc = tl.full([P.rows, P.value_width], 0, tl.float32)
    d_acc = tl.full([P.rows, P.value_width], 0, tl.float32)
    row_max = tl.full([P.rows], -INF, tl.float32)
    row_sum = tl.full([P.rows], 0, tl.float32)
    d_row_sum = tl.full([P.rows], 0, tl.float32)
    for nth in range(stretch_count(whole, P)):
        span, _inners, edges = key_stretch(whole, nth, terms, block, P)
        for step in range(span.end - span.begin):
            tile, edges = next_tile(span, step, edges, P, True)
            start = tile * P.keys
            key = start + tl.arange(0, P.keys)
            inside = key < block.bounds.keys
            start += block.first_key
            k_tile = tl.trans(
                load_tokens(k, batch, head, start, inside, P.keys, P.dim, P.width, False)
            )
            dk_tile = load_tokens(d.k, batch, head, start, inside, P.keys, P.dim, P.width, False)
            products = tl.dot(q_tile, k_tile, input_precision=P.precision)
            d_products = tl.dot(dq_tile, k_tile, input_precision=P.precision)
            d_products = tl.dot(q_tile, tl.trans(dk_tile), d_products, input_precision=P.precision)
            scores, slope = block_scores(products, terms, block, tile, P, True)
            d_scores = d_products * (terms.scale * terms.deferred) * slope
            if d.bias is not None:
                places = pairs(
                    d.bias, batch, block.head[:, None], block.query[:, None], key[None, :]
                )
                d_scores += saturated(tl.load(places, block.live[:, None] & inside[None, :], 0.0))

            new_max = tl.maximum(row_max, tl.max(scores, 1))
            base = safe_max(new_max)
            weights = tl.exp2((scores - base[:, None]) * unit)
            shrink = tl.exp2((row_max - base) * unit)
            row_max = new_max
            # Summed as they are rounded, so that the formula's two terms cancel where they should.
            d_weights = tl.where(scores == -INF, 0.0, weights * d_scores).to(q_tile.dtype)
            row_sum = row_sum * shrink + tl.sum(weights, 1)
            d_row_sum = d_row_sum * shrink + tl.sum(d_weights.to(tl.float32), 1)
            if terms.dropout is not None:
                stays = block_stays(terms, block, key)
                weights = tl.where(stays, weights, 0.0)
                d_weights = tl.where(stays, d_weights, tl.zeros_like(d_weights))

            v_tile = load_tokens(
                v, batch, head, start, inside, P.keys, P.value_dim, P.value_width, False
            )
            dv_tile = load_tokens(
                d.v, batch, head, start, inside, P.keys, P.value_dim, P.value_width, False
            )
            rounded = weights.to(q_tile.dtype)
            acc = tl.dot(rounded, v_tile, acc * shrink[:, None], input_precision=P.precision)
            d_acc = tl.dot(rounded, dv_tile, d_acc * shrink[:, None], input_precision=P.precision)
            d_acc = tl.dot(d_weights, v_tile, d_acc, input_precision=P.precision)

    is_empty = (row_sum == 0)[:, None]
    kept = 1.0
    if terms.sinks is not None:
        sink = per_head(terms.sinks, batch, block.head)
        _, row_sum, kept, sunk = with_sink(row_max * terms.deferred, row_sum, sink)
        d_row_sum *= kept
        if d.sinks is not None:
            d_row_sum += sunk * per_head(d.sinks, batch, block.head)
    factor = (kept / row_sum)[:, None]
    if terms.dropout is not None:
        factor *= terms.dropout.gain
    result = acc * factor
    tangent = d_acc * factor - (d_row_sum / row_sum)[:, None] * result
    store_rows(out, block.index, block.exists, tl.where(is_empty, 0.0, result), P.value_dim)
    store_rows(d_out, block.index, block.exists, tl.where(is_empty, 0.0, tangent), P.value_dim)
