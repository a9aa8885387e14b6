"""The output and its tangent in one pass.

With weights w and the scores' tangents t, `d_out = sum(w (t v + dv)) - sum(w t) out`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .hidden import defused, hides_keys, in_all_rows, is_finite, spoilt
from .records import Pairs, PerHead, Sizes, Terms, View
from .scores import (
    INF,
    LOG2_E,
    STRIDED,
    block_scores,
    block_stays,
    pairs,
    per_head,
    safe_max,
    saturated,
    with_sink,
)
from .sparse import key_stretch, next_tile, stretch_count, visible_span
from .tiles import (
    Block,
    Span,
    as_edges,
    is_given,
    load_rows,
    load_tokens,
    own_task,
    query_block,
    revealed_sizes,
    store_rows,
    where_given,
)


class Tangents(NamedTuple):
    q: View
    k: View
    v: View
    bias: Pairs | None
    sinks: PerHead  # Its data may be null.
    end: None = None  # See `records`.


@triton.jit
def _sums(
    q: View,
    k: View,
    v: View,
    d: Tangents,
    terms: Terms,
    block: Block,
    whole: Span,
    P: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """CAREFUL keeps a hidden key's V and its tangent out, even if they aren't finite."""
    sizes = block.sizes
    stages: tl.constexpr = 1 if CAREFUL and q.data.dtype.element_ty != tl.float32 else None
    batch, head, unit = block.batch, block.kv_head, terms.deferred * LOG2_E
    q_tile = load_rows(q, block, sizes.dim, P.width)
    dq_tile = load_rows(d.q, block, sizes.dim, P.width)

    acc = tl.full([P.rows, P.value_width], 0, tl.float32)
    d_acc = tl.full([P.rows, P.value_width], 0, tl.float32)
    row_max = tl.full([P.rows], -INF, tl.float32)
    row_sum = tl.full([P.rows], 0, tl.float32)
    d_row_sum = tl.full([P.rows], 0, tl.float32)
    for nth in range(stretch_count(whole, P)):
        span, _inners, edges = key_stretch(whole, nth, terms, block, P)
        for step in tl.range(span.end - span.begin, num_stages=stages):
            tile, edges = next_tile(span, step, edges, P, True)
            start = tile * P.keys
            key = start + tl.arange(0, P.keys)
            inside = key < block.bounds.keys
            start += block.first_key
            k_tile = tl.trans(
                load_tokens(k, batch, head, start, inside, P.keys, sizes.dim, P.width, False)
            )
            dk_tile = load_tokens(
                d.k, batch, head, start, inside, P.keys, sizes.dim, P.width, False
            )
            products = tl.dot(q_tile, k_tile, input_precision=P.precision)
            d_products = tl.dot(dq_tile, k_tile, input_precision=P.precision)
            d_products = tl.dot(q_tile, tl.trans(dk_tile), d_products, input_precision=P.precision)
            scores, slope = block_scores(products, terms, block, tile, key, P, True)
            d_scores = d_products * (terms.scale * terms.deferred) * slope
            if d.bias is not None:
                places = pairs(
                    d.bias, batch, block.head[:, None], block.query[:, None], key[None, :], STRIDED
                )
                exists = where_given(d.bias.data, block.live[:, None] & inside[None, :], P)
                d_scores += saturated(tl.load(places, exists, 0.0))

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
                v, batch, head, start, inside, P.keys, sizes.value_dim, P.value_width, False
            )
            dv_tile = load_tokens(
                d.v, batch, head, start, inside, P.keys, sizes.value_dim, P.value_width, False
            )
            if CAREFUL:
                hides = hides_keys(terms, block.bounds, P)
                v_tile, is_bad_v = defused(v_tile, hides)
                dv_tile, is_bad_dv = defused(dv_tile, hides)
                weights = spoilt(weights, scores, is_bad_v)
                d_weights = spoilt(d_weights.to(tl.float32), scores, is_bad_dv).to(q_tile.dtype)
            rounded = weights.to(q_tile.dtype)
            acc = tl.dot(rounded, v_tile, acc * shrink[:, None], input_precision=P.precision)
            d_acc = tl.dot(rounded, dv_tile, d_acc * shrink[:, None], input_precision=P.precision)
            d_acc = tl.dot(d_weights, v_tile, d_acc, input_precision=P.precision)
    return acc, d_acc, row_max, row_sum, d_row_sum


@triton.jit
def jvp(
    q: View,
    k: View,
    v: View,
    d: Tangents,
    out: tl.tensor,
    d_out: tl.tensor,
    terms: Terms,
    opaque_sizes: Sizes,
    P: tl.constexpr,
) -> None:
    """One program a block of rows. Five products a tile dwarf a mask, so every tile has one."""
    sizes = revealed_sizes(opaque_sizes, P)
    task = own_task(terms, sizes, True)
    block = query_block(terms, sizes, task, P)
    whole = as_edges(visible_span(terms, block, P))
    # Beside float32 products, care costs next to nothing.
    is_careful: tl.constexpr = q.data.dtype.element_ty == tl.float32
    acc, d_acc, row_max, row_sum, d_row_sum = _sums(q, k, v, d, terms, block, whole, P, is_careful)
    if not is_careful:
        is_clean = in_all_rows(is_finite(tl.sum(acc + d_acc, 1)) | ~block.live)
        if hides_keys(terms, block.bounds, P) & ~is_clean:
            acc, d_acc, row_max, row_sum, d_row_sum = _sums(
                q, k, v, d, terms, block, whole, P, True
            )

    is_empty = (row_sum == 0)[:, None]
    kept = tl.full([P.rows], 1, tl.float32)
    if is_given(terms.sinks.data):
        sink = per_head(terms.sinks, block.batch, block.head)
        _top, row_sum, kept, sunk = with_sink(row_max * terms.deferred, row_sum, sink)
        d_row_sum *= kept
        if is_given(d.sinks.data):
            d_row_sum += sunk * per_head(d.sinks, block.batch, block.head)
    factor = (kept / row_sum)[:, None]
    if terms.dropout is not None:
        factor *= terms.dropout.gain
    result = acc * factor
    tangent = d_acc * factor - (d_row_sum / row_sum)[:, None] * result
    store_rows(out, block.index, block.exists, tl.where(is_empty, 0.0, result), sizes.value_dim)
    store_rows(d_out, block.index, block.exists, tl.where(is_empty, 0.0, tangent), sizes.value_dim)
