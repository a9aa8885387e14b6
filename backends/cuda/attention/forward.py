"""Launches attention on tensors or on pages, splitting the keys where rows are few."""

import math
from collections.abc import Callable
from functools import partial
from operator import attrgetter, is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....backend_api.calls import AttentionCall, HostInts
from ....backend_api.plan import AttentionPlan, plan_of
from ..device import Device, Launch
from ..kernels import forward as kernels
from ..kernels.records import PART_TAIL, Constants, Scales, View
from ..primitives import allows_tf32
from . import schedule, tuning
from .operands import cdiv, code_dtype, in_place, packed_vectors, streamed, vectors, view, width_of
from .problem import Problem

Attend = Callable[..., tuple[Tensor, Tensor]]
"""From the kernel's q, k, v and scales to the output and the lse."""

_arrays_of = attrgetter(
    "mask", "bias", "alibi_slopes", "sinks", "block_mask", "seed", "key_centers"
)
_NO_ARRAYS = (None,) * 7
_NO_SCALES = Scales()


class _Stage(NamedTuple):
    """A launch, and the merging of the partial results that it leaves."""

    attend: Callable[..., None]
    parts: int = 0  # how many lines of partial results it needs room for
    merge: Callable[[Tensor, Tensor, Tensor], object] | None = None


def attend(device: Device, call: AttentionCall) -> tuple[Tensor, Tensor]:
    q = call.q
    if call.codes is None and call.k.dtype != q.dtype:
        q = q.float()  # It holds both exactly.
    if call.pages is not None:
        return _attend_to_cache(device, call, q)
    problem = Problem(device, call, q.dtype)
    as_view = problem.vectors if call.block_table is None else in_place
    k, v = as_view(call.k), as_view(call.v)
    if problem.plan.is_packed:
        return _packed(problem)(problem.vectors(q), k, v, _NO_SCALES)
    tma = problem.rows > tuning.DECODE_ROWS and problem.can_stream_keys(k, v)
    tiles = _tiles(problem, problem.demand(tma))
    return padded(problem, tiles, _constants(problem, tiles, tma))(
        problem.vectors(q),
        streamed(k, tma, tiles.keys, problem.width),
        streamed(v, tma, tiles.keys, problem.value_width),
        _NO_SCALES,
    )


def mend(device: Device, call: AttentionCall, out: Tensor, lse: Tensor | None) -> None:
    """Takes hidden keys out of another library's results. The last query must see every key."""
    problem = Problem(device, call, call.q.dtype)
    tiles = tuning.tiles_for("forward", problem.demand()._replace(rows=16))
    # Nearly always the programs end at once, so there are only enough to fill the card.
    blocks = min(cdiv(problem.rows, tiles.rows), cdiv(device.card.processors, problem.pairs))
    problem.run(
        kernels.mend,
        schedule.Schedule(blocks),
        tiles,
        problem.constants(tiles),
        *map(view, (call.q, call.k, call.v, out)),
        problem.per_query(torch.float32)() if lse is None else lse,
    )


def _attend_to_cache(device: Device, call: AttentionCall, q: Tensor) -> tuple[Tensor, Tensor]:
    """A step's layers differ only in addresses, so the first prepares the launches for all."""
    plan = plan_of(call)
    as_view, (k, v, scales) = packed_vectors if plan.is_packed else vectors, _pool(device, call)
    if any(map(is_not, _arrays_of(call), _NO_ARRAYS)):
        return _for_cache(device, call, q.dtype)(as_view(q), k, v, scales)
    # With the plan, this fixes all that Triton compiles a kernel for. A pool is always aligned.
    key = (
        device, device.stream(), call.dtype, q.dtype, q.stride(), q.data_ptr() % 16,
        k.data.dtype, k.head, call.scale, call.softcap, call.return_lse,
        q.dtype is torch.float32 and allows_tf32(),
    )  # fmt: skip
    prepared = plan.derived(key, _nothing_yet)
    if prepared:
        launches, strides = prepared
        return launches(View(q, *strides) if strides else as_view(q), k, v, scales)  # type: ignore[no-any-return]
    launches, queries = _for_cache(device, call, q.dtype), as_view(q)
    results = launches(queries, k, v, scales)
    # Only now are its tiles known to fit. A q that had to be copied will be copied again.
    prepared[:] = launches, queries.data is q and queries[1:]
    return results


def _nothing_yet(plan: AttentionPlan) -> list[Any]:
    return []


def _for_cache(device: Device, call: AttentionCall, dtype: torch.dtype) -> Attend:
    problem = Problem(device, call, dtype)
    if problem.plan.is_packed:
        return _packed(problem)
    tiles = _tiles(problem, problem.demand())
    return padded(problem, tiles, _constants(problem, tiles))


def _constants(problem: Problem, tiles: tuning.Tiles, tma: bool = False) -> Constants:
    # The error of the quick tanh is lost in bfloat16's rounding, but would show in an lse.
    quick_tanh = problem.dtype == torch.bfloat16 and not problem.call.return_lse
    return problem.constants(tiles, tma, quick_tanh)


def _tiles(problem: Problem, demand: tuning.Demand) -> tuning.Tiles:
    tiles = tuning.tiles_for("forward", demand)
    # Triton shares the stages between the loads of page numbers and those of their tokens.
    return tiles._replace(stages=2 * tiles.stages - 1) if problem.page_size else tiles


def _pool(device: Device, call: AttentionCall) -> tuple[Any, Any, Scales]:
    def by_slot(plane: Tensor) -> View:
        """A plane is packed, and its slots come in whole pages."""
        _, slots, dim = plane.shape
        return View(plane.contiguous(), 0, slots * dim, 1, 0)

    if call.codes is None:
        return by_slot(call.k), by_slot(call.v), _NO_SCALES
    dtype = code_dtype(call.codes.codec, device.card.capability)
    scales = Scales(None, by_slot(call.codes.scales[0]), by_slot(call.codes.scales[1]))
    return by_slot(call.k.view(dtype)), by_slot(call.v.view(dtype)), scales


def padded(problem: Problem, tiles: tuning.Tiles, constants: Constants) -> Attend:
    work = problem.row_schedule(tiles.rows)
    if not (programs := work.blocks * problem.pairs):
        return _in_turn(problem, [])
    keys = problem.plan.keys_in_sight(cdiv(tiles.rows, problem.group))
    splits = tuning.splits(problem.device.card, programs, keys, tiles.rows)
    stage = _Stage(problem.launcher(kernels.forward, work, tiles, constants, splits))
    if splits > 1:
        rows = problem.rows * problem.pairs
        stage = _Stage(stage.attend, rows * splits, _merger(problem, rows, None, splits))
    return _in_turn(problem, [stage])


def _packed(problem: Problem) -> Attend:
    """Decodes and prefill chunks get a launch each, with tiles that no length changes."""
    decode_rows, stages = min(width_of(problem.group), tuning.DECODE_ROWS), []
    kinds = problem.plan.derived(("cuda by rows", tuning.DECODE_ROWS), _by_rows)
    for sequences, rows in zip(kinds, (decode_rows, tuning.MOST_ROWS), strict=True):
        if not len(sequences):
            continue
        tiles = _tiles(problem, problem.demand()._replace(rows=rows))
        share_out = partial(schedule.with_splits, problem.device, sequences, tiles.rows)
        work = problem.once(("splits", rows, tiles.rows), share_out)
        attend = problem.launcher(kernels.forward, work, tiles, _constants(problem, tiles))
        merge = None
        if work.merges is not None:
            merge = _merger(problem, len(work.merges) * problem.call.sizes.q_heads, work.merges)
        stages.append(_Stage(attend, work.parts, merge))
    return _in_turn(problem, stages)


def _by_rows(plan: AttentionPlan) -> tuple[HostInts, HostInts]:
    return plan.by_rows(tuning.DECODE_ROWS)


def _in_turn(problem: Problem, stages: list[_Stage]) -> Attend:
    """The result may outlive the call, so it holds none of the call's arrays."""
    empty, dim = problem.device.empty, problem.call.sizes.value_dim
    no_parts = problem.device.null(torch.float32)
    new_out = problem.per_query(problem.call.q.dtype, dim)
    new_lse = problem.per_query(torch.float32, filler=-math.inf)

    def run(*operands: Any) -> tuple[Tensor, Tensor]:
        results = new_out(), new_lse()
        for attend, lines, merge in stages:
            parts = empty((lines, dim + PART_TAIL), torch.float32) if lines else no_parts
            attend(*operands, *results, parts)
            if merge:
                merge(parts, *results)
        return results

    return run


def _merger(
    problem: Problem, rows: int, merges: Tensor | None, splits: int = 0
) -> Callable[[Tensor, Tensor, Tensor], object]:
    """With `merges`, each query has a count of splits of its own."""
    sizes, launch = (
        problem.call.sizes,
        problem.device.launcher(kernels.merge_splits, Launch((rows,))),
    )
    merges = problem.device.null(torch.int32) if merges is None else merges
    grain = math.gcd(sizes.value_dim, PART_TAIL)
    widths = sizes.value_dim // grain, grain, width_of(sizes.value_dim, 64), tuning.MOST_SPLITS
    rest = splits, sizes.q_heads, sizes.queries, *widths
    return lambda parts, out, lse: launch(parts, merges, out, lse, *rest)
