"""Attention's vjp and jvp. Both recompute the scores tile by tile, so memory is linear."""

import math
from typing import Any

import numpy as np

from ...backend_api.calls import (
    COARSE_LSE,
    AttentionGradients,
    AttentionJvpCall,
    AttentionVjpCall,
    Keys,
    ModGradients,
    indices_of,
)
from ...backend_api.dtypes import working_dtype
from ...backend_api.primitives import AllPrimitives, Shape
from ..context import Context
from ..expr import Expr, concat
from . import packed
from .forward import (
    BlockAttention,
    Partial,
    blocks_of,
    defused,
    mods_of,
    part,
    safe_max,
    unnormalised,
)
from .mod_arrays import unpacked


class TileSums:
    """Zeros of rank 4 that tiles are added into. Its axes of size 1 sum what is added."""

    def __init__(self, p: AllPrimitives, shape: Shape, dtype: str) -> None:
        self._shape = shape
        self._rows = Expr(p, p.full((math.prod(shape[:3]), shape[3]), 0, dtype))

    def reduced(self, tile: Expr) -> Expr:
        for axis, size in enumerate(self._shape):
            if size == 1 and tile.shape[axis] != 1:
                tile = tile.sum(axis)
        return tile

    def add(self, spans: tuple[range, range, Keys], tile: Expr) -> None:
        """`spans` place the tile on the first three axes; it is whole on the last."""
        leading = self._shape[:3]
        own = (range(1) if size == 1 else span for size, span in zip(leading, spans, strict=True))
        places = np.ravel_multi_index(np.ix_(*own), leading).ravel()
        tile = self.reduced(tile).reshape(places.size, self._shape[3]).cast(self._rows.dtype)
        self._rows = self._rows.put(places, self._rows.take(places, 0) + tile, 0)

    def result(self, dtype: str) -> Any:
        return self._rows.reshape(*self._shape).cast(dtype).data


class _Vjp:
    def __init__(self, p: AllPrimitives, call: AttentionVjpCall) -> None:
        self.p, self.call = p, call
        forward = call.forward
        dtype = working_dtype(forward.dtype)
        self.dq = TileSums(p, p.shape(forward.q), forward.dtype)  # Each row is added once.
        self.dk, self.dv = (TileSums(p, p.shape(x), dtype) for x in (forward.k, forward.v))
        self.dbias = TileSums(p, p.shape(forward.bias), dtype) if call.wants_dbias else None
        self.dsinks = TileSums(p, (1, forward.sizes.q_heads, 1, 1), dtype)

    def add_block(self, a: BlockAttention) -> None:
        block, sizes = a.block, a.call.sizes
        lse = a.rows_of(self.call.lse).reshape(*a.shape, 1)
        is_empty = lse.equals(-math.inf)
        d_out = a.rows_of(self.call.d_out).fill(is_empty, 0)
        expected = (d_out * a.rows_of(self.call.out)).sum(-1)  # Of d_out . v, under the weights.
        if self.call.d_lse is not None:
            expected = expected - a.rows_of(self.call.d_lse).reshape(*a.shape, 1).fill(is_empty, 0)
        row_max, row_sum = _normaliser(a, lse)
        # A row's own NaN goes into its weights, and so reaches only the keys that it sees.
        (q, _), (d_out, marks) = defused(a.q), defused(d_out)
        row_max = row_max + marks
        dq, d_out, d_biases = q.full(q.shape, 0), a.stacked(d_out), []

        for keys in block.key_tiles:
            k = a.read(0, keys)
            scores, tanh, modded = a.scores(k, keys)
            is_hidden = scores.equals(-math.inf)
            weights = ((scores - row_max).exp() / row_sum).fill(is_hidden, 0)
            d_weights, kept = a.unstacked(d_out @ a.read(1, keys).swap()), weights
            if (factors := a.dropout_factors(keys)) is not None:
                d_weights, kept = d_weights * factors, weights * factors
            d_scores = weights * (d_weights - expected)
            d_scores = d_scores if modded is None else modded.pulled(d_scores)
            if self.dbias is not None:
                d_biases.append(self.dbias.reduced(d_scores.fill(is_hidden, 0)))
            d_scores = d_scores if tanh is None else d_scores * (1 - tanh * tanh)
            d_scores = a.stacked(d_scores.fill(is_hidden, 0))
            # A visible NaN in k has reached d_scores already, and a hidden one must reach nothing.
            dq = dq + d_scores @ defused(k)[0]
            spans = block.sequences, block.kv_heads, keys
            self.dk.add(spans, d_scores.swap() @ q)
            self.dv.add(spans, a.stacked(kept).swap() @ d_out)

        spans = block.sequences, block.q_heads, block.queries
        self.dq.add(spans, a.unstacked(dq * a.call.scale))
        if self.dbias is not None and d_biases:
            d_bias = concat(d_biases, 3)
            if self.p.shape(a.call.bias)[3] != 1 and d_bias.shape[3] < sizes.keys:
                seen = np.concatenate([*map(indices_of, block.key_tiles)])
                d_bias = d_bias.full((*d_bias.shape[:3], sizes.keys), 0).put(seen, d_bias, 3)
            self.dbias.add(spans, d_bias)
        if a.call.sinks is not None:
            self.dsinks.add(spans, -(a.sink().row_max - row_max).exp() / row_sum * expected)

    def result(self) -> AttentionGradients:
        p, forward = self.p, self.call.forward
        dq, dk, dv = (each.result(forward.dtype) for each in (self.dq, self.dk, self.dv))
        dbias = None if self.dbias is None else self.dbias.result(p.dtype_of(forward.bias))
        dsinks = None
        if forward.sinks is not None:
            dsinks = self.dsinks.result(p.dtype_of(forward.sinks))
            dsinks = p.reshape(dsinks, p.shape(forward.sinks))
        return AttentionGradients(dq, dk, dv, dbias, dsinks)


def _normaliser(a: BlockAttention, lse: Expr) -> tuple[Expr, Expr]:
    """`(row_max, row_sum)` such that a weight is `exp(score - row_max) / row_sum`.

    Every row is summed afresh, since asking whether any lse is coarse would wait for the device.
    """
    state = a.normaliser()
    is_coarse = abs(safe_max(lse)).maximum(COARSE_LSE).equals(abs(lse))
    return safe_max(state.row_max.where(is_coarse, lse)), state.row_sum.where(is_coarse, 1)


def attention_vjp(context: Context, call: AttentionVjpCall) -> AttentionGradients | ModGradients:
    p, forward = context.primitives, call.forward
    if packed.has_layout(forward):
        return packed.attention_vjp(context, call)
    vjp, mods = _Vjp(p, call), mods_of(p, forward)
    if mods and call.wants_dmod_arrays:
        mods.start_sums()
    for block in blocks_of(p, forward, mods):
        vjp.add_block(BlockAttention(p, forward, block))
    if not (mods and call.wants_dmod_arrays):
        return vjp.result()
    sums = p.from_numpy(mods.sums.astype(working_dtype(*p.dtypes)))
    return ModGradients(*vjp.result(), unpacked(p, mods.arrays, sums))


def _block_jvp(a: BlockAttention, call: AttentionJvpCall, d_floats: Any) -> tuple[Expr, Expr]:
    """With t a score's tangent, `d_out = E[t v + dv] - E[t] out`, where E is under the weights.

    So one online softmax over the columns `(v, t v + dv, t)` gives everything. Dropout multiplies
    v and dv, and leaves the last column alone.
    """
    block, dim = a.block, a.call.sizes.value_dim
    dq = a.stacked(a.rows_of(call.dq) * a.call.scale)
    sink = a.sink()
    sunk = sink.weighted if call.dsinks is None else sink.row_sum * a.per_head(call.dsinks)
    state = Partial(concat([dq.full((*a.shape, 2 * dim), 0), sunk], 3), sink.row_max, sink.row_sum)
    for keys in block.key_tiles:
        k = a.read(0, keys)
        dk, dv = (
            part(k.wrap(x), block.sequences, block.kv_heads, keys).cast(a.dtype)
            for x in (call.dk, call.dv)
        )
        (v, marks), (dv, dv_marks) = a.guarded(a.read(1, keys), keys), a.guarded(dv, keys)
        scores, tanh, modded = a.scores(k, keys, marks)
        tangents = a.unstacked(dq @ k.swap() + a.products(a.q, dk, dv_marks))
        if tanh is not None:
            tangents = tangents * (1 - tanh * tanh)
        if call.dbias is not None:
            tangents = tangents + a.per_score(call.dbias, keys)
        tangents = tangents if modded is None else modded.pushed(tangents, d_floats)
        tile = unnormalised(scores)
        weights = a.stacked(tile.weighted)
        moved = a.stacked((tile.weighted * tangents).fill(scores.equals(-math.inf), 0))
        total = moved.sum(-1)
        if (factors := a.dropout_factors(keys)) is not None:
            weights, moved = weights * a.stacked(factors), moved * a.stacked(factors)
        columns = concat([weights @ v, moved @ v + weights @ dv, total], 3)
        state = state.merged(tile._replace(weighted=a.unstacked(columns)))
    means = state.result()[0]
    out, moved, shift = (
        means.slice(3, range(*ends)) for ends in ((0, dim), (dim, 2 * dim), (2 * dim, 2 * dim + 1))
    )
    return out, moved - shift * out


def attention_jvp(context: Context, call: AttentionJvpCall) -> tuple[Any, Any]:
    if packed.has_layout(call.forward):
        return packed.attention_jvp(context, call)
    p, forward, sizes = context.primitives, call.forward, call.forward.sizes
    shape = sizes.batch, sizes.q_heads, sizes.queries, sizes.value_dim
    out, d_out = (TileSums(p, shape, forward.dtype) for _ in range(2))
    mods = mods_of(p, forward)
    d_floats = mods.on_host(call.dmod_arrays) if mods and call.dmod_arrays else None
    for block in blocks_of(p, forward, mods):
        tiles = _block_jvp(BlockAttention(p, forward, block), call, d_floats)
        for whole, tile in zip((out, d_out), tiles, strict=True):
            whole.add((block.sequences, block.q_heads, block.queries), tile)
    return out.result(forward.dtype), d_out.result(forward.dtype)
