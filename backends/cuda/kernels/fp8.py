"""Rounds Q, K and V to FP8 for the tensor cores. Each program takes one tile of one head."""

import triton
import triton.language as tl

from ....backend_api.codes import LARGEST
from .records import View
from .scores import INF
from .tiles import entries, load_tokens

FP8_MAX = tl.constexpr(float(LARGEST["fp8"]))
LEAST_PEAK = tl.constexpr(1e-20)
"""Keeps scales above 0, which would turn a hidden key's -inf into NaN."""
_SIZES = ("heads", "blocks", "tokens", "grains")


@triton.jit
def _tile_of(
    heads: tl.tensor, blocks: tl.tensor, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The head among all, its batch row, the head within that, and the first token."""
    program = tl.program_id(0)
    pair = (program // blocks).to(tl.int64)
    return pair, pair // heads, pair % heads, program % blocks * COUNT


@triton.jit
def _signs(rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Rows of a Hadamard matrix, each negated or not by a fixed pseudo-random choice."""
    bits = rows[:, None] & tl.arange(0, WIDTH)[None, :]
    bits ^= bits >> 4
    bits ^= bits >> 2
    bits ^= bits >> 1
    flips = (rows * rows * 73 + rows * 41) % 257
    return tl.where((bits ^ flips[:, None]) & 1 == 0, 1.0, -1.0)


@triton.jit
def _peaks(tile: tl.tensor) -> tl.tensor:
    """Each vector's largest size, which is inf if it holds a NaN."""
    size = tl.abs(tile)
    return tl.maximum(tl.max(tl.where(size < INF, size, INF), 1), LEAST_PEAK)


@triton.jit
def _rounded(tile: tl.tensor, peaks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each vector's codes and scale. One that isn't finite gets zeros and a scale of NaN."""
    scale = tl.where(peaks < INF, peaks / FP8_MAX, float("nan"))
    scaled = tl.where((peaks < INF)[:, None], tile * (1 / scale)[:, None], 0.0)
    return scaled.to(tl.float8e4nv), scale


@triton.jit(do_not_specialize=_SIZES)
def round_rotated(
    x: View,
    codes: tl.tensor,
    scales: tl.tensor,
    heads: tl.tensor,
    blocks: tl.tensor,
    tokens: tl.tensor,
    grains: tl.tensor,
    GRAIN: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Q or K into `codes` `[B, H, blocks * COUNT, WIDTH]`, with a scale a token.

    The rotation leaves q.k as it was, and spreads an outlier over every entry.
    """
    pair, batch, head, start = _tile_of(heads, blocks, COUNT)
    token = start + tl.arange(0, COUNT)
    vectors = entries(x, batch, head, token)[:, None]
    rotated = tl.full([COUNT, WIDTH], 0, tl.float32)
    for first in range(0, grains * GRAIN, 32):
        column = first + tl.arange(0, 32)
        inside = (token < tokens)[:, None] & (column < grains * GRAIN)[None, :]
        part = tl.load(vectors + column[None, :], inside, 0.0)
        signs = _signs(column, WIDTH).to(part.dtype)
        rotated = tl.dot(part, signs, rotated, input_precision="ieee")
    rotated *= WIDTH**-0.5
    rounded, scale = _rounded(rotated, _peaks(rotated))
    place = pair * blocks * COUNT + token
    tl.store(scales + place, scale)
    columns = tl.arange(0, WIDTH)[None, :]
    tl.store(codes + (place * WIDTH)[:, None] + columns, rounded)


@triton.jit(do_not_specialize=_SIZES)
def round_values(
    v: View,
    codes: tl.tensor,
    scales: tl.tensor,
    tile_codes: tl.tensor,
    tile_scales: tl.tensor,
    heads: tl.tensor,
    blocks: tl.tensor,
    tokens: tl.tensor,
    grains: tl.tensor,
    GRAIN: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """V into `codes` `[B, H, WIDTH, blocks * COUNT]`, with a scale a token.

    `tile_codes` gets V again, with one scale for the tile. Those serve only rows that see the whole
    tile, since a hidden token would coarsen the others.
    """
    pair, batch, head, start = _tile_of(heads, blocks, COUNT)
    token, column = start + tl.arange(0, COUNT), tl.arange(0, WIDTH)
    tile = load_tokens(v, batch, head, start, token < tokens, COUNT, grains * GRAIN, WIDTH, False)
    tile = tile.to(tl.float32)
    peaks = _peaks(tile)
    places = ((pair * WIDTH + column) * blocks * COUNT)[None, :] + token[:, None]
    rounded, scale = _rounded(tile, peaks)
    tl.store(codes + places, rounded)
    tl.store(scales + pair * blocks * COUNT + token, scale)
    rounded, scale = _rounded(tile, tl.zeros_like(peaks) + tl.max(peaks, 0))
    tl.store(tile_codes + places, rounded)
    tl.store(
        tile_scales + pair * blocks * COUNT + tl.zeros_like(token) + start // COUNT,
        scale,
        token == start,
    )
