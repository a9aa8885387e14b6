"""Adds to each product that of its query with its key's center."""

import triton
import triton.language as tl

from . import records
from .records import Centers
from .tiles import Block, revealed, within

MARK_KEYS = tl.constexpr(records.MARK_KEYS)


@triton.jit
def with_centers(
    products: tl.tensor,
    q: tl.tensor,
    centers: Centers,
    block: Block,
    start: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    """For the keys from `start` on. A center is too large for the tensor cores' rounding."""
    marks = centers.marks + 2 * block.batch * revealed(centers.marks_each)
    last_key = tl.minimum(start + P.keys, block.bounds.keys) - 1
    first = tl.load(marks + start // MARK_KEYS * 2)
    stop = tl.load(marks + last_key // MARK_KEYS * 2 + 1)
    key, column = start + tl.arange(0, P.keys)[None, :], tl.arange(0, P.width)[None, :]
    vectors = centers.vectors + block.kv_head * revealed(centers.head)
    vectors += column * revealed(centers.column)
    for nth in tl.range(first, stop, num_stages=1):
        center = tl.load(vectors + nth * revealed(centers.center), column < block.sizes.dim, 0.0)
        shift = tl.sum(q.to(tl.float32) * center, 1)[:, None]
        run = centers.runs + 2 * nth
        products += tl.where(within(key, tl.load(run), tl.load(run + 1)), shift, 0.0)
    return products
