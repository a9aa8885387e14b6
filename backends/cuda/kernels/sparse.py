"""Key ranges, block masks and mask mods: which tiles they leave, and which scores of an edge.

A program takes its tiles in *stretches* of 64. It first looks at the whole of a stretch, and notes
in one 64-bit word the tiles that are wholly visible, and in another the edges. Its loops then go
from one set bit to the next. So a hidden tile costs no load and no product, and no list of tiles is
stored. Without either option there is one stretch, and all of this compiles to nothing. With only
one of them, the other is a null pointer, and hides nothing.
"""

import triton
import triton.language as tl

from .mod_ops import indices
from .records import BlockMask, Bounds, Sizes, Terms
from .tiles import Block, Span, is_given, key_span, nth_tile, part_of, quotient, revealed, within

BEYOND_ALL_KEYS = tl.constexpr(2**30)
WORD = tl.constexpr(64)
LANES = tl.constexpr(16)
"""How many ranges, or entries of a block mask, are looked at at once for each tile."""


@triton.jit
def _ranges(
    terms: Terms, batch: tl.tensor, first_query: tl.tensor, query: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    pair = terms.ranges.data + batch * terms.ranges.batch + 2 * (first_query + query)
    has_ranges = is_given(terms.ranges.data)
    return tl.load(pair, has_ranges, 0), tl.load(pair + 1, has_ranges, BEYOND_ALL_KEYS)


@triton.jit
def _block_sizes(mask: BlockMask) -> tuple[tl.tensor, tl.tensor]:
    return revealed(mask.queries).to(tl.int32), revealed(mask.keys).to(tl.int32)


@triton.jit
def _attends(
    mask: BlockMask, batch: tl.tensor, head: tl.tensor, down: tl.tensor, across: tl.tensor
) -> tl.tensor:
    line = batch * revealed(mask.batch) + head * revealed(mask.head) + down * revealed(mask.down)
    return tl.load(mask.data + line + across * revealed(mask.across), is_given(mask.data), 1) != 0


@triton.jit
def allowed(
    visible: tl.tensor,
    terms: Terms,
    batch: tl.tensor,
    first_query: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    tile_start: tl.tensor,
    key: tl.tensor,
    bounds: Bounds,
    P: tl.constexpr,
) -> tl.tensor:
    """`visible`, less what the two options hide. `tile_start` is the tile's first key."""
    start, stop = _ranges(terms, batch, first_query, tl.minimum(query, bounds.queries - 1))
    visible &= within(key, start, stop)

    block_queries, block_keys = _block_sizes(terms.blocks)
    down = tl.minimum(query, bounds.queries - 1) // block_queries
    across = (tile_start if P.wide_blocks else tl.minimum(key, bounds.keys - 1)) // block_keys
    visible &= _attends(terms.blocks, batch, head, down, across)

    return visible


@triton.jit
def visible_span(terms: Terms, block: Block, P: tl.constexpr) -> Span:
    """`key_span`, cut down to the least start and the greatest stop of the block's ranges."""
    span = key_span(terms, block, P)
    if P.sparse:
        query = tl.maximum(tl.minimum(block.query, block.bounds.queries - 1), 0)
        start, stop = _ranges(terms, block.batch, block.first_query, query)
        span = part_of(span, tl.min(start, 0) // P.keys, tl.cdiv(tl.max(stop, 0), P.keys))
    return span


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), 0) > 0


@triton.jit
def _sight(
    terms: Terms,
    batch: tl.tensor,
    kv_head: tl.tensor,
    first_query: tl.tensor,
    row: tl.tensor,
    left: tl.tensor,
    bounds: Bounds,
    sizes: Sizes,
    P: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For each tile of a stretch, whether the options leave any of its scores, and whether all.

    `row` and `left` are the tiles' first rows and first keys. One is `[1, WORD]` and one a scalar.
    """
    top = quotient(row, sizes.by_group)
    bottom = tl.minimum(quotient(row + (P.rows - 1), sizes.by_group), bounds.queries - 1)
    right = tl.minimum(left + P.keys, bounds.keys) - 1
    reach = (sizes.group + (P.rows - 2)) // sizes.group  # from `top` to `bottom`, at most
    lane = tl.arange(0, LANES)[:, None]
    hides = tl.full([LANES, WORD], False, tl.int1)
    shows = tl.full([LANES, WORD], False, tl.int1)
    for first in tl.range(0, reach + 1, LANES, num_stages=1):
        start, stop = _ranges(terms, batch, first_query, tl.minimum(top + first + lane, bottom))
        shows |= (start <= right) & (stop > left)
        hides |= (start > left) | (stop <= right)
    some = _any(shows)

    block_queries, block_keys = _block_sizes(terms.blocks)
    top, bottom = top // block_queries, bottom // block_queries
    left, right = left // block_keys, right // block_keys
    height = (reach + block_queries - 1) // block_queries + 1
    width = (P.keys - 2 + block_keys) // block_keys + 1
    heads = tl.where(revealed(terms.blocks.head) == 0, 1, sizes.group)
    shows = tl.full([LANES, WORD], False, tl.int1)
    for first in tl.range(0, heads * height * width, LANES, num_stages=1):
        nth = first + lane
        head = kv_head * sizes.group + nth // (height * width) % heads
        down = tl.minimum(top + nth // width % height, bottom)
        attends = _attends(terms.blocks, batch, head, down, tl.minimum(left + nth % width, right))
        shows |= attends
        hides |= ~attends
    some &= _any(shows)

    return some, ~_any(hides)


@triton.jit
def _left_by_mod(
    some: tl.tensor,
    span: Span,
    first: tl.tensor,
    terms: Terms,
    batch: tl.tensor,
    kv_head: tl.tensor,
    start: tl.tensor,
    bounds: Bounds,
    sizes: Sizes,
    P: tl.constexpr,
    OF_KEYS: tl.constexpr,
) -> tl.tensor:
    """`some`, less the tiles that a mask mod empties. `start` is the program's first row or key."""
    if P.mods is not None:  # noqa: SIM102 - Triton would read the field of a None.
        if P.mods.has_mask:
            for nth in tl.range(0, tl.minimum(span.end - first, WORD), num_stages=1):
                is_own = tl.arange(0, WORD) == nth
                if _any(some & is_own):
                    row = tl.arange(0, P.rows) + (start if OF_KEYS else (first + nth) * P.rows)
                    key = tl.arange(0, P.keys) + ((first + nth) * P.keys if OF_KEYS else start)
                    query, position = quotient(row, sizes.by_group), key
                    if terms.positions is not None:
                        line = terms.positions.data + batch * terms.positions.batch
                        position = tl.load(line + key, key < bounds.keys, 0)
                    head = kv_head * sizes.group + (row - query * sizes.group)
                    b, h, i, j = indices(
                        terms.mods, batch, head[:, None], query[:, None], position[None, :]
                    )
                    exists = (query < bounds.queries)[:, None] & (key < bounds.keys)[None, :]
                    shown = exists & P.mods.shows(terms.mods, b, h, i, j)
                    some &= ~is_own | _any(tl.max(shown.to(tl.int32), 1) > 0)
    return some


@triton.jit
def stretch_count(span: Span, P: tl.constexpr) -> tl.tensor:
    return tl.cdiv(span.end - span.begin, WORD) if P.sparse else 1


@triton.jit
def _stretch(
    span: Span, first: tl.tensor, some: tl.tensor, every: tl.tensor
) -> tuple[Span, tl.tensor, tl.tensor]:
    tile = first + tl.arange(0, WORD)
    seen = some & (tile < span.end)
    whole = seen & every & (tile >= span.inner) & (tile < span.inner_end)
    bit = tl.full([WORD], 1, tl.int64) << tl.arange(0, WORD).to(tl.int64)
    inners, visited = tl.sum(tl.where(whole, bit, 0), 0), tl.sum(tl.where(seen, bit, 0), 0)
    inner_end, end = first + tl.sum(whole.to(tl.int32), 0), first + tl.sum(seen.to(tl.int32), 0)
    return Span(first, first, inner_end, end), inners, visited ^ inners


@triton.jit
def key_stretch(
    span: Span, nth: tl.tensor, terms: Terms, block: Block, P: tl.constexpr
) -> tuple[Span, tl.tensor, tl.tensor]:
    """A span that counts the stretch's tiles, and the words of its inner tiles and of its edges."""
    inners, edges = 0, 0
    if P.sparse:
        first = span.begin + nth * WORD
        left = (first + tl.arange(0, WORD))[None, :] * P.keys
        some, every = _sight(
            terms, block.batch, block.kv_head, block.first_query,
            block.start, tl.minimum(left, block.bounds.keys - 1), block.bounds, block.sizes, P,
        )  # fmt: skip
        some = _left_by_mod(
            some, span, first, terms, block.batch, block.kv_head,
            block.start, block.bounds, block.sizes, P, True,
        )  # fmt: skip
        span, inners, edges = _stretch(span, first, some, every)
    return span, inners, edges


@triton.jit
def row_stretch(
    span: Span,
    nth: tl.tensor,
    terms: Terms,
    batch: tl.tensor,
    kv_head: tl.tensor,
    first_query: tl.tensor,
    left: tl.tensor,
    bounds: Bounds,
    sizes: Sizes,
    P: tl.constexpr,
) -> tuple[Span, tl.tensor, tl.tensor]:
    """Like `key_stretch`, for the tiles of rows that see the keys from `left` on."""
    inners, edges = 0, 0
    if P.sparse:
        first = span.begin + nth * WORD
        row = (first + tl.arange(0, WORD))[None, :] * P.rows
        some, every = _sight(terms, batch, kv_head, first_query, row, left, bounds, sizes, P)
        some = _left_by_mod(some, span, first, terms, batch, kv_head, left, bounds, sizes, P, False)
        span, inners, edges = _stretch(span, first, some, every)
    return span, inners, edges


@triton.jit
def next_tile(
    span: Span, step: tl.tensor, word: tl.tensor, P: tl.constexpr, EDGE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tile for this step of a loop, and what is then left of the word."""
    if P.sparse:
        lowest = word & (0 - word)
        exponent = lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255
        tile = span.begin + (exponent - 127)
        word ^= lowest
    else:
        tile = nth_tile(span, step, EDGE)
    return tile, word
