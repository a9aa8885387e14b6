"""The formats that a quantised cache is stored in. Each takes one byte, held as uint8."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Codec(NamedTuple):
    """A vector is stored as one code an element and one float32 scale."""

    name: str
    largest: int
    """What a vector's largest entry is scaled to."""
    values: NDArray[np.float32]
    """The number that each of the 256 codes stands for."""
    encode: str
    """The name of the primitive that turns float32 into codes."""
    decode: str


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
    )
}
"""A codec added here is declined by every kernel that doesn't name it in `Kernel.codecs`."""

LARGEST = {name: codec.largest for name, codec in CODECS.items()}


def code_values(codec: str) -> NDArray[np.float32]:
    return CODECS[codec].values
