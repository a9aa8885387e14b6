"""The one-byte formats, both stored as uint8: FP8 e4m3fn, and int8 in two's complement."""

import functools

import numpy as np
from numpy.typing import NDArray

LARGEST = {"fp8": 448, "int8": 127}
"""What a token's largest entry is scaled to, for each codec."""


@functools.cache
def code_values(codec: str) -> NDArray[np.float32]:
    """The number that each of the 256 codes stands for."""
    codes = np.arange(256, dtype=np.uint8)
    if codec == "int8":
        return codes.view(np.int8).astype(np.float32)
    exponent, mantissa = codes >> 3 & 15, codes & 7
    sizes = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1).astype(int) - 10)
    sizes[codes & 127 == 127] = np.nan
    return np.asarray(np.where(codes < 128, sizes, -sizes), np.float32)
