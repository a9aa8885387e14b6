"""Steps 1 to 4 of the contract, shared by every kernel so that they agree on each score."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ....backend_api import dtypes
from .dropout import stays
from .records import Bounds, Terms, View
from .sparse import allowed
from .tiles import Block, entries, within

INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
FLOAT32_MAX = tl.constexpr(dtypes.FLOAT32_MAX)


@triton.jit
def tanh(x: tl.tensor, QUICK: tl.constexpr) -> tl.tensor:
    """The quick one is a single instruction, good to 11 bits."""
    if QUICK:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        y = libdevice.tanh(x)
    return y


@triton.jit
def saturated(x: tl.tensor) -> tl.tensor:
    """As float32. Finite values stay finite, since -inf would hide a key."""
    if x.dtype == tl.float64:
        size = tl.abs(x)
        x = tl.where((size > FLOAT32_MAX) & (size < INF), x / size * FLOAT32_MAX, x)
    return x.to(tl.float32)


@triton.jit
def only_finite(x: tl.tensor) -> tl.tensor:
    """For a product in which a hidden key has weight 0, which would not cancel a NaN."""
    return tl.where(tl.abs(x) < INF, x, tl.zeros_like(x))


@triton.jit
def safe_max(row_max: tl.tensor) -> tl.tensor:
    """What to take from scores before exp. In an empty row, -inf less -inf would be NaN."""
    return tl.where(row_max == -INF, 0.0, row_max)


@triton.jit
def per_head(x: View, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return saturated(tl.load(x.data + (batch * x.batch + head * x.head)))


@triton.jit
def pairs(
    x: View, batch: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """Pointers into a tensor shaped like the scores."""
    return entries(x, batch, head, query) + key.to(tl.int64) * x.column


@triton.jit
def adjusted(
    products: tl.tensor,
    terms: Terms,
    batch: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    position: tl.tensor,
    bounds: Bounds,
    visible: tl.tensor,
    P: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Scores, -inf where hidden, and the softcap's derivative (a scalar 1 if there is none).

    The indices broadcast to the tile, which may lie either way. `visible` is None in a tile that is
    no edge. If the plan defers the scale, the scores are still to be multiplied by it.
    """
    scores = products
    slope = 1.0
    if terms.softcap is not None:
        gain = tl.clamp(terms.scale / terms.softcap, -FLOAT32_MAX, FLOAT32_MAX)
        squashed = tanh(scores * gain, P.quick_tanh)
        scores = squashed * terms.softcap
        slope = 1 - squashed * squashed
    elif not P.defers_scale:
        scores *= terms.scale
    if terms.slopes is not None:
        distance = position.to(tl.float32) - (query.to(tl.float32) + bounds.origin)
        scores -= per_head(terms.slopes, batch, head) * tl.abs(distance)
    if visible is not None:
        if terms.bias is not None or terms.mask is not None:
            # Loads are wide only if their mask is seen to change at most every 16 keys.
            keys = (bounds.keys + 15) // 16 * 16 if P.even_keys else bounds.keys
            inside = (query < bounds.queries) & (key < keys)
        if terms.bias is not None:
            bias = saturated(tl.load(pairs(terms.bias, batch, head, query, key), inside, 0.0))
            if terms.extra_bias is not None:
                extra = tl.load(pairs(terms.extra_bias, batch, head, query, key), inside, 0.0)
                bias += saturated(extra)
            scores += bias
            visible &= bias != -INF
        if terms.mask is not None:
            visible &= tl.load(pairs(terms.mask, batch, head, query, key), inside, 0) != 0
        scores = tl.where(visible, scores, -INF)
    return scores, slope


@triton.jit
def block_scores(
    products: tl.tensor,
    terms: Terms,
    block: Block,
    tile: tl.tensor,
    P: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`adjusted`, for a tile of `[rows, keys]`."""
    bounds, query, head = block.bounds, block.query[:, None], block.head[:, None]
    key = tile * P.keys + tl.arange(0, P.keys)
    position = key
    if terms.positions is not None:
        line = terms.positions.data + block.batch * terms.positions.batch
        position = tl.load(line + key, key < bounds.keys, -1)
    key, position = key[None, :], position[None, :]
    visible = None
    if EDGE:
        stop = query + bounds.high + 1
        if terms.positions is None:
            stop = tl.minimum(stop, bounds.keys)
        first = tl.maximum(query + bounds.low, 0)
        visible = within(position, first, tl.where(block.live[:, None], stop, 0))
        if P.sparse:
            visible = allowed(
                visible, terms, block.batch, block.first_query,
                head, query, tile * P.keys, key, bounds, P,
            )  # fmt: skip
    return adjusted(products, terms, block.batch, head, query, key, position, bounds, visible, P)


@triton.jit
def block_stays(terms: Terms, block: Block, key: tl.tensor) -> tl.tensor:
    """Which weights of a tile of `[rows, keys]` dropout keeps."""
    head, query = block.head[:, None], block.query[:, None]
    return stays(terms.dropout, block.batch, head, query, key[None, :])


@triton.jit
def with_sink(
    row_max: tl.tensor, row_sum: tl.tensor, sink: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The new maximum and sum, what the keys' weights shrink by, and the sink's own weight."""
    top = tl.maximum(row_max, sink)
    base = safe_max(top)
    kept, sunk = tl.exp(row_max - base), tl.exp(sink - base)
    return top, row_sum * kept + sunk, kept, sunk
