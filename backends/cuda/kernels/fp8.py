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
_SIZES = ("heads", "blocks", "tokens")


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


@triton.jit(do_not_specialize=_SIZES)
def round_rotated(
    x: View,
    codes: tl.tensor,
    scales: tl.tensor,
    heads: tl.tensor,
    blocks: tl.tensor,
    tokens: tl.tensor,
    COUNT: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Q or K into `codes` `[B, H, blocks * COUNT, WIDTH]`, with a scale a token.

    The rotation leaves q.k as it was, and spreads an outlier over every entry.
    """
    pair, batch, head, start = _tile_of(heads, blocks, COUNT)
    token = start + tl.arange(0, COUNT)
    vectors = entries(x, batch, head, token)[:, None]
    rotated = tl.full([COUNT, WIDTH], 0, tl.float32)
    for first in range(0, DIM, 32):
        column = first + tl.arange(0, 32)
        inside = (token < tokens)[:, None] & (column < DIM)[None, :]
        part = tl.load(vectors + column[None, :], inside, 0.0)
        signs = _signs(column, WIDTH).to(part.dtype)
        rotated = tl.dot(part, signs, rotated, input_precision="ieee")
    rotated *= WIDTH**-0.5

    size = tl.abs(rotated)
    amax = tl.maximum(tl.max(tl.where(size < INF, size, INF), 1), LEAST_PEAK)
    scale = tl.where(amax < INF, amax / FP8_MAX, float("nan"))
    scaled = tl.where((amax < INF)[:, None], rotated * (1 / scale)[:, None], 0.0)
    place = pair * blocks * COUNT + token
    tl.store(scales + place, scale)
    columns = tl.arange(0, WIDTH)[None, :]
    tl.store(codes + (place * WIDTH)[:, None] + columns, scaled.to(tl.float8e4nv))


@triton.jit(do_not_specialize=_SIZES)
def round_values(
    v: View,
    lengths: View,
    codes: tl.tensor,
    scales: tl.tensor,
    heads: tl.tensor,
    blocks: tl.tensor,
    tokens: tl.tensor,
    COUNT: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """V into `codes` `[B, H, WIDTH, blocks * COUNT]`, with `scales` `[B, H, WIDTH]`.

    A first launch, with no `codes`, raises the scales to fit every finite value within `lengths`.
    """
    pair, batch, head, start = _tile_of(heads, blocks, COUNT)
    if lengths is not None:
        tokens = tl.load(lengths.data + batch * lengths.batch)
    token, column = start + tl.arange(0, COUNT), tl.arange(0, WIDTH)
    tile = load_tokens(v, batch, head, start, token < tokens, COUNT, DIM, WIDTH, False)
    tile = tile.to(tl.float32)
    is_finite = tl.abs(tile) < INF
    channels = scales + pair * WIDTH + column
    if codes is None:
        amax = tl.maximum(tl.max(tl.where(is_finite, tl.abs(tile), 0.0), 0), LEAST_PEAK)
        tl.atomic_max(channels, amax / FP8_MAX, sem="relaxed")
    else:
        scaled = tl.where(is_finite, tile * (1 / tl.load(channels))[None, :], float("nan"))
        lines = codes + (pair * WIDTH + column) * blocks * COUNT
        tl.store(lines[None, :] + token[:, None], scaled.to(tl.float8e4nv))
