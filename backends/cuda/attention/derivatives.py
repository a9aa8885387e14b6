"""Launches attention's vjp and jvp."""

import torch
from torch import Tensor

from ....backend_api.calls import (
    AttentionGradients,
    AttentionJvpCall,
    AttentionVjpCall,
    ModGradients,
)
from ....fallback.attention.mod_arrays import unpacked
from ....fallback.defaults import completed
from ..kernels import backward
from ..kernels import jvp as tangents
from ..primitives import TorchPrimitives
from . import tuning
from .operands import cdiv, per_head, streamed, view
from .problem import Problem
from .schedule import PlanTables, Schedule


def _scratch(problem: Problem, step: int) -> backward.Scratch:
    """With each KV head's rows rounded up to a multiple of `step`."""
    device, sizes = problem.device, problem.call.sizes
    rows = sizes.batch, sizes.kv_heads, cdiv(problem.rows, step) * step
    return backward.Scratch(
        *(device.empty((*rows, n), problem.dtype) for n in (problem.width, problem.value_width)),
        *(device.empty(rows, torch.float32) for _ in range(2)),
    )


def vjp(tables: PlanTables, call: AttentionVjpCall) -> AttentionGradients | ModGradients:
    forward, sizes = call.forward, call.forward.sizes
    device, dtype = tables.device, forward.q.dtype
    problem = Problem(tables, forward, dtype, call.wants_dmod_arrays)
    demand = problem.demand()
    by_rows, by_keys = tuning.tiles_for("dq", demand), tuning.tiles_for("dkv", demand)
    q, k, v, out, d_out = map(
        problem.vectors, (forward.q, forward.k, forward.v, call.out, call.d_out)
    )
    lse, null = call.lse.contiguous(), device.null(torch.float32)
    d_lse = null if call.d_lse is None else call.d_lse.contiguous()
    dq = problem.per_query(dtype, sizes.head_dim)()
    dk, dv = (device.empty(x.data.shape, dtype) for x in (k, v))
    dbias = device.empty(forward.bias.shape, torch.float32).zero_() if call.wants_dbias else None
    sink_parts = null if forward.sinks is None else problem.per_query(torch.float32)()

    if problem.plan.is_packed:
        scratch = _scratch(problem, backward.SCRATCH_STEP.value)
        work = problem.row_schedule(by_rows.rows)
        if problem.plan.keys.sum() < sizes.keys:  # No program writes the keys of no sequence.
            dk.zero_()
            dv.zero_()
    else:
        scratch = _scratch(problem, max(by_rows.rows, by_keys.rows))
        work = Schedule(scratch.base.shape[2] // by_rows.rows)
    tma = problem.can_stream_keys(k, v)
    problem.run(
        backward.backward_rows,
        work,
        by_rows,
        problem.constants(by_rows, tma),
        q,
        streamed(k, tma, by_rows.keys, problem.width),
        streamed(v, tma, by_rows.keys, problem.value_width),
        *(out, lse, d_out, d_lse, dq, problem.pairs_of(dbias), sink_parts, scratch),
    )
    kept_q, kept_d_out, bases, deltas = map(view, scratch)
    tma = not problem.plan.is_packed and problem.can_stream(kept_q, kept_d_out)
    problem.run(
        backward.backward_keys,
        problem.key_schedule(by_keys.keys),
        by_keys,
        problem.constants(by_keys, tma),
        streamed(kept_q, tma, by_keys.rows, problem.width),
        streamed(kept_d_out, tma, by_keys.rows, problem.value_width),
        *(bases, deltas, k, v, dk, dv, problem.seen_by(by_keys.keys)),
    )
    if dbias is not None:
        dbias = dbias.to(forward.bias.dtype)
    dsinks = None if forward.sinks is None else sink_parts.sum((0, 2)).to(forward.sinks.dtype)
    if forward.mods is None or not call.wants_dmod_arrays:
        return AttentionGradients(dq, dk, dv, dbias, dsinks)
    p, sums = completed(TorchPrimitives(device)), problem.terms.mods.sums
    return ModGradients(dq, dk, dv, dbias, dsinks, unpacked(p, forward.mods.arrays, sums))


def jvp(tables: PlanTables, call: AttentionJvpCall) -> tuple[Tensor, Tensor]:
    device, forward = tables.device, call.forward
    problem = Problem(tables, forward, forward.q.dtype)
    tiles = tuning.tiles_for(
        "jvp", problem.demand(False, 0 if call.dbias is None else call.dbias.itemsize)
    )
    out, d_out = (problem.per_query(forward.q.dtype, forward.sizes.value_dim)() for _ in range(2))
    given = tangents.Tangents(
        problem.vectors(call.dq),
        problem.vectors(call.dk),
        problem.vectors(call.dv),
        problem.pairs_of(call.dbias),
        per_head(device.null(forward.q.dtype) if call.dsinks is None else call.dsinks),
    )
    problem.run(
        tangents.jvp,
        problem.row_schedule(tiles.rows),
        tiles,
        problem.constants(tiles),
        *map(problem.vectors, (forward.q, forward.k, forward.v)),
        *(given, out, d_out),
    )
    return out, d_out
