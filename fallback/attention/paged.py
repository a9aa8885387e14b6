"""Attention over a cache's pages."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import AttentionCall
from ...backend_api.dtypes import working_dtype
from ..context import Context
from ..expr import Expr
from ..pages import gathered, pool_tokens
from .forward import attention, in_dtype


def cache_attention(context: Context, call: AttentionCall) -> Any:
    """Gathers K and V for an `attention` kernel if there is one, or else works tile by tile."""
    pages = call.pages
    if pages is None or call.cu_seqlens_q is not None or not context.kernels.get("attention"):
        return attention(context, call)
    p, keys = context.primitives, call.sizes.keys
    lengths = np.full(call.sizes.batch, keys) if call.kv_lengths is None else call.kv_lengths

    def read(side: int, slots: NDArray[np.int32]) -> Expr:
        return pool_tokens(Expr(p, call[1 + side]), call.codes, side, call.sizes[5 + side], slots)

    k, v = gathered(p, read, pages, lengths, keys, call.key_centers)
    dtype = call.dtype if k.dtype == call.dtype else working_dtype(k.dtype, call.dtype)
    q, k, v = (x.cast(dtype).data for x in (Expr(p, call.q), k, v))
    plain = call._replace(q=q, k=k, v=v, dtype=dtype, pages=None, codes=None, key_centers=None)
    if (lengths == keys).all():
        plain = plain._replace(kv_lengths=None)
    return in_dtype(p, context.run("attention", plain), call)
