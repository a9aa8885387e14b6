"""Shares packed sequences out among programs, so that none is given only padding."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ....backend_api.calls import HostInts
from ....backend_api.plan import AttentionPlan
from ..kernels.records import Task
from ..tables import Tables
from . import tuning
from .operands import cdiv

PlanTables = Tables[AttentionPlan]


class Schedule(NamedTuple):
    """The work of one launch. Only packed sequences need more than `blocks`."""

    blocks: int  # programs for each KV head of each row of the batch
    tasks: Tensor | None = None  # a `Task` for each of them
    parts: int = 0  # room for the partial results of sequences whose keys are split
    merges: Tensor | None = None  # for each query that may be: its token, first part and splits


def _ranks(counts: HostInts) -> HostInts:
    """From 0 up to each count in turn."""
    starts = _starts(counts).repeat(counts)
    ranks: HostInts = np.arange(len(starts)) - starts
    return ranks


def _starts(counts: HostInts) -> HostInts:
    starts: HostInts = counts.cumsum() - counts
    return starts


def _lines(*columns: HostInts, width: int = len(Task._fields)) -> NDArray[np.int32]:
    lines = np.zeros((len(columns[0]), width), np.int32)
    lines[:, : len(columns)] = np.stack(columns, 1)
    return lines


def of_rows(tile_rows: int, plan: AttentionPlan) -> NDArray[np.int32]:
    """A task for each tile of rows."""
    return _lines(*plan.row_tiles(np.flatnonzero(plan.queries), tile_rows).T)


def of_keys(tile_keys: int, plan: AttentionPlan) -> NDArray[np.int32]:
    """A task for each tile of keys."""
    counts = -(-plan.keys // tile_keys)
    return _lines(np.repeat(np.arange(len(counts)), counts), _ranks(counts))


def seen_by(tile_keys: int, plan: AttentionPlan) -> NDArray[np.int32]:
    """For each tile of keys, the first query whose range can reach it, and the end of those.

    The sequences are laid end to end, so that one search serves them all.
    """
    assert plan.key_range is not None
    sizes, sequences = plan.sizes, np.arange(len(plan.keys))
    if plan.is_packed:
        tiles, queries = -(-plan.keys // tile_keys), plan.queries
    else:
        tiles = np.full_like(sequences, cdiv(sizes.keys, tile_keys))
        queries = np.full_like(sequences, sizes.queries)
    origins = sequences * (sizes.keys + tile_keys)
    starts, stops = plan.key_range.reshape(2, -1)[:, : queries.sum()] + origins.repeat(queries)
    left = origins.repeat(tiles) + _ranks(tiles) * tile_keys
    first = np.maximum.accumulate(stops).searchsorted(left, "right")
    stop = np.minimum.accumulate(starts[::-1])[::-1].searchsorted(left + tile_keys)
    first_queries = _starts(queries).repeat(tiles)
    return _lines(first - first_queries, stop - first_queries, width=2)


class Tiling(NamedTuple):
    rows: int  # in a tile
    query_rows: int  # that each query takes up
    keys_in_sight: Callable[[AttentionPlan], int]  # of a tile, at most
    may_split: bool = True


class Splitter:
    """Gives a task to each tile of some sequences' rows, and to each split of their keys.

    It serves every plan with the same counts of queries. There is always room for the most splits
    that any lengths could need, so the grid doesn't follow them.
    """

    def __init__(self, tables: PlanTables, sequences: HostInts, tiling: Tiling) -> None:
        plan, self._card, self._tiling = tables.source, tables.device.card, tiling
        kv_heads, queries = plan.sizes.kv_heads, plan.queries[sequences]
        tile_rows, query_rows, *_ = tiling
        counts = -(-queries * query_rows // tile_rows)
        self._owners, self._tiles = sequences.repeat(counts), _ranks(counts)
        self._first_queries = self._tiles * tile_rows // query_rows

        tiles = len(self._tiles)
        wanted = tuning.wanted_programs(self._card, tiles * kv_heads, tile_rows)
        spare = min(wanted // kv_heads, tiles * (tuning.MOST_SPLITS - 1) * tiling.may_split)
        self.blocks = tiles + spare
        rows = min(tile_rows, int(queries.max()) * query_rows)
        self.parts = min(self.blocks, 2 * spare) * rows * kv_heads
        self.first_merge = cdiv(self.blocks, 4) * 4  # So the merges are aligned too.
        if not spare:
            queries = queries * 0
        self._merged, self._ranks = sequences.repeat(queries), _ranks(queries)
        self._blank = np.zeros((self.first_merge + len(self._merged), len(Task._fields)), np.int32)
        self._blank[self.first_merge :, 0] = plan.query_starts[self._merged] + self._ranks
        self._latest: tuple[bytes, NDArray[np.int32]] | None = None

    def lines(self, plan: AttentionPlan) -> NDArray[np.int32]:
        """The tasks, of which those with the most keys come first, and then the merges.

        A decode's splits seldom change from one step to the next, and then the same lines serve.
        """
        of_tiles = self._splits(plan)
        if self._latest is None or self._latest[0] != of_tiles.tobytes():
            self._latest = of_tiles.tobytes(), self._lines(plan, of_tiles)
        return self._latest[1]

    def _lines(self, plan: AttentionPlan, of_tiles: HostInts) -> NDArray[np.int32]:
        owners, splits = self._owners, np.zeros(len(plan.keys), np.int64)
        splits[owners] = of_tiles
        parts_a_query = np.where(splits > 1, splits * plan.sizes.q_heads, 0)
        first_parts = _starts(parts_a_query * plan.queries)

        order = (-plan.offsets[owners] - self._first_queries).argsort(stable=True)
        counts = splits[owners[order]]
        order = order.repeat(counts)
        lines, owners, merged = self._blank.copy(), owners[order], self._merged
        columns = owners, self._tiles[order], _ranks(counts), splits[owners], first_parts[owners]
        lines[: len(order)].T[:] = columns
        first_parts = first_parts[merged] + self._ranks * parts_a_query[merged]
        lines[self.first_merge :, 1:3].T[:] = first_parts, splits[merged]
        return lines

    def _splits(self, plan: AttentionPlan) -> HostInts:
        """For each tile, in proportion to its sequence's keys."""
        keys: HostInts = np.minimum(plan.keys[self._owners], self._tiling.keys_in_sight(plan))
        if not self._tiling.may_split:
            return np.ones_like(keys)
        longest, tiles = max(int(keys.max()), 1), len(keys)
        # Short decodes end early, and would leave a long one alone.
        if self._tiling.rows <= tuning.DECODE_ROWS:
            tiles = max(cdiv(int(keys.sum()), longest), 1)
        most = tuning.splits(self._card, tiles * plan.sizes.kv_heads, longest, self._tiling.rows)
        splits: HostInts = np.maximum((keys * most + (longest - 1)) // longest, 1)
        return splits


def with_splits(tables: PlanTables, sequences: HostInts, tiling: Tiling, name: object) -> Schedule:
    """`name` tells these sequences from the plan's others."""
    splitter = Splitter(tables, sequences, tiling)
    lines = tables.on_device(("splits", name, tiling.rows), splitter.lines)
    merges = lines[splitter.first_merge :] if splitter.parts else None
    return Schedule(splitter.blocks, lines, splitter.parts, merges)
