"""Rotary positions. No angle is a float32 product, which at position 16M is off by a radian."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend_api.calls import RopeCall
from .context import Context
from .expr import Expr, concat

FREQUENCY_LIMIT = 2.0**20
"""Without float64, an `inv_freq` of this size or more gives NaN. Refusing it needs a read-back."""

_RADIX = 2.0**10
_PLACES = FREQUENCY_LIMIT / _RADIX ** np.arange(9)
"""What each digit of a frequency is worth. The first is 0 in any frequency under the limit."""
_TURN_STEPS = 2**13
_SHORT_TAU = 6.28125  # Of 8 bits, so that its product with 13 bits of a turn is exact.


@functools.lru_cache(maxsize=64)
def rope_frequencies(base: float, pairs: int) -> NDArray[np.float64]:
    """The default `inv_freq`, in radians a position."""
    frequencies = base ** (np.arange(pairs, dtype=np.float64) / -pairs)
    frequencies.flags.writeable = False
    return frequencies


def _truncated(x: Expr) -> Expr:
    return x.cast("int32").cast("float32")


def _digits(frequencies: Expr) -> Expr:
    """`[8, pairs]` whole numbers under the radix, worth `_PLACES[1:]`. At most four aren't 0."""
    scales = frequencies.p.from_numpy((1 / _PLACES[:, None]).astype(np.float32))
    scaled = frequencies * frequencies.wrap(scales)
    # A float32 beyond 2**24 is whole already, and may not fit an int32.
    leading = _truncated(scaled).where(scaled * scaled < 2.0**48, scaled)
    return leading.slice(0, range(1, len(_PLACES))) - leading.slice(0, range(8)) * _RADIX


def _reduced_angles(positions: NDArray[np.int64], frequencies: Expr) -> Expr:
    """`positions[..., None] * frequencies`, less whole turns, from float32 arithmetic alone.

    The host works out how far one unit of each digit turns each position, as a multiple of 2**-13
    turns and a small rest. The first part's products with the digits, and their sum, are exact.
    """
    turns = positions[..., None, None] * (_PLACES[1:, None] / math.tau)
    turns -= np.rint(turns)
    coarse = np.rint(turns * _TURN_STEPS) / _TURN_STEPS
    digits, shape = _digits(frequencies), (*positions.shape, *frequencies.shape)
    exact, rest = (
        (digits * digits.wrap(digits.p.from_numpy(x.astype(np.float32)))).sum(-2).reshape(*shape)
        for x in (coarse, (turns - coarse) * math.tau)
    )
    exact = exact - (_truncated(exact + 2048.5) - 2048)  # Less the nearest whole turn.
    angles = exact * _SHORT_TAU + (exact * (math.tau - _SHORT_TAU) + rest)
    return angles.where(frequencies * frequencies < FREQUENCY_LIMIT**2, math.nan)


def _cos_and_sin(x: Expr, call: RopeCall, pairs: int) -> tuple[Expr, Expr]:
    """Each is `[1 or B, 1, L, pairs]`, in x's dtype."""
    p, positions = x.p, call.positions[:, None]
    if "float64" in p.dtypes:
        inv_freq = call.inv_freq
        if inv_freq is None:
            inv_freq = p.from_numpy(rope_frequencies(call.base, pairs).copy())
        on_device = x.wrap(p.from_numpy(positions[..., None].astype(np.float64)))
        angles = on_device * x.wrap(inv_freq).cast("float64")
    elif call.inv_freq is not None:
        angles = _reduced_angles(positions, x.wrap(call.inv_freq).cast("float32"))
    else:
        turns = positions[..., None] * (rope_frequencies(call.base, pairs) / math.tau)
        angles = x.wrap(p.from_numpy(((turns - np.rint(turns)) * math.tau).astype(np.float32)))
    return x.wrap(p.cos(angles.data)).cast(x.dtype), x.wrap(p.sin(angles.data)).cast(x.dtype)


def rope(context: Context, call: RopeCall) -> Any:
    x = Expr(context.primitives, call.x)
    *leading, dim = x.shape
    rotated = dim if call.rotary_dim is None else call.rotary_dim
    pairs, wide = rotated // 2, x.widened()
    cos, sin = _cos_and_sin(wide, call, pairs)

    if call.interleaved:
        a, b = (wide.slice(3, range(min(first, rotated), rotated, 2)) for first in (0, 1))
    else:
        a, b = wide.slice(3, range(pairs)), wide.slice(3, range(pairs, rotated))
    parts = [a * cos - b * sin, a * sin + b * cos]
    if call.interleaved:
        parts = [
            concat([z.reshape(*leading, pairs, 1) for z in parts], 4).reshape(*leading, rotated)
        ]
    if rotated < dim:
        parts.append(wide.slice(3, range(rotated, dim)))
    return concat(parts, 3).cast(x.dtype).data
