"""Which launches an attention call takes, and the table that gives each threadgroup its work.

Each launch writes new arrays, so only the last one can write the output. Earlier ones leave
partial sums. The last one merges those and zeroes the padding, in threadgroups that follow any of
its own. So a long chunk beside some decodes is written once, straight into the output.
"""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ....backend_api.calls import AttentionSizes, HostInts
from ....backend_api.checks.arrays import MAX_POSITION
from ....backend_api.plan import AttentionPlan, key_splits
from ..primitives import from_host
from ..programs import DEVICE_ELEMENTS

_MOST_SPLITS = 128
_FEW_KEYS = 128  # Up to here, splitting would save less than the launch that merges costs.
_PADDING_TOKENS = 16  # that one threadgroup zeroes
_UNBOUNDED = 8 * MAX_POSITION


class Program(NamedTuple):
    """How an attention kernel of `msl/` divides the work."""

    name: str
    rows: int  # of a threadgroup
    widths: tuple[int, ...]  # that it is compiled for
    most_columns: int  # of V, in a threadgroup
    holds_queries: bool  # so its width must cover D too
    ample_threadgroups: int  # to fill a large GPU; keys are split until there are as many
    least_keys: int  # in a split

    def width(self, sizes: AttentionSizes) -> int:
        columns = min(sizes.value_dim, self.most_columns)
        needed = max(columns, sizes.head_dim if self.holds_queries else 0)
        return next((width for width in self.widths if width >= needed), self.widths[-1])

    def slices(self, sizes: AttentionSizes) -> int:
        """How many threadgroups share the columns of V."""
        if self is VJP:  # It shares out those of K too.
            return _pieces(max(sizes.head_dim, sizes.value_dim), self.width(sizes))
        return _pieces(sizes.value_dim, min(self.width(sizes), self.most_columns))


DECODE = Program(
    "decode", rows=4, widths=(64, 128, 256), most_columns=256, holds_queries=False,
    ample_threadgroups=1024, least_keys=32,
)  # fmt: skip
PREFILL = Program(
    "prefill", rows=32, widths=(32, 64, 80, 96, 128, 192, 256), most_columns=128,
    holds_queries=True, ample_threadgroups=256, least_keys=128,
)  # fmt: skip
VJP = Program(
    "vjp", rows=32, widths=(64, 96, 128), most_columns=128, holds_queries=True,
    ample_threadgroups=0, least_keys=0,
)  # fmt: skip
_MOST_DECODE_ROWS = 16
THREADS = 128
"""Of a threadgroup, in every kernel."""
_MERGE_COLUMNS = 32


# A launch's table is a header, its sequences, its tiles and its spans. plan.metal reads it.


class Header(NamedTuple):
    kv_heads: int
    group: int
    tokens: int
    keys: int
    head_dim: int
    value_dim: int
    left: int
    right: int
    table_width: int
    positions_width: int
    positions_at: int
    ranges_at: int
    is_last: bool
    with_max: bool
    sequences: int
    tiles: int


class Sequences(NamedTuple):
    queries: HostInts
    keys: HostInts
    offset: HostInts
    batch: HostInts
    first_token: HostInts
    first_slot: HostInts
    splits: HostInts
    first_partial: HostInts


class Tiles(NamedTuple):
    """Some rows of one sequence, over one split of their keys."""

    sequence: HostInts
    first_row: HostInts
    split: HostInts


class Spans(NamedTuple):
    """Tokens whose output is merged from partial sums. Padding has no splits, and so gives 0."""

    batch: HostInts
    first_token: HostInts
    tokens: HostInts
    splits: HostInts
    first_partial: HostInts


class Stage(NamedTuple):
    """One launch."""

    program: Program | None  # None for merge.metal
    table: mx.array
    threadgroups: tuple[int, int, int]
    partials: int  # how many lines of partial sums it leaves; 0 in the last stage


def most_decode_rows(sizes: AttentionSizes) -> int:
    """Of one sequence and KV head. More are better served by PREFILL's matrices.

    But PREFILL can't hold a head as wide as MLA's. It would load the queries again for each tile,
    and compute each score twice as often as DECODE does, so DECODE takes all of one query's heads.
    """
    is_wide = sizes.head_dim > PREFILL.widths[-1]
    return max(_MOST_DECODE_ROWS, sizes.q_heads // sizes.kv_heads if is_wide else 0)


def is_mixed(plan: AttentionPlan) -> bool:
    """Whether some sequences suit DECODE and others PREFILL."""
    return all(len(sequences) for sequences in plan.by_rows(most_decode_rows(plan.sizes)))


def stages(
    plan: AttentionPlan, programs: tuple[Program, ...], listed: int | None, may_split: bool = True
) -> list[Stage]:
    """`programs` is one for all the sequences, or `(DECODE, PREFILL)` for a mixed plan. `listed` is
    how many keys each query lists, if the call has `key_indices`.
    """
    if len(programs) == 1:
        shares: tuple[HostInts, ...] = plan.queries.nonzero()
    else:
        shares = plan.by_rows(most_decode_rows(plan.sizes))
    sizes, found, spans = plan.sizes, list[Stage](), _padding(plan)
    for program, chosen in zip(programs, shares, strict=True):
        if len(chosen) == 0:
            continue
        if listed is None:
            owners, row_tiles = plan.row_tiles(chosen, program.rows).T
            first_rows, keys = row_tiles * program.rows, plan.keys_in_sight(program.rows)
        else:
            owners, first_rows = _tiles_within_queries(plan, program.rows)
            keys = listed
        splits = _splits(plan, program, chosen, owners, keys if may_split else 0)
        partials = plan.queries * splits * sizes.q_heads
        ends = partials.cumsum()
        sequences = _sequences(plan, splits, ends - partials)
        each, split = _enumerated(splits[owners])
        tiles = Tiles(owners[each], first_rows[each], split)
        work = _lines(sequences), _lines(tiles)
        if program is programs[-1] and len(each) == len(owners):  # No keys are split.
            return [*found, _stage(plan, program, *work, spans)]
        earlier = sum([stage.partials for stage in found])
        spans.append(_lines(_merges(sequences, sizes.q_heads, earlier)))
        found.append(_stage(plan, program, *work, [], max(ends.item(-1), DEVICE_ELEMENTS)))
    return [*found, _stage(plan, None, _NO_LINES, _NO_LINES, spans)]


def vjp_stages(plan: AttentionPlan) -> tuple[Stage, Stage]:
    """The pass by rows, and that by keys. Neither splits its work, or has spans."""
    count, size = len(plan.keys), VJP.rows
    sequences = _lines(_sequences(plan, np.ones(count, np.int64), np.zeros(count, np.int64)))
    by_rows = plan.row_tiles(np.arange(count), size).T
    by_keys = _enumerated(-(-plan.keys // size))
    first, second = (
        _stage(plan, VJP, sequences, _lines(Tiles(owners, tiles * size, tiles * 0)), [])
        for owners, tiles in (by_rows, by_keys)
    )
    return first, second


_NO_LINES: HostInts = np.zeros((0, 0), np.int64)


def _pieces(count: int, size: int) -> int:
    return max(1, -(-count // size))


def _lines(columns: tuple[HostInts, ...]) -> HostInts:
    return np.array(columns, np.int64).T


def _enumerated(counts: HostInts) -> tuple[HostInts, HostInts]:
    """The pairs `(i, j)` with `j < counts[i]`, as two arrays."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - owners.searchsorted(owners)


def _tiles_within_queries(plan: AttentionPlan, rows: int) -> tuple[HostInts, HostInts]:
    """Each tile's sequence and first row, where no tile has rows of two queries."""
    group = plan.sizes.q_heads // plan.sizes.kv_heads
    each = _pieces(group, rows)
    owners, tiles = _enumerated(plan.queries * each)
    return owners, tiles // each * group + tiles % each * rows


def _splits(
    plan: AttentionPlan, program: Program, chosen: HostInts, owners: HostInts, most_keys: int
) -> HostInts:
    """Of each sequence, in proportion to its keys, or 0 if it isn't chosen.

    `owners` has the sequence of each tile of rows, which visits at most `most_keys`.
    """
    keys = np.maximum(np.minimum(plan.keys, most_keys), 1)
    own = keys[chosen]
    longest = own.item(own.argmax())
    # A short tile soon ends, so it counts for only a part of one that keeps the GPU busy.
    tiles = _pieces(int(keys[owners].sum()), longest)
    tasks = tiles * plan.sizes.kv_heads * program.slices(plan.sizes)
    limits = program.ample_threadgroups, program.least_keys, _MOST_SPLITS
    most = 1 if longest <= _FEW_KEYS else key_splits(longest, tasks, *limits)
    splits: HostInts = np.zeros(len(keys), np.int64)
    splits[chosen] = (own * most + (longest - 1)) // longest
    return splits


def _sequences(plan: AttentionPlan, splits: HostInts, first_partials: HostInts) -> Sequences:
    offsets, positions = plan.offsets, plan.key_positions
    if positions is not None and positions.size:  # On the device they count from the first key's.
        offsets = offsets - positions[:, 0]
    batch = np.zeros(len(splits), np.int64) if plan.is_packed else np.arange(len(splits))
    first_slots = plan.first_slots + plan.key_starts
    return Sequences(
        plan.queries, plan.keys, offsets, batch, plan.query_starts, first_slots, splits,
        first_partials,
    )  # fmt: skip


def _merges(sequences: Sequences, q_heads: int, earlier_partials: int) -> Spans:
    """A span for each query of a stage."""
    owners, query = _enumerated(sequences.queries * (sequences.splits > 0))
    splits = sequences.splits[owners]
    first_partial = sequences.first_partial[owners] + (query * splits * q_heads + earlier_partials)
    first_token, tokens = sequences.first_token[owners] + query, np.ones(len(query), np.int64)
    return Spans(sequences.batch[owners], first_token, tokens, splits, first_partial)


def _padding(plan: AttentionPlan) -> list[HostInts]:
    """The lines of spans for the tokens that follow the last query of each row of the batch."""
    sizes, total = plan.sizes, plan.queries.sum(keepdims=True)
    if total.item() == sizes.batch * sizes.queries:
        return []
    used = total if plan.is_packed else plan.queries
    batch, piece = _enumerated(-((used - sizes.queries) // _PADDING_TOKENS))
    first_token = used[batch] + piece * _PADDING_TOKENS
    tokens, zeros = np.minimum(sizes.queries - first_token, _PADDING_TOKENS), np.zeros_like(batch)
    return [_lines(Spans(batch, first_token, tokens, zeros, zeros))]


def _stage(
    plan: AttentionPlan,
    program: Program | None,
    sequences: HostInts,
    tiles: HostInts,
    spans: list[HostInts],
    partials: int = 0,
) -> Stage:
    sizes = plan.sizes
    left, right = (_UNBOUNDED if side is None else side for side in (plan.left, plan.right))
    table_width, positions_width = (
        0 if x is None else x.shape[1] for x in (plan.page_table, plan.key_positions)
    )
    positions_at = len(plan.sequences) * table_width
    ranges_at = positions_at + len(plan.sequences) * positions_width
    header = Header(
        sizes.kv_heads, sizes.q_heads // sizes.kv_heads, sizes.queries, sizes.keys,
        sizes.head_dim, sizes.value_dim, left, right, table_width, positions_width, positions_at,
        ranges_at, partials == 0, plan.return_max, len(sequences), len(tiles),
    )  # fmt: skip
    table = np.concatenate([header, sequences, tiles, *spans], None, dtype=np.int64)
    slices = program.slices(sizes) if program else _pieces(sizes.value_dim, _MERGE_COLUMNS)
    threadgroups = 1, len(tiles) + sum(map(len, spans)), sizes.kv_heads * slices
    return Stage(program, from_host(table), threadgroups, partials)
