"""Which launches an attention call takes, and the table that gives each threadgroup its work.

Each launch writes new arrays, so only the last one can write the output. Earlier ones leave
partial sums. The last one merges those and zeroes the padding, in threadgroups that follow any of
its own. So a long chunk beside some decodes is written once, straight into the output.
"""

import math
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
        return _pieces(sizes.value_dim, min(self.width(sizes), self.most_columns))


DECODE = Program(
    "decode", rows=4, widths=(64, 128, 256), most_columns=256, holds_queries=False,
    ample_threadgroups=1024, least_keys=32,
)  # fmt: skip
PREFILL = Program(
    "prefill", rows=32, widths=(32, 64, 80, 96, 128, 192, 256), most_columns=128,
    holds_queries=True, ample_threadgroups=256, least_keys=128,
)  # fmt: skip
MOST_DECODE_ROWS = 16
"""Of one sequence and KV head. More are better served by PREFILL's matrices."""
THREADS = 128
"""Of a threadgroup, in every kernel."""
_MERGE_COLUMNS = 32


# A launch's table is a header, its sequences, its tiles and its spans. plan.metal reads it.


class Header(NamedTuple):
    kv_heads: int
    group: int
    tokens: int
    head_dim: int
    value_dim: int
    left: int
    right: int
    table_width: int
    positions_width: int
    positions_at: int
    ranges_at: int
    is_last: bool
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


def is_mixed(plan: AttentionPlan) -> bool:
    """Whether some sequences suit DECODE and others PREFILL."""
    return all(len(sequences) for sequences in plan.by_rows(MOST_DECODE_ROWS))


def stages(plan: AttentionPlan, programs: tuple[Program, ...]) -> list[Stage]:
    """`programs` is one for all the sequences, or `(DECODE, PREFILL)` for a mixed plan."""
    if len(programs) == 1:
        shares: tuple[HostInts, ...] = (np.flatnonzero(plan.queries),)
    else:
        shares = plan.by_rows(MOST_DECODE_ROWS)
    sizes, found, spans = plan.sizes, list[Stage](), [_lines(_padding(plan))]
    for program, chosen in zip(programs, shares, strict=True):
        if len(chosen) == 0:
            continue
        row_tiles = plan.row_tiles(chosen, program.rows)
        splits = _splits(plan, program, chosen, row_tiles[:, 0])
        partials = plan.queries * sizes.q_heads * splits
        sequences = _sequences(plan, splits, np.cumsum(partials) - partials)
        owners, split = _enumerated(splits[row_tiles[:, 0]])
        tiles = Tiles(row_tiles[owners, 0], row_tiles[owners, 1] * program.rows, split)
        work = _lines(sequences), _lines(tiles)
        if program is programs[-1] and splits.max() == 1:
            return [*found, _stage(plan, program, *work, np.concatenate(spans))]
        earlier = sum(stage.partials for stage in found)
        spans.append(_lines(_merges(sequences, sizes.q_heads, earlier)))
        count = max(int(partials.sum()), DEVICE_ELEMENTS)
        found.append(_stage(plan, program, *work, _NO_LINES, count))
    return [*found, _stage(plan, None, _NO_LINES, _NO_LINES, np.concatenate(spans))]


_NO_LINES: HostInts = np.zeros((0, 0), np.int64)


def _pieces(count: int, size: int) -> int:
    return max(1, -(-count // size))


def _lines(columns: tuple[HostInts, ...]) -> HostInts:
    return np.array(columns, np.int64).T


def _enumerated(counts: HostInts) -> tuple[HostInts, HostInts]:
    """The pairs `(i, j)` with `j < counts[i]`, as two arrays."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _splits(plan: AttentionPlan, program: Program, chosen: HostInts, owners: HostInts) -> HostInts:
    """Of each sequence, in proportion to its keys, or 0 if it isn't chosen.

    `owners` has the sequence of each tile of rows.
    """
    keys = np.clip(plan.keys, 1, max(plan.keys_in_sight(program.rows), 1))
    longest = int(keys[chosen].max())
    # A short tile soon ends, so it counts for only a part of one that keeps the GPU busy.
    tiles = math.ceil(keys[owners].sum() / longest)
    tasks = tiles * plan.sizes.kv_heads * program.slices(plan.sizes)
    limits = program.ample_threadgroups, program.least_keys, _MOST_SPLITS
    most = 1 if longest <= _FEW_KEYS else key_splits(longest, tasks, *limits)
    splits: HostInts = np.zeros_like(keys)
    splits[chosen] = -(-keys[chosen] * most // longest)
    return splits


def _sequences(plan: AttentionPlan, splits: HostInts, first_partials: HostInts) -> Sequences:
    offsets, positions = plan.offsets, plan.key_positions
    if positions is not None and positions.size:  # On the device they count from the first key's.
        offsets = offsets - positions[:, 0]
    batch = np.zeros_like(splits) if plan.is_packed else np.arange(len(splits))
    first_slots = plan.first_slots + plan.key_starts
    return Sequences(
        plan.queries, plan.keys, offsets, batch, plan.query_starts, first_slots, splits,
        first_partials,
    )  # fmt: skip


def _merges(sequences: Sequences, q_heads: int, earlier_partials: int) -> Spans:
    """A span for each query of a stage."""
    owners, query = _enumerated(np.where(sequences.splits > 0, sequences.queries, 0))
    splits = sequences.splits[owners]
    first_partial = earlier_partials + sequences.first_partial[owners] + query * q_heads * splits
    first_token = sequences.first_token[owners] + query
    return Spans(sequences.batch[owners], first_token, np.ones_like(query), splits, first_partial)


def _padding(plan: AttentionPlan) -> Spans:
    """The tokens that follow the last query of each row of the batch."""
    used = plan.queries.sum(keepdims=True) if plan.is_packed else plan.queries
    batch, piece = _enumerated(-((used - plan.sizes.queries) // _PADDING_TOKENS))
    first_token = used[batch] + piece * _PADDING_TOKENS
    tokens = np.minimum(plan.sizes.queries - first_token, _PADDING_TOKENS)
    return Spans(batch, first_token, tokens, np.zeros_like(batch), np.zeros_like(batch))


def _stage(
    plan: AttentionPlan,
    program: Program | None,
    sequences: HostInts,
    tiles: HostInts,
    spans: HostInts,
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
        sizes.kv_heads, sizes.q_heads // sizes.kv_heads, sizes.queries, sizes.head_dim,
        sizes.value_dim, left, right, table_width, positions_width, positions_at, ranges_at,
        partials == 0, len(sequences), len(tiles),
    )  # fmt: skip
    table = np.concatenate(
        [header, sequences.ravel(), tiles.ravel(), spans.ravel()], dtype=np.int64
    )
    slices = program.slices(sizes) if program else _pieces(sizes.value_dim, _MERGE_COLUMNS)
    threadgroups = 1, len(tiles) + len(spans), sizes.kv_heads * slices
    return Stage(program, from_host(table), threadgroups, partials)
