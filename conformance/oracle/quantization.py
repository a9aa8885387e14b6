"""Rounding to a codec, by arithmetic on the values and with no codes."""

from itertools import accumulate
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


def _turned(x: Any, back: bool) -> Any:
    """int4's rotation, as butterflies: of the first entries, and then of the last."""
    x, size = x.copy(), 2 ** int(np.log2(x.shape[-1] or 1))
    states = accumulate(range(2 * size), lambda x, _: (1664525 * x + 1013904223) % 2**32, initial=1)
    signs = np.where(np.array([*states][1:]) < 2**31, 1, -1).astype(x.dtype).reshape(2, size)
    turns = [*zip((np.s_[..., :size], np.s_[..., -size:]), signs, strict=True)]
    turns = turns[: 1 + (size < x.shape[-1])] if x.size else []
    for part, flips in reversed(turns) if back else turns:
        y = x[part] if back else x[part] * flips
        for _ in range(size.bit_length() - 1):
            even, odd = y[..., ::2], y[..., 1::2]
            y = np.concatenate([even + odd, even - odd], -1) / 2**0.5
        x[part] = y * flips if back else y
    return x


def turned(x: Any, split: int | None = None, back: bool = False) -> Any:
    """A latent's entries before `split` turn apart from the others."""
    return np.concatenate([_turned(part, back) for part in np.split(x, [split or 0], -1)], -1)


def nearest_int4(y: Any) -> Any:
    """Of turned vectors: the best of four tries at 16 even levels, scaled by least squares."""
    rms, tries = np.sqrt((y * y).mean(-1, keepdims=True)), []
    for step in 0.275, 0.305, 0.335, 0.365:
        levels = np.floor(y / np.where(rms == 0, 1, rms * step)).clip(-8, 7) + 0.5
        tries.append(levels * ((y * levels).sum(-1) / (levels * levels).sum(-1))[..., None])
    errors = ((np.array(tries) - y) ** 2).sum(-1, keepdims=True)
    return np.take_along_axis(np.array(tries), errors.argmin(0)[None], 0)[0]


def held_as(x: Any, codec: str, split: int | None, work: type) -> Any:
    """int4's rotation and sums are in the precision `work`."""
    if codec != "int4":
        return rounded(x, codec)
    return turned(nearest_int4(turned(x.astype(work), split)), split, back=True)


def in_sixteen_bits(x: Any) -> Any:
    """Integers up to 2**15, with a scale for each vector."""
    step = np.abs(x).max(-1, keepdims=True, initial=0) / 2**15
    return np.where(step > 0, np.rint(x / step) * step, x)


def rotated(x: Any) -> Any:
    """Signs flipped at random, zeros up to a power of two, then a Hadamard transform."""
    matrix = np.ones((1, 1))
    while len(matrix) < x.shape[-1]:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / np.sqrt(2)
    signs = np.random.default_rng(1).choice([-1, 1], x.shape[-1])
    return x * signs @ matrix[: x.shape[-1]]
