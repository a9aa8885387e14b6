"""Steps 1 to 4 of the contract, shared by every kernel so that they agree on each score."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ....backend_api import dtypes
from .dropout import stays
from .mod_ops import indices
from .records import Bounds, Layout, Pairs, PerHead, Terms
from .sparse import allowed
from .tiles import Block, is_given, revealed, where_given, within

INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
STRIDED, WIDE = tl.constexpr(Layout.STRIDED), tl.constexpr(Layout.WIDE)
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
def safe_max(row_max: tl.tensor) -> tl.tensor:
    """What to take from scores before exp. In an empty row, -inf less -inf would be NaN."""
    return tl.where(row_max == -INF, 0.0, row_max)


@triton.jit
def per_head(x: PerHead, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    """It is 0 if `x` is null."""
    places = x.data + (batch * revealed(x.batch) + head * revealed(x.head))
    return saturated(tl.load(places, is_given(x.data), 0.0))


@triton.jit
def pairs(
    x: Pairs,
    batch: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Pointers into a tensor shaped like the scores."""
    line = batch * revealed(x.batch) + head * revealed(x.head) + query * revealed(x.query)
    if LAYOUT == WIDE:
        line *= 16
    return x.data + line + (key * revealed(x.key) if LAYOUT == STRIDED else key)


@triton.jit
def _entries(
    bias: Pairs,
    batch: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    inside: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    places = pairs(bias, batch, head, query, key, P.pairs)
    return saturated(tl.load(places, where_given(bias.data, inside, P), 0.0))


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
    MODDED: tl.constexpr = True,
) -> tuple[tl.tensor, tl.tensor]:
    """Scores, -inf where hidden, and the derivative of the softcap and the mods, or a scalar 1.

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
            keys = (bounds.keys + 15) // 16 * 16 if P.pairs == WIDE else bounds.keys
            inside = (query < bounds.queries) & (key < keys)
        if terms.bias is not None:
            bias = _entries(terms.bias, batch, head, query, key, inside, P)
            if terms.extra_bias is not None:
                bias += _entries(terms.extra_bias, batch, head, query, key, inside, P)
            scores += bias
            visible &= bias != -INF
        if terms.mask is not None:
            places = pairs(terms.mask, batch, head, query, key, P.pairs)
            visible &= tl.load(places, where_given(terms.mask.data, inside, P), 1) != 0
        if MODDED and P.mods is not None:
            b, h, i, j = indices(terms.mods, batch, head, query, position)
            if P.mods.has_mask:
                visible &= P.mods.shows(terms.mods, b, h, i, j)
            modded, mod_slope = P.mods.score(scores, terms.mods, b, h, i, j)
            scores, slope = tl.zeros_like(scores) + modded, slope * mod_slope
        scores = tl.where(visible, scores, -INF)
    return scores, slope


@triton.jit
def block_scores(
    products: tl.tensor,
    terms: Terms,
    block: Block,
    tile: tl.tensor,
    key: tl.tensor,
    P: tl.constexpr,
    EDGE: tl.constexpr,
    MODDED: tl.constexpr = True,
) -> tuple[tl.tensor, tl.tensor]:
    """`adjusted`, for a tile of `[rows, keys]`."""
    bounds, query, head = block.bounds, block.query[:, None], block.head[:, None]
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
    return adjusted(
        products, terms, block.batch, head, query, key, position, bounds, visible, P, MODDED
    )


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
