"""Rotary positions, in 64-bit fractions of a turn, whose products wrap round as angles do.

`mx.fast.rope` multiplies in float32, so at position 16M its angles are off by a radian.
"""

import functools
import math
from collections.abc import Callable

import mlx.core as mx
import numpy as np

from ...backend_api.calls import RopeCall
from ...fallback.rope import FREQUENCY_LIMIT, rope_frequencies
from .primitives import MlxPrimitives, from_host

_RADIAN = 0x28BE60DB9391054A  # 2**64 / (2 pi)
_RADIAN_HIGH = (_RADIAN + 2**31) >> 32
_RADIAN_LOW = _RADIAN - (_RADIAN_HIGH << 32)  # Signed, so that its products fit 63 bits.


@functools.lru_cache(maxsize=64)
def _default_turns(base: float, pairs: int) -> mx.array:
    turns = rope_frequencies(base, pairs) / math.tau % 1
    return from_host((turns * 2.0**64).astype(np.uint64))


def _turns_of(frequencies: mx.array) -> mx.array:
    """From the whole radians, their next 32 bits, and what is left."""
    whole = frequencies.astype(mx.int64)
    fraction = (frequencies - whole.astype(mx.float32)) * 2.0**32
    bits = fraction.astype(mx.int64)
    rest = ((fraction - bits.astype(mx.float32)) * float(_RADIAN_HIGH)).astype(mx.int64)
    of_fraction = bits * _RADIAN_HIGH + ((bits * _RADIAN_LOW) >> 32) + rest
    return whole.astype(mx.uint64) * _RADIAN + of_fraction.astype(mx.uint64)


def _angles(positions: mx.array, frequencies: mx.array) -> mx.array:
    """Within half a turn of 0. `frequencies` holds radians as floats, or turns as integers."""
    if frequencies.dtype == mx.uint64:
        turns = (positions.astype(mx.uint64) * frequencies).astype(mx.int64) >> 32
        return (turns * round(math.tau * 2**29)).astype(mx.float32) * 2.0**-61
    given = frequencies.astype(mx.float32)
    fixed = mx.stop_gradient(given)
    # The zero gives `mx.grad` the derivative in the frequencies, which integers can't carry.
    zero = mx.where(mx.abs(fixed) < FREQUENCY_LIMIT, given - fixed, math.nan)
    return _angles(positions, _turns_of(fixed)) + positions.astype(mx.float32) * zero


def _turned(
    x: mx.array, partners: mx.array, signs: mx.array, positions: mx.array, frequencies: mx.array
) -> mx.array:
    angles = _angles(positions, frequencies)  # In float32, to which x is then promoted.
    return (x * mx.cos(angles) + partners * (mx.sin(angles) * signs)).astype(x.dtype)


class Rope:
    def __init__(self, p: MlxPrimitives) -> None:
        self._p = p
        self._turned = p.fused(_turned)
        self._signs = [from_host(np.array(x, np.float32)) for x in ([[-1], [1]], [-1, 1])]

    def bind(self, like: RopeCall) -> Callable[[RopeCall], mx.array]:
        return functools.partial(self._rope, from_host(like.positions[:, None, :, None, None]))

    def _rope(self, positions: mx.array, call: RopeCall) -> mx.array:
        p, x = self._p, self._p.fitting(call.x)
        *leading, dim = x.shape
        rotated = dim if call.rotary_dim is None else call.rotary_dim
        if x.size == 0 or rotated == 0:
            return x
        pairs, frequencies = rotated // 2, call.inv_freq
        if frequencies is None:
            frequencies = _default_turns(call.base, pairs)
        with mx.stream(p.device):
            paired = x if rotated == dim else x[..., :rotated]
            if call.interleaved:
                paired, frequencies = paired.reshape(*leading, pairs, 2), frequencies[:, None]
            else:
                paired = paired.reshape(*leading, 2, pairs)
            partners = mx.flip(paired, 4 if call.interleaved else 3)
            signs = self._signs[call.interleaved]
            y = self._turned(paired, partners, signs, positions, frequencies).flatten(3)
            return y if rotated == dim else mx.concatenate([y, x[..., rotated:]], 3)
