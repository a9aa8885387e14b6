"""The formats that a quantised cache is stored in. Their codes are held as uint8."""

from functools import lru_cache
from itertools import permutations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CodecName = str | tuple[str, str]
"""One codec for K and V, or a pair of different ones."""

INT4 = "int4"
INT4_STEPS = 0.275, 0.305, 0.335, 0.365
"""Over a vector's RMS. 0.335 suits normal noise best (Max, 1960), and the best of these four has a
seventh less squared error."""
EXACT_TOKENS = 16
"""Where keys have four bits, a query reads so many latest tokens and position 0 from copies."""


class Codec(NamedTuple):
    """A vector is stored as one code an element and one float32 scale."""

    name: str
    largest: float
    """The largest value. With 8 bits, a vector's largest entry is scaled to it."""
    values: NDArray[np.float32]
    """The number that each code stands for."""
    encode: str = ""
    """With 8 bits, the name of the primitive that turns float32 into codes."""
    decode: str = ""


def _e4m3fn_values() -> NDArray[np.float32]:
    codes = np.arange(256, dtype=np.uint8)
    exponent, mantissa = codes >> 3 & 15, codes & 7
    sizes = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1).astype(int) - 10)
    sizes[codes & 127 == 127] = np.nan
    return np.asarray(np.where(codes < 128, sizes, -sizes), np.float32)


def _int8_values() -> NDArray[np.float32]:
    return np.arange(256, dtype=np.uint8).view(np.int8).astype(np.float32)


CODECS = {
    codec.name: codec
    for codec in (
        Codec("fp8", 448, _e4m3fn_values(), "encode_fp8", "decode_fp8"),
        Codec("int8", 127, _int8_values(), "encode_int8", "decode_int8"),
        Codec(INT4, 7.5, np.arange(-7.5, 8, dtype=np.float32)),
    )
}
"""A codec added here is declined by every kernel that doesn't name it in `Kernel.codecs`."""

EVERY_CODEC: tuple[CodecName, ...] = (*CODECS, *permutations(CODECS, 2))

LARGEST = {name: codec.largest for name, codec in CODECS.items()}


def code_values(codec: str) -> NDArray[np.float32]:
    return CODECS[codec].values


def sides_of(codec: CodecName) -> tuple[str, str]:
    """The codec of K, and that of V."""
    return (codec, codec) if isinstance(codec, str) else codec


def code_bytes(codec: str | None, dim: int) -> int:
    """The width of a plane of vectors. With int4, entry 2n is byte n's low half."""
    return (dim + 1) // 2 if codec == INT4 else dim


def _signs(first: int, count: int) -> NDArray[np.float64]:
    """From the top bits of a linear congruential generator, which no library's release changes."""
    state, signs = 1, []
    for _ in range(first + count):
        state = (state * 1664525 + 1013904223) % 2**32
        signs.append(1.0 - 2 * (state >> 31))
    return np.array(signs[first:])


@lru_cache(maxsize=16)
def rotation(*widths: int) -> NDArray[np.float64]:
    """The orthogonal R for which int4 stores `R @ x`. It turns each run of `widths` on its own.

    It spreads a vector's outliers over all of its entries. docs/saved-caches.md defines it.
    """
    matrix, start = np.eye(sum(widths)), 0
    for width in filter(None, widths):
        size = 1 << width.bit_length() - 1
        both = np.arange(size)[:, None] & np.arange(size)
        hadamard = (-1.0) ** np.bitwise_count(both) / np.sqrt(size)
        for turn, first in enumerate(dict.fromkeys((start, start + width - size))):
            rows = slice(first, first + size)
            matrix[rows] = hadamard * _signs(turn * size, size) @ matrix[rows]
        start += width
    matrix.flags.writeable = False
    return matrix
