"""Dropout's generator, straight from its specification in `docs/attention.md`."""

from typing import Any

import numpy as np


def _mix(x: Any) -> Any:
    x = x % 2**32
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


def factors(shape: tuple[int, ...], dropout_p: Any, seed: Any, first_sequence: int = 0) -> Any:
    """What multiplies each weight of `[B, Hq, L, S]`."""
    z = (int(seed) + 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    high, low = divmod(z ^ z >> 31, 2**32)
    b, h, i, j = np.ix_(*(np.arange(size, dtype=np.uint64) for size in shape))
    row = _mix(_mix(low + (b + first_sequence) * 0x9E3779B9 + i) + h)
    stays = _mix(row + _mix(high + j)) >> 8 >= round(float(dropout_p) * 2**24)
    return np.where(stays, 1 / (1 - float(dropout_p) or 1), 0)
