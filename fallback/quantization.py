"""One byte an element, with a float32 scale for each vector along the last axis."""

import numpy as np

from ..backend_api.codes import CODECS
from .expr import Expr


def quantized(x: Expr, codec: str) -> tuple[Expr, Expr]:
    """Codes `[..., D]` and scales `[..., 1]`. A vector that isn't all finite becomes all NaN."""
    x = x.saturated("float32")
    amax = abs(x).max(-1)
    scales = (amax / CODECS[codec].largest).where(amax < np.inf, np.nan)
    encode = getattr(x.p, CODECS[codec].encode)
    return x.wrap(encode((x / scales).where(scales > 0, 0).data)), scales


def dequantized(codes: Expr, scales: Expr, codec: str) -> Expr:
    """In float32."""
    decode = getattr(codes.p, CODECS[codec].decode)
    return codes.wrap(decode(codes.data)) * scales
