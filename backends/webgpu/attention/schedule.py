"""Lists the tasks of packed sequences, a line for each split of each tile of rows.

A workgroup takes one line for one KV head, so none goes to padding. Only tiles that see many keys
are split, which lets one long sequence beside many short ones still fill the device.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....backend_api.calls import HostInts
from ....backend_api.plan import AttentionPlan, key_splits
from ..dispatch.pieces import MEMORY_WORK, Limits, ceil_div
from .problem import MOST_SPLITS, Tiling

KEY_TILE = 64
"""Splits and passes are whole multiples of this many keys, as the shaders' loops are."""


class _Lines(NamedTuple):
    """The columns of a schedule. `attention_rows.wgsl` has their meanings, in `Task`."""

    sequence: HostInts
    first_query: HostInts
    first_row: HostInts
    rows: HostInts
    first_key: HostInts
    key_stop: HostInts
    splits: HostInts
    split: HostInts
    first_partial: HostInts
    tile: HostInts

    def at(self, index: slice | HostInts) -> "_Lines":
        return _Lines(*(column[index] for column in self))


COLUMNS = len(_Lines._fields)


class Region(NamedTuple):
    """Rows whose q and output fit one binding. Usually that is the whole call."""

    tiling: Tiling
    sequences: range
    tokens: range
    heads: int
    group_heads: int  # all of a KV head's query heads, or one


class Portion(NamedTuple):
    lines: range
    keys: range  # counted from each line's first
    work: int


class Round(NamedTuple):
    """Tiles that share the scratch array."""

    tiles: range  # of lines, one for each
    partials: int
    portions: tuple[Portion, ...]


Rounds = tuple[Round, ...]


def most_quads(limits: Limits, tiling: Tiling) -> int:
    """Of a round's scratch. Packing and finishing move each once, within the limit on work."""
    return min(tiling.room, limits.work // (4 * MEMORY_WORK))


def _lag(plan: AttentionPlan, grows: bool) -> int:
    """Decoding adds a key to every sequence at every step, and one schedule serves `KEY_TILE` such
    steps. It is made for the lengths as they were this many steps ago, when the first sequence
    filled a tile, and each tile's last split is left open. The shaders stop at the true lengths.
    """
    return plan.keys.item(0) % KEY_TILE if grows else 0


def outline(plan: AttentionPlan, grows: bool, is_listed: bool) -> Hashable:
    """Equal for plans that have the same schedule."""
    if is_listed:
        return (plan.queries.tobytes(),)
    lag = _lag(plan, grows)
    lengths = plan.queries.tobytes(), (plan.keys - lag).tobytes(), (plan.offsets - lag).tobytes()
    group = plan.sizes.q_heads // plan.sizes.kv_heads
    return grows, group, plan.left, plan.right, plan.key_positions is None, *lengths


def schedule_of(
    limits: Limits,
    plan: AttentionPlan,
    sequences: HostInts,
    regions: tuple[Region, ...],
    grows: bool,
) -> tuple[NDArray[np.int32], tuple[Rounds, ...]]:
    """The lines of these sequences, `[lines, COLUMNS]`, and each region's rounds."""
    tables: list[_Lines] = []
    rounds_of: dict[Region, list[Round]] = {region: [] for region in regions}
    line_count = 0
    for region, rounds in rounds_of.items():  # Regions that differ only in their heads are equal.
        for tiles, tasks in _rounds(limits, plan, sequences, region, grows):
            first_task = line_count + len(tiles.rows)
            portions = tuple(_portions(limits, region, tasks, first_task))
            partials = region.heads * int(tasks.rows.sum())
            rounds.append(Round(range(line_count, first_task), partials, portions))
            tables += tiles, tasks
            line_count = first_task + len(tasks.rows)
    table = np.concatenate([np.stack(lines, 1) for lines in tables], dtype=np.int32)
    return table, tuple(tuple(rounds_of[region]) for region in regions)


def _rows_of_tiles(
    plan: AttentionPlan, sequences: HostInts, region: Region
) -> tuple[HostInts, HostInts, HostInts]:
    """Each tile's sequence, and where its rows start and stop among that sequence's."""
    group, tiling = region.group_heads, region.tiling
    if tiling.listed:
        counts = plan.queries[sequences] * (each := tiling.tiles(group, 1))
        owners = sequences.repeat(counts)
        query, tile = np.divmod(np.arange(len(owners)) - _starts(counts).repeat(counts), each)
        first, end = query * group + tile * tiling.rows, (query + 1) * group
    else:
        # A region of one query head has as many queries in a tile as the whole group has rows.
        group_rows = tiling.rows * (plan.sizes.q_heads // plan.sizes.kv_heads) // group
        owners, tile = plan.row_tiles(sequences, group_rows).T
        first, end = tile * tiling.rows, plan.queries[owners] * group
    return owners, first, np.minimum(first + tiling.rows, end)


def _tiles(plan: AttentionPlan, sequences: HostInts, region: Region, lag: int) -> _Lines:
    """The parts of the sequences' tiles that lie in the region, and the keys that each may see."""
    group = region.group_heads
    starts = plan.query_starts[sequences]
    is_inside = (sequences >= region.sequences.start) & (sequences < region.sequences.stop)
    is_inside &= (starts < region.tokens.stop) & (
        starts + plan.queries[sequences] > region.tokens[0]
    )
    owners, *bounds = _rows_of_tiles(plan, sequences[is_inside], region)
    first_query = region.tokens.start - plan.query_starts[owners]
    first_row, row_stop = np.clip(
        np.stack(bounds) - first_query * group, 0, len(region.tokens) * group
    )

    first_key, key_stop = np.zeros_like(owners), np.maximum(plan.keys[owners] - lag, 0)
    if region.tiling.listed:
        key_stop[:] = region.tiling.listed
    elif plan.key_positions is None:
        low, high = plan.diagonals(-(2**30), 2**30, lag)
        earliest, latest = first_query + first_row // group, first_query + (row_stop - 1) // group
        first_key = np.clip(earliest + low[owners], 0, key_stop)
        if region.tiling.is_invariant:
            first_key -= first_key % KEY_TILE
        key_stop = np.clip(latest + high[owners] + 1, first_key, key_stop)
    zeros, rows = np.zeros_like(owners), row_stop - first_row
    sequence = owners - region.sequences.start
    lines = _Lines(sequence, first_query, first_row, rows, first_key, key_stop, *[zeros] * 4)
    return lines.at(np.flatnonzero(rows))


def _keys_a_split(limits: Limits, region: Region, keys: HostInts) -> int:
    """So that the tile with the most keys takes no longer than its share of the whole."""
    tiling, longest = region.tiling, int(keys.max(initial=1))
    if tiling.is_invariant:
        return ceil_div(longest, KEY_TILE) * KEY_TILE
    tasks = region.heads * max(1, int(keys.sum()) // longest)  # As if all were that long.
    room = most_quads(limits, tiling) // (region.heads * tiling.rows * tiling.partial_quads)
    splits = key_splits(
        longest, tasks, limits.workgroups, tiling.least_keys, min(MOST_SPLITS, room)
    )
    return ceil_div(longest, splits * KEY_TILE) * KEY_TILE


def _rounds(
    limits: Limits, plan: AttentionPlan, sequences: HostInts, region: Region, grows: bool
) -> Iterator[tuple[_Lines, _Lines]]:
    """Each round's tiles, and their splits with the longest first."""
    tiling, every = region.tiling, _tiles(plan, sequences, region, _lag(plan, grows))
    keys = every.key_stop - every.first_key
    each = _keys_a_split(limits, region, keys)
    every = every._replace(splits=np.maximum(1, -(-keys // each)))
    partial_quads = region.heads * every.rows * every.splits * tiling.partial_quads
    line_quads = every.splits * ceil_div(COLUMNS, 4)  # A round's lines must fit a binding too.
    quads = np.maximum(np.maximum(partial_quads, line_quads), region.heads * tiling.packed_quads)

    for run in _runs(quads, most_quads(limits, tiling)):
        tiles = every.at(slice(run.start, run.stop))
        numbers = np.arange(len(run))
        tiles = tiles._replace(first_partial=_starts(tiles.rows * tiles.splits), tile=numbers)
        tasks = tiles.at(np.repeat(numbers, tiles.splits))
        split = np.arange(len(tasks.tile)) - _starts(tiles.splits)[tasks.tile]
        first_key = tasks.first_key + split * each
        key_stop = np.minimum(first_key + each, tasks.key_stop)
        if grows:
            key_stop[split == tasks.splits - 1] += KEY_TILE - 1
        tasks = tasks._replace(split=split, first_key=first_key, key_stop=key_stop)
        yield tiles, tasks.at(np.argsort(first_key - key_stop, stable=True))


def _portions(limits: Limits, region: Region, tasks: _Lines, first_line: int) -> Iterator[Portion]:
    """A task with too many keys for one invocation is resumed in later passes.

    The first pass has every task, since one with no keys still has to say so.
    """
    work_per_key = region.heads * region.tiling.work_per_key
    affordable = max(1, limits.work // (work_per_key * KEY_TILE)) * KEY_TILE
    each = region.tiling.most_keys
    each = each if region.tiling.is_invariant else min(each, affordable)
    keys = np.maximum(tasks.key_stop - tasks.first_key, 1)
    for first in range(0, int(keys[0]), each):
        remaining = keys[keys > first] - first
        works = np.minimum(-(-remaining // KEY_TILE) * KEY_TILE, each) * work_per_key
        for run in _runs(works, limits.work):
            lines = range(first_line + run.start, first_line + run.stop)
            yield Portion(lines, range(first, first + each), int(works[run.start : run.stop].sum()))


def _starts(counts: HostInts) -> HostInts:
    return np.cumsum(counts) - counts


def _runs(costs: HostInts, most: int) -> Iterator[range]:
    """The fewest runs of items that each cost at most `most`, or are a single item."""
    ends, start = np.cumsum(costs), 0
    while start < len(costs):
        stop = int(np.searchsorted(ends, ends[start] - costs[start] + most, side="right"))
        yield range(start, max(stop, start + 1))
        start = max(stop, start + 1)
