"""The slopes of the ALiBi paper (arXiv 2108.12409)."""

import numpy as np
from numpy.typing import NDArray

from .checks import values


def alibi_slopes(num_heads: int) -> NDArray[np.float32]:
    """`[num_heads]`, for the `alibi_slopes` option of attention.

    With a power of two n, head h has `2 ** (-8 (h + 1) / n)`. Further heads take every other slope
    of the next power of two.
    """
    count = values.integer("num_heads", num_heads, 1, 2**24)
    n = 1 << (count.bit_length() - 1)
    steps = np.concatenate([np.arange(n) + 1, np.arange(count - n) + 0.5])
    slopes: NDArray[np.float32] = np.exp2(-8 * steps / n).astype(np.float32)
    return slopes
