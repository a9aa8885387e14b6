"""Launches attention on tensors or on a cache's pages, splitting the keys where rows are few."""

from typing import Any

import torch
from torch import Tensor

from ....backend_api.calls import AttentionCall
from ..device import Device, Launch
from ..kernels import forward as kernels
from ..kernels.records import Constants, Scales, View
from . import tuning
from .operands import cdiv, code_dtype, streamed, vectors
from .problem import Problem


def attend(device: Device, call: AttentionCall) -> tuple[Tensor, Tensor]:
    q = call.q
    if call.codes is None and call.k.dtype != q.dtype:
        q = q.float()  # It holds both exactly.
    problem = Problem(device, call, q.dtype)
    # The error of the quick tanh is lost in bfloat16's rounding, but would show in an lse.
    quick_tanh = q.dtype == torch.bfloat16 and not call.return_lse
    if call.pages is not None:
        tiles = tuning.forward(problem.demand())
        # Triton shares the stages between the loads of page numbers and those of their tokens.
        tiles = tiles._replace(stages=2 * tiles.stages - 1)
        constants = problem.constants(tiles, False, quick_tanh)
        return launch(problem, tiles, constants, vectors(q), *_pool(device, call))

    k, v = vectors(call.k), vectors(call.v)
    # TMA can't stop at a row's length, and what lies beyond that may be NaN.
    tma = problem.rows > tuning.DECODE_ROWS and call.kv_lengths is None and problem.can_stream(k, v)
    tiles = tuning.forward(problem.demand(tma))
    return launch(
        problem,
        tiles,
        problem.constants(tiles, tma, quick_tanh),
        vectors(q),
        streamed(k, tma, tiles.keys, problem.width),
        streamed(v, tma, tiles.keys, problem.value_width),
        Scales(),
    )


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
    device, call = problem.device, problem.call
    shape, dim = call.q.shape[:3], call.sizes.value_dim
    out, lse = device.empty((*shape, dim), call.q.dtype), device.empty(shape, torch.float32)
    blocks = cdiv(problem.rows, tiles.rows)
    if not (programs := blocks * problem.pairs):
        return out, lse
    keys = problem.plan.keys_in_sight(cdiv(tiles.rows, problem.group))
    splits = tuning.splits(device.card, programs, keys, tiles.rows)
    how = tiles.launch(programs, splits)
    common = *problem.arguments(blocks), constants
    if splits == 1:
        device.run_triton(kernels.forward, how, *operands, out, lse, None, *common)
        return out, lse

    parts = [device.empty((*shape, splits, n), torch.float32) for n in (dim, 1, 1)]
    device.run_triton(kernels.forward, how, *operands, *parts, *common)
    device.run_triton(
        kernels.merge_splits, Launch((lse.numel(),)), *parts, out, lse, splits,
        tuning.MOST_SPLITS, dim, problem.value_width,
    )  # fmt: skip
    return out, lse
