"""One byte or half a byte an element, with a float32 scale for each vector along the last axis."""

import math

import numpy as np

from ..backend_api.codes import CODECS, INT4, INT4_STEPS
from .expr import Expr, padded

_INT4_PAIRS = CODECS[INT4].values[np.stack(np.divmod(np.arange(256), 16)[::-1], 1)]
"""`[256, 2]`: the two values in each byte."""


def quantized(x: Expr, codec: str) -> tuple[Expr, Expr]:
    """Codes and scales `[..., 1]`. A vector that isn't all finite becomes all NaN."""
    x = x.saturated("float32")
    amax = abs(x).max(-1)
    amax = amax.where(amax < np.inf, np.nan)
    if codec == INT4:
        return _in_four_bits((x / amax).where(amax > 0, 0), amax)
    scales, encode = amax / CODECS[codec].largest, getattr(x.p, CODECS[codec].encode)
    return x.wrap(encode((x / scales).where(scales > 0, 0).data)), scales


def _fitted(unit: Expr, step: Expr) -> tuple[Expr, Expr, Expr]:
    """The codes at this step, their scale, and the sum of squares that they account for."""
    places = (unit / step + 8).maximum(0)
    codes = places.fill(places > 15, 15).cast("int32").cast("float32")
    values = codes - 7.5
    product = (unit * values).sum(-1)
    scale = product / (values * values).sum(-1)
    return codes, scale, product * scale


def _in_four_bits(unit: Expr, amax: Expr) -> tuple[Expr, Expr]:
    """`unit` is x over its largest entry, so that no square overflows."""
    *leading, dim = unit.shape
    rms = ((unit * unit).sum(-1).maximum(1) / dim).sqrt()
    steps = rms * unit.wrap(unit.p.from_numpy(np.array(INT4_STEPS, np.float32)))
    _, _, fits = _fitted(unit.reshape(*leading, 1, dim), steps.reshape(*steps.shape, 1))
    fits = fits.reshape(*steps.shape)
    codes, scales, _ = _fitted(unit, steps.fill(fits < fits.max(-1), 0).max(-1))
    pairs = padded(codes, len(leading), 0, dim % 2, 0).reshape(*leading, (dim + 1) // 2, 2)
    packed = pairs.slice(-1, range(1)) + pairs.slice(-1, range(1, 2)) * 16
    return packed.reshape(*pairs.shape[:-1]).cast("uint8"), scales * amax


def dequantized(codes: Expr, scales: Expr, codec: str, dim: int | None = None) -> Expr:
    """In float32. `dim` is the size of a vector, which int4's bytes don't tell."""
    p, (*leading, width) = codes.p, codes.shape
    if codec != INT4:
        return codes.wrap(getattr(p, CODECS[codec].decode)(codes.data)) * scales
    indices = codes.cast("int32").reshape(math.prod(codes.shape))
    pairs = codes.wrap(p.take(p.from_numpy(_INT4_PAIRS), indices.data, 0))
    return pairs.reshape(*leading, 2 * width).slice(-1, range(dim or 2 * width)) * scales
