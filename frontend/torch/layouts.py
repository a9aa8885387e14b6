"""How attention's output lies in memory."""

from typing import Literal

import torch
from torch import Tensor

Layout = Literal["like_q", "by_token"] | None
"""How an output `[B, H, L, Dv]` lies in memory: as q does, as `[B, L, H, Dv]`, or contiguously."""


def new_output(q: Tensor, v: Tensor, layout: Layout) -> Tensor:
    if layout == "like_q":
        return torch.empty_like(q)
    if layout is None or q.ndim != 4:
        return q.new_empty((*q.shape[:3], v.shape[-1]))
    (batch, heads, queries, _), dim = q.shape, v.shape[-1]
    strides = queries * heads * dim, dim, heads * dim, 1
    return q.new_empty_strided((batch, heads, queries, dim), strides)
