"""Launches attention on the FP8 tensor cores."""

import math
from typing import Any

import torch
from torch import Tensor

from ....backend_api.calls import AttentionCall
from ..device import Launch
from ..kernels import fp8 as kernels
from ..kernels.records import Scales, View
from . import forward, tuning
from .operands import cdiv, streamed, vectors, view
from .problem import Problem
from .schedule import PlanTables

FP8 = torch.float8_e4m3fn
_TOKENS = 64
"""In a tile of the kernel that rounds Q and K."""
_PADDING = 128
"""Codes are padded with zeros to whole tiles of any kernel."""


def _rounding(x: Tensor, count: int) -> tuple[Launch, int, tuple[int, ...]]:
    """The launch, the padded count of tokens, and the arguments that give the sizes."""
    batch, heads, tokens, dim = x.shape
    padded = cdiv(tokens, _PADDING) * _PADDING
    blocks = padded // count
    how = Launch((batch * heads * blocks,), 8 if dim * count > 8192 else 4, 2)
    grain = math.gcd(dim, 16)
    return how, padded, (heads, blocks, tokens, dim // grain, grain, count)


def _rotated(problem: Problem, x: Tensor) -> tuple[View, View]:
    device, (how, padded, sizes) = problem.device, _rounding(x, _TOKENS)
    codes = device.empty((*x.shape[:2], padded, problem.width), FP8)
    scales = device.empty(codes.shape[:3], torch.float32)
    device.run_triton(kernels.round_rotated, how, vectors(x), codes, scales, *sizes, problem.width)
    return view(codes), view(scales)


def _values(problem: Problem, tile_keys: int, tma: bool) -> tuple[Any, View, Any, View]:
    """V's codes and their scales, by token and then by tile."""
    device, v, width = problem.device, problem.call.v, problem.value_width
    how, padded, sizes = _rounding(v, tile_keys)
    codes = [device.empty((*v.shape[:2], width, padded), FP8) for _ in range(2)]
    scales = [device.empty((*v.shape[:2], padded), torch.float32) for _ in range(2)]
    results = codes[0], scales[0], codes[1], scales[1]
    device.run_triton(kernels.round_values, how, vectors(v), *results, *sizes, width)
    by_token, by_tile = (streamed(view(x if tma else x.mT), tma, width, tile_keys) for x in codes)
    return by_token, view(scales[0]), by_tile, view(scales[1])


def attend(tables: PlanTables, call: AttentionCall) -> forward.Results:
    problem = Problem(tables, call, FP8)
    tma = problem.can_stream()
    tiles = tuning.tiles_for("forward", problem.demand(tma))
    (q, q_scales), (k, k_scales) = _rotated(problem, call.q), _rotated(problem, call.k)
    v, v_scales, tile_codes, tile_scales = _values(problem, tiles.keys, tma)
    keys = streamed(k, tma, tiles.keys, problem.width)
    operands = q, keys, v, Scales(q_scales, k_scales, v_scales, tile_codes, tile_scales)
    constants = problem.constants(tiles, tma, quick_tanh=True)
    return forward.padded(problem, tiles, constants)(call, *operands)
