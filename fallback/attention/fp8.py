"""Attention on Q, K and V rounded to FP8, after FlashAttention-3 (arXiv 2407.08608).

The rounding is real, but the matmuls run in at least float32, on the backend's `attention`.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import AttentionCall
from ...backend_api.dtypes import working_dtype
from ..context import Context
from ..expr import Expr
from ..quantization import dequantized, quantized
from .forward import in_dtype


@functools.lru_cache(maxsize=16)
def rotation(dim: int) -> NDArray[np.float32]:
    """`dim` rows of a Hadamard matrix with random signs, as wide as the next power of two.

    The rows are orthonormal, so q.k is unchanged, while an outlier is spread over every entry.
    """
    width = 1 << max(dim - 1, 0).bit_length()
    parity = np.bitwise_count(np.arange(dim)[:, None] & np.arange(width))
    flips = np.random.PCG64(0).random_raw(dim)[:, None] % 2  # The same in every NumPy version.
    matrix: NDArray[np.float32] = np.where(parity % 2 == flips, 1, -1).astype(np.float32)
    return matrix * np.float32(width**-0.5)


def _rounded(x: Expr) -> Expr:
    return x if 0 in x.shape else dequantized(*quantized(x, "fp8"), "fp8")


def flash_attention_fp8(context: Context, call: AttentionCall) -> tuple[Any, Any]:
    p = context.primitives
    q, k, v = (Expr(p, x).saturated("float32") for x in (call.q, call.k, call.v))
    matrix = rotation(call.sizes.head_dim)
    turn = Expr(p, p.from_numpy(matrix[None, None]))
    sizes = call.sizes._replace(head_dim=matrix.shape[1])
    dtype = working_dtype(call.dtype)
    q, k, v = (_rounded(x).cast(dtype).data for x in (q @ turn, k @ turn, v))
    rounded = call._replace(q=q, k=k, v=v, sizes=sizes, dtype=dtype)
    return in_dtype(p, context.run("attention", rounded), call)
