"""Rounding to one byte, by arithmetic on the values and with no codes."""

from typing import Any

import numpy as np


def rounded(x: Any, codec: str, axis: int | None = -1) -> Any:
    """Float32 `x`, scaled so that its largest entry along `axis` is the codec's, and back."""
    x = x.astype(np.float32)
    scale = np.abs(x).max(axis, keepdims=True, initial=0) / (448 if codec == "fp8" else 127)
    scaled = x / np.where(scale == 0, 1, scale)
    # e4m3 has 4 significant bits, and no step finer than 2**-9.
    step = np.ldexp(np.float32(1), np.maximum(np.frexp(scaled)[1] - 4, -9)) if codec == "fp8" else 1
    return np.rint(scaled / step) * step * scale


def rotated(x: Any) -> Any:
    """Signs flipped at random, zeros up to a power of two, then a Hadamard transform."""
    matrix = np.ones((1, 1))
    while len(matrix) < x.shape[-1]:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / np.sqrt(2)
    signs = np.random.default_rng(1).choice([-1, 1], x.shape[-1])
    return x * signs @ matrix[: x.shape[-1]]
