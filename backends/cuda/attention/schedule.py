"""Shares packed sequences out among programs, so that none is given only padding."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ....backend_api.calls import HostInts
from ....backend_api.plan import AttentionPlan
from ..device import Device
from ..kernels.records import Task
from . import tuning
from .operands import cdiv


class Schedule(NamedTuple):
    """The work of one launch. Only packed sequences need more than `blocks`."""

    blocks: int  # programs for each KV head of each row of the batch
    tasks: Tensor | None = None  # a `Task` for each of them
    parts: int = 0  # rows of partial results, from sequences whose keys are split
    merges: Tensor | None = None  # for each query of those: its token, first part and splits


def _ranks(counts: HostInts) -> HostInts:
    """From 0 up to each count in turn."""
    return np.arange(counts.sum()) - np.repeat(_starts(counts), counts)


def _starts(counts: HostInts) -> HostInts:
    return np.cumsum(counts) - counts


def _lines(*columns: HostInts, width: int = len(Task._fields)) -> NDArray[np.int32]:
    lines = np.zeros((len(columns[0]), width), np.int32)
    lines[:, : len(columns)] = np.stack(columns, 1)
    return lines


def of_rows(device: Device, tile_rows: int, plan: AttentionPlan) -> Schedule:
    """A task for each tile of rows."""
    work = plan.row_tiles(np.flatnonzero(plan.queries), tile_rows)
    return Schedule(len(work), device.upload(_lines(*work.T)))


def of_keys(device: Device, tile_keys: int, plan: AttentionPlan) -> Schedule:
    """A task for each tile of keys."""
    counts = -(-plan.keys // tile_keys)
    owners = np.repeat(np.arange(len(counts)), counts)
    return Schedule(len(owners), device.upload(_lines(owners, _ranks(counts))))


def seen_by(device: Device, tile_keys: int, plan: AttentionPlan) -> Tensor:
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
    return device.upload(_lines(first - first_queries, stop - first_queries, width=2))


def with_splits(
    device: Device, sequences: HostInts, tile_rows: int, plan: AttentionPlan
) -> Schedule:
    """A task for each tile of these sequences' rows, and each split of their keys."""
    owners, tiles = plan.row_tiles(sequences, tile_rows).T
    splits = _splits(device, plan, owners, tile_rows)
    merged = np.where(splits > 1, plan.queries, 0)
    parts_a_query = plan.sizes.q_heads * splits
    first_parts = _starts(merged * parts_a_query)

    counts = splits[owners]
    owners, tiles = np.repeat(owners, counts), np.repeat(tiles, counts)
    tasks = _lines(owners, tiles, _ranks(counts), splits[owners], first_parts[owners])
    schedule = Schedule(len(tasks), device.upload(tasks))
    if not merged.any():
        return schedule
    tokens = np.repeat(plan.query_starts, merged) + _ranks(merged)
    parts = np.repeat(parts_a_query, merged)
    merges = _lines(tokens, _starts(parts), np.repeat(splits, merged), width=3)
    return schedule._replace(parts=int(parts.sum()), merges=device.upload(merges))


def _splits(device: Device, plan: AttentionPlan, owners: HostInts, tile_rows: int) -> HostInts:
    """For each sequence, in proportion to its keys. `owners` has the sequence of each tile."""
    group = plan.sizes.q_heads // plan.sizes.kv_heads
    keys = np.minimum(plan.keys[owners], plan.keys_in_sight(cdiv(tile_rows, group)))
    longest, tiles = max(int(keys.max()), 1), len(owners)
    if tile_rows <= tuning.DECODE_ROWS:  # Short ones end early, and would leave a long one alone.
        tiles = max(cdiv(int(keys.sum()), longest), 1)
    most = tuning.splits(device.card, tiles * plan.sizes.kv_heads, longest, tile_rows)
    splits: HostInts = np.ones_like(plan.keys)
    splits[owners] = np.maximum(-(-keys * most // longest), 1)
    return splits
