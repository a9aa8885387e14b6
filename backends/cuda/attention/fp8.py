"""Launches attention on the FP8 tensor cores."""

import torch
from torch import Tensor

from ....backend_api.calls import AttentionCall
from ..device import Device, Launch
from ..kernels import fp8 as kernels
from ..kernels.records import Scales, View
from . import forward, tuning
from .operands import cdiv, streamed, vectors, view
from .problem import Problem

FP8 = torch.float8_e4m3fn
_TOKENS = 64
"""In a tile of the kernels that round."""
_PADDING = 128
"""Codes are padded with zeros to whole tiles of any kernel."""


def _rounding(x: Tensor) -> tuple[Launch, int, tuple[int, ...]]:
    """The launch, the padded count of tokens, and the arguments that give the sizes."""
    batch, heads, tokens, dim = x.shape
    padded = cdiv(tokens, _PADDING) * _PADDING
    blocks = padded // _TOKENS
    how = Launch((batch * heads * blocks,), 8 if dim > 128 else 4, 2)
    return how, padded, (heads, blocks, tokens, _TOKENS, dim)


def _rotated(problem: Problem, x: Tensor) -> tuple[View, View]:
    device, (how, padded, sizes) = problem.device, _rounding(x)
    codes = device.empty((*x.shape[:2], padded, problem.width), FP8)
    scales = device.empty(codes.shape[:3], torch.float32)
    device.run_triton(kernels.round_rotated, how, vectors(x), codes, scales, *sizes, problem.width)
    return view(codes), view(scales)


def _values(problem: Problem, v: Tensor) -> tuple[Tensor, View]:
    device, (how, padded, sizes) = problem.device, _rounding(v)
    codes = device.empty((*v.shape[:2], problem.value_width, padded), FP8)
    scales = device.empty(codes.shape[:3], torch.float32).zero_()
    table, given = problem.terms.table, vectors(v)
    lengths = None if table is None else table._replace(data=table.data[:, 1])
    for target in (None, codes):
        device.run_triton(
            kernels.round_values, how, given, lengths, target, scales, *sizes, problem.value_width
        )
    return codes, view(scales)


def attend(device: Device, call: AttentionCall) -> tuple[Tensor, Tensor]:
    problem = Problem(device, call, FP8)
    tma = problem.can_stream()
    tiles = tuning.tiles_for("forward", problem.demand(tma))
    (q, q_scales), (k, k_scales) = _rotated(problem, call.q), _rotated(problem, call.k)
    v, v_scales = _values(problem, call.v)
    operands = (
        q,
        streamed(k, tma, tiles.keys, problem.width),
        streamed(view(v if tma else v.mT), tma, problem.value_width, tiles.keys),
        Scales(q_scales, k_scales, v_scales),
    )
    constants = problem.constants(tiles, tma, quick_tanh=True)
    return forward.padded(problem, tiles, constants)(*operands)
