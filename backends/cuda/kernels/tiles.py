"""Which tiles a program visits, and how it reads and writes them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import records
from .records import Bounds, Column, Task, Terms, View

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
    return (opaque ^ OPAQUE_BIT) >> 1


@triton.jit
def row_bounds(terms: Terms, batch: tl.tensor, uniform: Bounds) -> Bounds:
    bounds = uniform
    if terms.table is not None:
        line = terms.table.data + batch * terms.table.batch
        origin = tl.load(line + 4).to(tl.float32, bitcast=True)
        bounds = Bounds(
            tl.load(line), tl.load(line + 1), tl.load(line + 2), tl.load(line + 3), origin
        )
    return bounds


@triton.jit
def first_tokens(terms: Terms, batch: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a sequence's queries and keys begin."""
    first_query, first_key = 0, 0
    if terms.tasks is not None:
        line = terms.table.data + batch * terms.table.batch
        first_query, first_key = tl.load(line + FIRST_QUERY), tl.load(line + FIRST_KEY)
    return first_query, first_key


@triton.jit
def own_task(terms: Terms, kv_heads: tl.tensor, blocks: tl.tensor, BACKWARDS: tl.constexpr) -> Task:
    """Listed by the host for packed sequences, and otherwise given by the place in the grid."""
    program = tl.program_id(0)
    nth = program % blocks
    if terms.tasks is not None:
        line = terms.tasks + nth.to(tl.int64) * TASK_FIELDS
        sequence, first_part = tl.load(line).to(tl.int64), tl.load(line + 4)
        task = Task(sequence, tl.load(line + 1), tl.load(line + 2), tl.load(line + 3), first_part)
    else:
        sequence = (program // blocks // kv_heads).to(tl.int64)
        tile = blocks - 1 - nth if BACKWARDS else nth
        task = Task(sequence, tile, tl.program_id(1), tl.num_programs(1), 0)
    return task


@triton.jit
def query_block(
    terms: Terms, kv_heads: tl.tensor, blocks: tl.tensor, uniform: Bounds, P: tl.constexpr
) -> Block:
    # Neighbouring programs share K and V in L2, and causal attention's longest ones start first.
    task = own_task(terms, kv_heads, blocks, True)
    batch, start = task.sequence, task.tile * P.rows
    pair = tl.program_id(0) // blocks
    kv_head = (pair % kv_heads).to(tl.int64)
    bounds = row_bounds(terms, batch, uniform)
    first_query, first_key = first_tokens(terms, batch)
    row = start + tl.arange(0, P.rows)
    query, member = row // P.group, row % P.group
    index = (pair.to(tl.int64) * P.group + member) * uniform.queries + (first_query + query)
    head = kv_head * P.group + member
    live = query < bounds.queries
    exists = query < uniform.queries if terms.tasks is None else live
    return Block(
        batch, kv_head, start, first_query, first_key, bounds, head, query, index, exists, live
    )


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
    bounds = block.bounds
    top = block.start // P.group
    bottom = tl.minimum((block.start + (P.rows - 1)) // P.group, bounds.queries - 1)
    keys = tl.where(top <= bottom, bounds.keys, 0)
    if terms.positions is not None:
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
def load_rows(x: View, block: Block, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """`[rows, WIDTH]` of a tensor shaped like q, with zeros where there is nothing."""
    column = tl.arange(0, WIDTH)[None, :]
    pointers = entries(x, block.batch, block.head, block.first_query + block.query)
    pointers = pointers[:, None] + column
    return tl.load(pointers, block.live[:, None] & (column < DIM), 0.0)


@triton.jit
def store_rows(
    data: tl.tensor, index: tl.tensor, exists: tl.tensor, tile: tl.tensor, DIM: tl.constexpr
) -> None:
    """Into rows `index` of a contiguous `[..., DIM]`."""
    column = tl.arange(0, tile.shape[1])[None, :]
    tl.store(data + (index * DIM)[:, None] + column, tile, exists[:, None] & (column < DIM))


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
    DIM: tl.constexpr,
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
        tile = load_masked(entries(x, batch, head, start) + within, inside, column, DIM)
    return tile


@triton.jit
def load_masked(
    pointers: tl.tensor, inside: tl.tensor, column: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    if inside is not None:
        tile = tl.load(pointers, inside[:, None] & (column < DIM), 0.0)
    elif column.shape[1] != DIM:
        tile = tl.load(pointers, column < DIM, 0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def page_slots(
    terms: Terms, block: Block, key: tl.tensor, P: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each key's page, and its slot there. Those of a key past the sequence must not be read."""
    line = terms.table.data + block.batch * terms.table.batch
    place = tl.load(line + FIRST_KEY) + key
    page = tl.load(line + PAGES + place // P.page_size, key < block.bounds.keys, 0)
    return page, place % P.page_size


@triton.jit
def load_slots(
    pool: View,
    block: Block,
    page: tl.tensor,
    slot: tl.tensor,
    inside: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    column = tl.arange(0, WIDTH)[None, :]
    if P.strided_pages:
        tokens = entries(pool, page.to(tl.int64), block.kv_head, slot)
        pointers = tokens[:, None] + column.to(tl.int64) * pool.column
    else:
        tokens = (page * P.page_size + slot).to(tl.int64) * DIM
        pointers = (pool.data + block.kv_head * pool.head + tokens)[:, None] + column
    return load_masked(pointers, inside, column, DIM)
