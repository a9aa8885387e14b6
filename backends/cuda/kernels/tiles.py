"""Which tiles a program visits, and how it reads and writes them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import records
from .records import Bounds, Column, Pairs, Sizes, Task, Terms, View

FIRST_QUERY = tl.constexpr(Column.FIRST_QUERY)
FIRST_KEY = tl.constexpr(Column.FIRST_KEY)
PAGES = tl.constexpr(Column.PAGES)
TASK_FIELDS = tl.constexpr(len(Task._fields))
OPAQUE_BIT = tl.constexpr(records.OPAQUE_BIT)


class Block(NamedTuple):
    """The rows of one program. Scalars, and then vectors with an entry a row."""

    batch: Any  # the sequence. Packed arrays have a batch stride of 0.
    kv_head: Any
    start: Any  # the first row
    first_query: Any  # where the sequence begins along the token axes
    first_key: Any
    bounds: Bounds
    sizes: Sizes
    head: Any
    query: Any  # within the sequence
    index: Any  # into a contiguous [B, Hq, L]
    exists: Any  # The row is this program's to write.
    live: Any  # It is within `q_lengths` too.


class Span(NamedTuple):
    """In tiles. Those from `inner` to `inner_end` are wholly visible, and the others are edges."""

    begin: Any
    inner: Any
    inner_end: Any
    end: Any


@triton.jit
def revealed(opaque: tl.tensor) -> tl.tensor:
    return (opaque - OPAQUE_BIT) >> 1


@triton.jit
def _narrowed(opaque: tl.tensor) -> tl.tensor:
    return (opaque >> 1).to(tl.int32)


@triton.jit
def revealed_sizes(x: Sizes, P: tl.constexpr) -> Sizes:
    return Sizes(
        _narrowed(x.kv_heads), _narrowed(x.blocks), _narrowed(x.queries), _narrowed(x.keys),
        _narrowed(x.low), _narrowed(x.high), _narrowed(x.line),
        _narrowed(x.group), _narrowed(x.query_rows), revealed(x.by_group), _narrowed(x.listed),
        _narrowed(x.page), revealed(x.by_page),
        _narrowed(x.dim) * P.grain, _narrowed(x.value_dim) * P.grain,
    )  # fmt: skip


@triton.jit
def quotient(x: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """`x // divisor` for an x from 0 up, in three instructions where a division takes twenty."""
    high = tl.umulhi((x + x).to(tl.uint32), reciprocal.to(tl.uint32))
    return (high >> (reciprocal >> 32).to(tl.uint32)).to(tl.int32)


@triton.jit
def is_given(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) != 0


@triton.jit
def where_given(pointer: tl.tensor, inside: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The mask of a load from an option that may be null if it is `bundled`."""
    return inside & is_given(pointer) if P.bundled else inside


@triton.jit
def is_packed(terms: Terms) -> tl.tensor:
    return False if terms.tasks is None else is_given(terms.tasks)


@triton.jit
def row_bounds(terms: Terms, sizes: Sizes, batch: tl.tensor) -> Bounds:
    line, is_listed = terms.table + batch * sizes.line, is_given(terms.table)
    origin = (sizes.keys - sizes.queries).to(tl.float32).to(tl.int32, bitcast=True)
    return Bounds(
        tl.load(line, is_listed, sizes.queries),
        tl.load(line + 1, is_listed, sizes.keys),
        tl.load(line + 2, is_listed, sizes.low),
        tl.load(line + 3, is_listed, sizes.high),
        tl.load(line + 4, is_listed, origin).to(tl.float32, bitcast=True),
    )


@triton.jit
def first_tokens(terms: Terms, sizes: Sizes, batch: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a sequence's queries and keys begin."""
    first_query, first_key = 0, 0
    if terms.tasks is not None:
        line = terms.table + batch * sizes.line
        first_query = tl.load(line + FIRST_QUERY, is_packed(terms), 0)
        first_key = tl.load(line + FIRST_KEY, is_packed(terms), 0)
    return first_query, first_key


@triton.jit
def own_task(terms: Terms, sizes: Sizes, BACKWARDS: tl.constexpr) -> Task:
    """Listed by the host for packed sequences, and otherwise given by the place in the grid.

    Neighbouring programs share K and V in L2, and causal attention's longest ones start first.
    """
    program = tl.program_id(0)
    nth = program % sizes.blocks
    sequence = program // sizes.blocks // sizes.kv_heads
    tile = sizes.blocks - 1 - nth if BACKWARDS else nth
    split, splits, first_part = tl.program_id(1), tl.num_programs(1), 0
    if terms.tasks is not None:
        line, is_listed = terms.tasks + nth.to(tl.int64) * TASK_FIELDS, is_packed(terms)
        sequence, tile = tl.load(line, is_listed, sequence), tl.load(line + 1, is_listed, tile)
        split, splits = tl.load(line + 2, is_listed, split), tl.load(line + 3, is_listed, splits)
        first_part = tl.load(line + 4, is_listed, 0)
    return Task(sequence.to(tl.int64), tile, split, splits, first_part)


@triton.jit
def query_block(terms: Terms, sizes: Sizes, task: Task, P: tl.constexpr) -> Block:
    batch, start = task.sequence, task.tile * P.rows
    pair = tl.program_id(0) // sizes.blocks
    kv_head = (pair % sizes.kv_heads).to(tl.int64)
    bounds = row_bounds(terms, sizes, batch)
    first_query, first_key = first_tokens(terms, sizes, batch)
    row = start + tl.arange(0, P.rows)
    query = quotient(row, sizes.by_group)
    member = row - query * sizes.query_rows
    index = (pair.to(tl.int64) * sizes.group + member) * sizes.queries + (first_query + query)
    head = kv_head * sizes.group + member
    live = query < bounds.queries
    exists = query < tl.where(is_packed(terms), bounds.queries, sizes.queries)
    if terms.indices is not None:
        live, exists = live & (member < sizes.group), exists & (member < sizes.group)
        head = kv_head * sizes.group + tl.minimum(member, sizes.group - 1)
    return Block(
        batch, kv_head, start, first_query, first_key, bounds, sizes,
        head, query, index, exists, live,
    )  # fmt: skip


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def within(x: tl.tensor, first: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """`first <= x < stop`, in one comparison an element."""
    return (x - first).to(tl.uint32) < tl.maximum(stop - first, 0).to(tl.uint32)


@triton.jit
def part_of(span: Span, begin: tl.tensor, end: tl.tensor) -> Span:
    begin = clamp(begin, span.begin, span.end)
    end = clamp(end, begin, span.end)
    return Span(begin, clamp(span.inner, begin, end), clamp(span.inner_end, begin, end), end)


@triton.jit
def as_edges(span: Span) -> Span:
    return Span(span.begin, span.end, span.end, span.end)


@triton.jit
def tiles_between(
    first: tl.tensor, stop: tl.tensor, full: tl.tensor, full_stop: tl.tensor, SIZE: tl.constexpr
) -> Span:
    """The tiles that hold `first` to `stop`, of which `full` to `full_stop` need no mask."""
    begin = first // SIZE
    end = tl.where(first < stop, (stop + (SIZE - 1)) // SIZE, begin)
    inner = clamp((full + (SIZE - 1)) // SIZE, begin, end)
    return Span(begin, inner, clamp(full_stop // SIZE, inner, end), end)


@triton.jit
def key_span(terms: Terms, block: Block, P: tl.constexpr) -> Span:
    bounds, by_group = block.bounds, block.sizes.by_group
    top = quotient(block.start, by_group)
    bottom = tl.minimum(quotient(block.start + (P.rows - 1), by_group), bounds.queries - 1)
    keys = tl.where(top <= bottom, bounds.keys, 0)
    if terms.indices is not None:  # The tiles are then those of the query's list.
        first, stop = keys * 0, tl.where(keys > 0, block.sizes.listed, 0)
    elif terms.positions is not None:
        first, stop = keys * 0, keys
    else:
        first, stop = tl.maximum(top + bounds.low, 0), tl.minimum(bottom + bounds.high + 1, keys)
    if P.all_edges:
        full, full_stop = first, first
    else:
        full, full_stop = bottom + bounds.low, tl.minimum(top + bounds.high + 1, keys)
    return tiles_between(first, stop, full, full_stop, P.keys)


@triton.jit
def tile_count(span: Span, EDGE: tl.constexpr) -> tl.tensor:
    count = span.inner_end - span.inner
    if EDGE:
        count = span.end - span.begin - count
    return count


@triton.jit
def nth_tile(span: Span, step: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    """One loop takes the edges on both sides, by jumping over the tiles between."""
    if EDGE:
        tile = span.begin + step
        tile = tl.where(tile < span.inner, tile, tile + (span.inner_end - span.inner))
    else:
        tile = span.inner + step
    return tile


@triton.jit
def entries(x: View, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Pointers to column 0. `batch` and `head` are int64."""
    return x.data + (batch * x.batch + head * x.head + token.to(tl.int64) * x.token)


@triton.jit
def load_rows(x: View, block: Block, dim: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`[rows, WIDTH]` of a tensor shaped like q, with zeros where there is nothing."""
    return load_columns(x, block, tl.arange(0, WIDTH)[None, :], dim)


@triton.jit
def load_columns(x: View, block: Block, column: tl.tensor, dim: tl.tensor) -> tl.tensor:
    pointers = entries(x, block.batch, block.head, block.first_query + block.query)
    return tl.load(pointers[:, None] + column, block.live[:, None] & (column < dim), 0.0)


@triton.jit
def store_rows(
    data: tl.tensor, index: tl.tensor, exists: tl.tensor, tile: tl.tensor, dim: tl.tensor
) -> None:
    """Into rows `index` of a contiguous `[..., dim]`."""
    column = tl.arange(0, tile.shape[1])[None, :]
    tl.store(data + (index * dim)[:, None] + column, tile, exists[:, None] & (column < dim))


@triton.jit
def copy_in(
    x: tl.tensor_descriptor, batch: tl.tensor, head: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """A tile by TMA, which fills in zeros beyond the tensor."""
    return x.load([batch.to(tl.int32), head.to(tl.int32), row, column])


@triton.jit
def load_tokens(
    x: View,
    batch: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    inside: tl.tensor,
    COUNT: tl.constexpr,
    dim: tl.tensor,
    WIDTH: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """`[COUNT, WIDTH]` from token `start` on. `inside` is None if all of them may be read."""
    if TMA:
        tile = copy_in(x, batch, head, start, 0).reshape(COUNT, WIDTH)
    else:
        # Only the tile's corner is found in 64 bits. The host sees to it that the rest fits 32.
        column = tl.arange(0, WIDTH)[None, :]
        within = tl.arange(0, COUNT)[:, None] * x.token + column * x.column
        tile = load_masked(entries(x, batch, head, start) + within, inside, column, dim)
    return tile


@triton.jit
def load_masked(
    pointers: tl.tensor, inside: tl.tensor, column: tl.tensor, dim: tl.tensor
) -> tl.tensor:
    return tl.load(
        pointers, column < dim if inside is None else inside[:, None] & (column < dim), 0.0
    )


@triton.jit
def listed_keys(indices: Pairs, block: Block, place: tl.tensor) -> tl.tensor:
    """The keys at these places of the sorted list of the block's one query.

    An entry that repeats the one before it, or that names no key, gives the end of the keys.
    """
    query = block.first_query + quotient(block.start, block.sizes.by_group)
    line = block.batch * revealed(indices.batch) + block.kv_head * revealed(indices.head)
    pointers = indices.data + (line + query * revealed(indices.query)) + place
    exists = place < block.sizes.listed
    key, before = tl.load(pointers, exists, -1), tl.load(pointers - 1, exists & (place > 0), -1)
    return tl.where(within(key, 0, block.bounds.keys) & (key != before), key, block.bounds.keys)


@triton.jit
def page_slots(
    terms: Terms, block: Block, key: tl.tensor, P: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each key's page, and its slot there. Those of a key past the sequence must not be read."""
    line = terms.table + block.batch * block.sizes.line
    place = tl.load(line + FIRST_KEY) + key
    if P.pool_page:
        nth, slot = place // P.pool_page, place % P.pool_page
    else:
        nth = quotient(place, block.sizes.by_page)
        slot = place - nth * block.sizes.page
    return tl.load(line + PAGES + nth, key < block.bounds.keys, 0), slot


@triton.jit
def load_slots(
    pool: View,
    block: Block,
    page: tl.tensor,
    slot: tl.tensor,
    inside: tl.tensor,
    dim: tl.tensor,
    column: tl.tensor,
    stop: tl.tensor,
    P: tl.constexpr,
    INT4: tl.constexpr,
) -> tl.tensor:
    """These columns, up to `stop`, of vectors of size `dim`. A plain sequence is one page."""
    if P.pool_page:
        tokens = (page * P.pool_page + slot).to(tl.int64) * ((dim + 1) >> 1 if INT4 else dim)
        item = column >> 1 if INT4 else column
        pointers = (pool.data + block.kv_head * pool.head + tokens)[:, None] + item
    else:
        tokens = entries(pool, page.to(tl.int64), block.kv_head, slot)
        pointers = tokens[:, None] + column.to(tl.int64) * pool.column
    tile = load_masked(pointers, inside, column, stop)
    if INT4:
        codes = tile.to(tl.int32) >> (column & 1) * 4 & 15
        tile = tl.where(column < stop, codes.to(tl.float32) - 7.5, 0.0)
    return tile
