"""Launches attention on tensors or on pages, splitting the keys where rows are few."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....backend_api.calls import AttentionCall, HostInts
from ....backend_api.plan import AttentionPlan
from ..device import Device, Launch
from ..kernels import forward as kernels
from ..kernels.records import Constants, Parts, Scales, View
from . import schedule, tuning
from .operands import cdiv, code_dtype, in_place, streamed, width_of
from .problem import Problem


def attend(device: Device, call: AttentionCall) -> tuple[Tensor, Tensor]:
    q = call.q
    if call.codes is None and call.k.dtype != q.dtype:
        q = q.float()  # It holds both exactly.
    problem = Problem(device, call, q.dtype)
    # The error of the quick tanh is lost in bfloat16's rounding, but would show in an lse.
    quick_tanh = q.dtype == torch.bfloat16 and not call.return_lse
    if call.pages is not None:
        k, v, scales = _pool(device, call)
    else:
        as_view = problem.vectors if call.block_table is None else in_place
        k, v, scales = as_view(call.k), as_view(call.v), Scales()
    if problem.plan.is_packed:
        return _launch_packed(problem, quick_tanh, problem.vectors(q), k, v, scales)

    tma = problem.rows > tuning.DECODE_ROWS and not call.pages and problem.can_stream_keys(k, v)
    tiles = _tiles(problem, problem.demand(tma))
    return launch(
        problem,
        tiles,
        problem.constants(tiles, tma, quick_tanh),
        problem.vectors(q),
        streamed(k, tma, tiles.keys, problem.width),
        streamed(v, tma, tiles.keys, problem.value_width),
        scales,
    )


def _tiles(problem: Problem, demand: tuning.Demand) -> tuning.Tiles:
    tiles = tuning.forward(demand)
    # Triton shares the stages between the loads of page numbers and those of their tokens.
    return tiles._replace(stages=2 * tiles.stages - 1) if problem.page_size else tiles


def _pool(device: Device, call: AttentionCall) -> tuple[Any, Any, Scales]:
    def by_slot(plane: Tensor) -> View:
        """A plane is packed, and its slots come in whole pages."""
        return View(plane.contiguous(), 0, plane.shape[1] * plane.shape[2], 1, 0)

    if call.codes is None:
        return by_slot(call.k), by_slot(call.v), Scales()
    dtype = code_dtype(call.codes.codec, device.card.capability)
    scales = Scales(k=by_slot(call.codes.scales[0]), v=by_slot(call.codes.scales[1]))
    return by_slot(call.k.view(dtype)), by_slot(call.v.view(dtype)), scales


def launch(
    problem: Problem, tiles: tuning.Tiles, constants: Constants, *operands: Any
) -> tuple[Tensor, Tensor]:
    """`operands` are the kernel's q, k, v and scales."""
    out, lse = _results(problem)
    work = problem.row_schedule(tiles.rows)
    if not (programs := work.blocks * problem.pairs):
        return out, lse
    keys = problem.plan.keys_in_sight(cdiv(tiles.rows, problem.group))
    splits = tuning.splits(problem.device.card, programs, keys, tiles.rows)
    if splits == 1:
        problem.run(kernels.forward, work, tiles, constants, *operands, out, lse, None)
        return out, lse

    parts = _parts(problem, lse.numel() * splits)
    problem.run(
        kernels.forward, work, tiles, constants, *operands, None, None, parts, splits=splits
    )
    _merge(problem, lse.numel(), parts, None, out, lse, splits)
    return out, lse


def _launch_packed(problem: Problem, quick_tanh: bool, *operands: Any) -> tuple[Tensor, Tensor]:
    """Decodes and prefill chunks get a launch each, with tiles that no length changes."""
    out, lse = _results(problem)
    decode_rows = min(width_of(problem.group), tuning.DECODE_ROWS)
    kinds = problem.plan.derived(("cuda by rows", tuning.DECODE_ROWS), _by_rows)
    for sequences, rows in zip(kinds, (decode_rows, tuning.MOST_ROWS), strict=True):
        if not len(sequences):
            continue
        tiles = _tiles(problem, problem.demand()._replace(rows=rows))
        share_out = partial(schedule.with_splits, problem.device, sequences, tiles.rows)
        work = problem.once(("splits", rows, tiles.rows), share_out)
        parts, constants = _parts(problem, work.parts), problem.constants(tiles, False, quick_tanh)
        problem.run(kernels.forward, work, tiles, constants, *operands, out, lse, parts)
        if work.merges is not None:
            _merge(problem, len(work.merges) * lse.shape[1], parts, work.merges, out, lse)
    return out, lse


def _by_rows(plan: AttentionPlan) -> tuple[HostInts, HostInts]:
    return plan.by_rows(tuning.DECODE_ROWS)


def _results(problem: Problem) -> tuple[Tensor, Tensor]:
    out = problem.per_query(problem.call.q.dtype, problem.call.sizes.value_dim)
    return out, problem.per_query(torch.float32, filler=-math.inf)


def _parts(problem: Problem, count: int) -> Parts:
    widths = problem.call.sizes.value_dim, 1, 1
    return Parts(*(problem.device.empty((count, n), torch.float32) for n in widths))


def _merge(
    problem: Problem,
    rows: int,
    parts: Parts,
    merges: Tensor | None,
    out: Tensor,
    lse: Tensor,
    splits: int = 0,
) -> None:
    """With `merges`, each query has a count of splits of its own."""
    sizes = problem.call.sizes
    problem.device.run_triton(
        kernels.merge_splits, Launch((rows,)), parts, merges, out, lse,
        splits, sizes.q_heads, sizes.queries,
        tuning.MOST_SPLITS, sizes.value_dim, problem.value_width,
    )  # fmt: skip
