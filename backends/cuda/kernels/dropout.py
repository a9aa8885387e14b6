"""The generator of `backend_api/dropout.py`."""

import triton
import triton.language as tl

from ....backend_api import dropout
from .records import Dropout
from .tiles import revealed

SEQUENCE_STEP = tl.constexpr(dropout.SEQUENCE_STEP)
FIRST_FACTOR, SECOND_FACTOR = map(tl.constexpr, dropout.MIX_FACTORS)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * FIRST_FACTOR
    x = (x ^ x >> 13) * SECOND_FACTOR
    return x ^ x >> 16


@triton.jit
def stays(
    drop: Dropout, sequence: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """The indices broadcast to the tile, which may lie either way."""
    first_row = revealed(drop.row_counter).to(tl.uint32) + sequence.to(tl.uint32) * SEQUENCE_STEP
    row_word = _mix(_mix(first_row + query.to(tl.uint32)) + head.to(tl.uint32))
    key_word = _mix(revealed(drop.key_counter).to(tl.uint32) + key.to(tl.uint32))
    return _mix(row_word + key_word) >= revealed(drop.least_hash).to(tl.uint32)
