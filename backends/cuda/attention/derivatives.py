"""Launches attention's vjp and jvp."""

import torch
from torch import Tensor

from ....backend_api.calls import AttentionGradients, AttentionJvpCall, AttentionVjpCall
from ..device import Device
from ..kernels import backward
from ..kernels import jvp as tangents
from . import tuning
from .operands import cdiv, head_view, optional_view, streamed, vectors, view
from .problem import Problem


def vjp(device: Device, call: AttentionVjpCall) -> AttentionGradients:
    forward, sizes = call.forward, call.forward.sizes
    dtype = forward.q.dtype
    problem = Problem(device, forward, dtype)
    demand = problem.demand()
    by_rows, by_keys = tuning.backward_rows(demand), tuning.backward_keys(demand)
    q, k, v, out, d_out = map(vectors, (forward.q, forward.k, forward.v, call.out, call.d_out))
    dq, dk, dv = (device.empty(x.data.shape, dtype) for x in (q, k, v))
    dbias = device.empty(forward.bias.shape, torch.float32).zero_() if call.wants_dbias else None
    dsinks = None if forward.sinks is None else device.empty(dq.shape[:3], torch.float32)

    step = max(by_rows.rows, by_keys.rows)
    rows = sizes.batch, sizes.kv_heads, cdiv(problem.rows, step) * step
    packed = backward.Packed(
        *(device.empty((*rows, n), dtype) for n in (problem.width, problem.value_width)),
        *(device.empty(rows, torch.float32) for _ in range(2)),
    )
    blocks = rows[2] // by_rows.rows
    if programs := blocks * problem.pairs:
        tma = forward.kv_lengths is None and problem.can_stream(k, v)
        device.run_triton(
            backward.backward_rows,
            by_rows.launch(programs),
            q,
            streamed(k, tma, by_rows.keys, problem.width),
            streamed(v, tma, by_rows.keys, problem.value_width),
            *(
                out,
                view(call.lse),
                d_out,
                optional_view(call.d_lse),
                dq,
                optional_view(dbias),
                dsinks,
                packed,
            ),
            *problem.arguments(blocks),
            problem.constants(by_rows, tma),
        )
    blocks = cdiv(sizes.keys, by_keys.keys)
    if programs := blocks * problem.pairs:
        packed_q, packed_d_out, bases, deltas = map(view, packed)
        tma = problem.can_stream(packed_q, packed_d_out)
        device.run_triton(
            backward.backward_keys,
            by_keys.launch(programs),
            streamed(packed_q, tma, by_keys.rows, problem.width),
            streamed(packed_d_out, tma, by_keys.rows, problem.value_width),
            *(bases, deltas, k, v, dk, dv),
            *problem.arguments(blocks),
            problem.constants(by_keys, tma),
        )
    if dbias is not None:
        dbias = dbias.to(forward.bias.dtype)
    if dsinks is not None:
        dsinks = dsinks.sum((0, 2)).to(forward.sinks.dtype)
    return AttentionGradients(dq, dk, dv, dbias, dsinks)


def jvp(device: Device, call: AttentionJvpCall) -> tuple[Tensor, Tensor]:
    forward = call.forward
    problem = Problem(device, forward, forward.q.dtype)
    tiles = tuning.jvp(problem.demand(False, 0 if call.dbias is None else call.dbias.itemsize))
    shape = *forward.q.shape[:3], forward.sizes.value_dim
    out, d_out = (device.empty(shape, forward.q.dtype) for _ in range(2))
    given = tangents.Tangents(
        vectors(call.dq),
        vectors(call.dk),
        vectors(call.dv),
        optional_view(call.dbias),
        head_view(call.dsinks),
    )
    blocks = cdiv(problem.rows, tiles.rows)
    if programs := blocks * problem.pairs:
        device.run_triton(
            tangents.jvp,
            tiles.launch(programs),
            *map(vectors, (forward.q, forward.k, forward.v)),
            *(given, out, d_out),
            *problem.arguments(blocks),
            problem.constants(tiles),
        )
    return out, d_out
