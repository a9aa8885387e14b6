"""One byte an element, with a float32 scale for each vector along the last axis."""

import numpy as np

from ..backend_api.codes import LARGEST
from .expr import Expr


def quantized(x: Expr, codec: str) -> tuple[Expr, Expr]:
    """Codes `[..., D]` and scales `[..., 1]`. A vector that isn't all finite becomes all NaN."""
    x = x.saturated("float32")
    peak = abs(x).max(-1)
    scales = (peak / LARGEST[codec]).where(peak < np.inf, np.nan)
    encode = x.p.encode_fp8 if codec == "fp8" else x.p.encode_int8
    return x.wrap(encode((x / scales).where(scales > 0, 0).data)), scales


def dequantized(codes: Expr, scales: Expr, codec: str) -> Expr:
    """In float32."""
    decode = codes.p.decode_fp8 if codec == "fp8" else codes.p.decode_int8
    return codes.wrap(decode(codes.data)) * scales
