"""Which weights attention's dropout keeps. `docs/attention.md` specifies the generator.

A weight's fate depends on two 32-bit words, one for its row and one for its key, so a kernel hashes
each row and each key once, and then mixes once for each weight.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .calls import Keys, indices_of

Words = NDArray[np.uint32]

MAX_SEED = 2**64 - 1
SEQUENCE_STEP = 0x9E3779B9
"""2^32 over the golden ratio, which keeps the counters of different sequences far apart."""
MIX_FACTORS = 0x85EBCA6B, 0xC2B2AE35

_SEED_STEP = 0x9E3779B97F4A7C15
_SEED_FACTORS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def counters(seed: int) -> tuple[int, int]:
    """The first row's counter and the first key's: the halves of SplitMix64's first output."""
    z = (seed + _SEED_STEP) % 2**64
    z = (z ^ z >> 30) * _SEED_FACTORS[0] % 2**64
    z = (z ^ z >> 27) * _SEED_FACTORS[1] % 2**64
    z ^= z >> 31
    return z % 2**32, z >> 32


def shifted(seed: int, *, sequences: int = 0, queries: int = 0, keys: int = 0) -> int:
    """The seed that gives a part of a call the mask that `seed` gives it within the whole.

    The part starts after this many sequences, queries and keys. `counters` is a bijection, so the
    seed is found by moving the counters and undoing it.
    """
    row, key = counters(seed)
    z = (row + sequences * SEQUENCE_STEP + queries) % 2**32 | (key + keys) % 2**32 << 32
    z = (z ^ z >> 31 ^ z >> 62) * pow(_SEED_FACTORS[1], -1, 2**64) % 2**64
    z = (z ^ z >> 27 ^ z >> 54) * pow(_SEED_FACTORS[0], -1, 2**64) % 2**64
    return ((z ^ z >> 30 ^ z >> 60) - _SEED_STEP) % 2**64


def threshold(dropout_p: float) -> int:
    """A weight stays if the top 24 bits of its hash are at least this."""
    return round(dropout_p * 2**24)


def kept_scale(dropout_p: float) -> float:
    """What multiplies the weights that stay."""
    return 0.0 if threshold(dropout_p) == 2**24 else 1 / (1 - dropout_p)


def mix(x: Words) -> Words:
    """MurmurHash3's finaliser. It overwrites `x`."""
    x ^= x >> 16
    x *= np.uint32(MIX_FACTORS[0])
    x ^= x >> 13
    x *= np.uint32(MIX_FACTORS[1])
    x ^= x >> 16
    return x


def _counted(first: int, indices: Keys, step: int = 1) -> Words:
    words: NDArray[Any] = indices_of(indices).astype(np.uint64) * step + first
    return words.astype(np.uint32)


def row_words(seed: int, sequences: range, heads: range, queries: range) -> Words:
    """`[sequences, heads, queries, 1]`."""
    firsts = _counted(counters(seed)[0], sequences, SEQUENCE_STEP)
    rows = mix(firsts[:, None, None] + _counted(0, queries))
    return mix(rows + _counted(0, heads)[:, None])[..., None]


def key_words(seed: int, keys: Keys) -> Words:
    return mix(_counted(counters(seed)[1], keys))
