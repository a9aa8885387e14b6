"""Prepares attention's launches on tensors or on pages, splitting the keys where rows are few."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....backend_api.calls import AttentionCall
from ....backend_api.codes import sides_of
from ..device import Launch
from ..kernels import forward as kernels
from ..kernels.records import PART_TAIL, Constants, Scales, View
from . import schedule, tuning
from .operands import cdiv, code_dtype, in_place, streamed, view, width_of
from .problem import Problem
from .schedule import PlanTables

Results = tuple[Tensor, Tensor | None]
Attend = Callable[[AttentionCall], Results]
Launches = Callable[..., Results]
"""From a call and the kernel's q, k, v and scales to the results."""

_NO_SCALES = Scales()
_MERGED_COLUMNS = 128


class _Stage(NamedTuple):
    """A launch, and the merging of the partial results that it leaves."""

    attend: Callable[..., None]
    parts: int = 0  # how many lines of partial results it needs room for
    merge: Callable[..., object] | None = None
    merge_sizes: tuple[Any, ...] = ()


def prepared(tables: PlanTables, call: AttentionCall) -> Attend:
    """For calls whose q, k and v have the strides and the alignment of this one's.

    Of this call's arrays, the result holds only any masks, biases, centers and mods.
    """
    is_mixed = call.codes is None and call.k.dtype != call.q.dtype
    problem = Problem(tables, call, torch.float32 if is_mixed else call.q.dtype)
    as_view = problem.vectors
    q: Callable[[Tensor], View]
    q = (lambda x: as_view(x.float())) if is_mixed else _viewer(as_view, call.q)
    k: Callable[[Tensor], Any]
    v: Callable[[Tensor], Any]
    tma = False
    if call.pages is not None:
        of_k = of_v = None
        if call.codes:
            of_k, of_v = (
                code_dtype(x, problem.device.card.capability) for x in sides_of(call.codes.codec)
            )
        k = _viewer(partial(_by_slot, dtype=of_k), call.k)
        v = _unread if problem.tail_width else _viewer(partial(_by_slot, dtype=of_v), call.v)
    elif call.block_table is not None:
        k, v = _viewer(in_place, call.k), _viewer(in_place, call.v)
    else:
        k, v = _viewer(as_view, call.k), _viewer(as_view, call.v)
        tma = problem.rows > tuning.DECODE_ROWS and not call.invariant
        tma = tma and problem.can_stream_keys(k(call.k), v(call.v))

    if problem.plan.is_packed:
        launches = _packed(problem)
    else:
        tiles = _tiles(problem, problem.demand(tma))
        launches = padded(problem, tiles, _constants(problem, tiles, tma))
        if tma:
            k = _streamer(k, tiles.keys, problem.width)
            v = _streamer(v, tiles.keys, problem.value_width)

    def attend(call: AttentionCall) -> Results:
        scales = _NO_SCALES
        if codes := call.codes:
            scales = Scales(None, _by_slot(codes.scales[0]), _by_slot(codes.scales[1]))
        return launches(call, q(call.q), k(call.k), v(call.v), scales)

    return attend


def _viewer(as_view: Callable[[Tensor], View], x: Tensor) -> Callable[[Tensor], View]:
    """`as_view`, for tensors that lie as `x` does."""
    first = as_view(x)
    if first.data is not x:  # It had to be converted, and so will they.
        return as_view
    strides = first[1:]
    return lambda x: tuple.__new__(View, (x, *strides))


def _unread(v: Tensor) -> Any:
    """A latent's v is a view of its k, which the kernel reads once for both."""


def _streamer(as_view: Callable[[Tensor], View], keys: int, width: int) -> Callable[[Tensor], Any]:
    return lambda x: streamed(as_view(x), True, keys, width)


def _by_slot(plane: Tensor, dtype: torch.dtype | None = None) -> View:
    """A plane is packed, and its slots come in whole pages."""
    _, slots, dim = plane.shape
    return View((plane if dtype is None else plane.view(dtype)).contiguous(), 0, slots * dim, 1, 0)


def mender(tables: PlanTables, call: AttentionCall) -> Callable[..., None]:
    """Gives `mend(call, out, lse)`, which takes hidden keys out of another library's results.

    It serves arrays that lie as those of its first call do. The last query must see every key.
    """
    problem, null = Problem(tables, call, call.q.dtype), tables.device.null(torch.float32)
    tiles = tuning.tiles_for("forward", problem.demand()._replace(rows=16))
    # Nearly always the programs end at once, so there are only enough to fill the card.
    processors = problem.device.card.processors
    blocks = min(cdiv(problem.rows, tiles.rows), cdiv(processors, problem.pairs))
    work = schedule.Schedule(blocks)
    launch = problem.launcher(kernels.mend, work, tiles, problem.constants(tiles))

    def mend(call: AttentionCall, out: Tensor, lse: Tensor | None) -> None:
        launch(call, *map(view, (*call[:3], out)), null if lse is None else lse)

    return mend


def _constants(problem: Problem, tiles: tuning.Tiles, tma: bool = False) -> Constants:
    # The error of the quick tanh is lost in bfloat16's rounding, but would show in an lse.
    quick_tanh = problem.dtype == torch.bfloat16 and not problem.call.return_lse
    return problem.constants(tiles, tma, quick_tanh)


def _tiles(problem: Problem, demand: tuning.Demand) -> tuning.Tiles:
    if is_invariant := problem.call.invariant:  # Then one shape of tile serves every call.
        demand = demand._replace(rows=16, is_packed=False)
    tiles = tuning.tiles_for("forward", demand)
    if is_invariant:  # A cache places its keys alike only within a page.
        tiles = tiles._replace(keys=min(tiles.keys, 64))
    # Triton shares the stages between the loads of indices, of page numbers and of their tokens.
    levels = 1 + (problem.page_size > 0) + (problem.listed is not None)
    return tiles._replace(stages=levels * (tiles.stages - 1) + 1)


def padded(problem: Problem, tiles: tuning.Tiles, constants: Constants) -> Launches:
    work = problem.row_schedule(tiles.rows)
    if not (programs := work.blocks * problem.pairs):
        return _in_turn(problem, [])
    keys = problem.keys_in_sight(tiles.rows)(problem.plan)
    splits = tuning.splits(problem.device.card, programs, keys, tiles.rows)
    splits = 1 if problem.call.invariant else splits
    stage = _Stage(problem.launcher(kernels.forward, work, tiles, constants, splits))
    if splits > 1:
        rows = problem.rows * problem.pairs
        stage = _Stage(stage.attend, rows * splits, *_merger(problem, rows, None, splits))
    return _in_turn(problem, [stage])


def _packed(problem: Problem) -> Launches:
    """Decodes and prefill chunks get a launch each, with tiles and grids that no length changes."""
    decodes, chunks = problem.plan.by_rows(tuning.DECODE_ROWS)
    kinds = [
        (decodes, min(width_of(problem.group), tuning.DECODE_ROWS)),
        (chunks, tuning.MOST_ROWS),
    ]
    if problem.listed is not None or problem.call.invariant:  # All queries have a decode's tiles.
        kinds = [(problem.plan.queries.nonzero()[0], problem.demand().rows)]
    stages = []
    for sequences, rows in kinds:
        if not len(sequences):
            continue
        tiles = _tiles(problem, problem.demand()._replace(rows=rows))
        sizes = tiles.rows, problem.query_rows(tiles.rows), problem.keys_in_sight(tiles.rows)
        tiling = schedule.Tiling(*sizes, may_split=not problem.call.invariant)
        work = schedule.with_splits(problem.tables, sequences, tiling, name=rows)
        stage = _Stage(problem.launcher(kernels.forward, work, tiles, _constants(problem, tiles)))
        if work.merges is not None:
            merged = len(work.merges) * problem.call.sizes.q_heads
            stage = _Stage(stage.attend, work.parts, *_merger(problem, merged, work.merges))
        stages.append(stage)
    return _in_turn(problem, stages)


def _in_turn(problem: Problem, stages: list[_Stage]) -> Launches:
    device, call = problem.device, problem.call
    null, dim = device.null(torch.float32), call.sizes.value_dim
    new_out = problem.per_query(call.q.dtype, dim)
    pair = call.lse_shape[3:]
    new_lse = problem.per_query(torch.float32, *pair, filler=-math.inf) if call.return_lse else None
    # The stages run in turn, so they can share the room for their parts.
    lines = max((stage.parts for stage in stages), default=0)
    new_parts = device.allocator((lines * (dim + PART_TAIL),), torch.float32) if lines else None

    def run(call: AttentionCall, *operands: Any) -> Results:
        out, lse = new_out(), new_lse() if new_lse else null
        parts = new_parts() if new_parts else null
        for attend, _, merge, merge_sizes in stages:
            attend(call, *operands, out, lse, parts)
            if merge:
                merge(parts, out, lse, *merge_sizes)
        return out, lse if new_lse else None

    return run


def _merger(
    problem: Problem, rows: int, merges: Tensor | None, splits: int = 0
) -> tuple[Callable[..., object], tuple[Any, ...]]:
    """With `merges`, each query has a count of splits of its own."""
    device, sizes = problem.device, problem.call.sizes
    merges = device.null(torch.int32) if merges is None else merges
    grain = math.gcd(sizes.value_dim, PART_TAIL)
    widths = sizes.value_dim // grain, grain, _MERGED_COLUMNS, tuning.MOST_SPLITS
    rest = merges, splits, sizes.q_heads, sizes.queries, *widths, problem.call.return_max
    grid = rows, max(cdiv(sizes.value_dim, _MERGED_COLUMNS), 1)
    return device.launcher(kernels.merge_splits, Launch(grid)), rest
