"""Checks of the options that hide keys without an array of L by S."""

from typing import Any

import numpy as np

from ..calls import AttentionSizes, HostInts, Pair
from ..errors import ArgumentError, ArgumentTypeError
from ..primitives import AllPrimitives
from . import arrays, values

_INT64 = np.iinfo(np.int64)


def clipped(ranges: HostInts, keys: int) -> HostInts:
    """Key ranges `[2, B, L]` as a call on `keys` keys holds them."""
    result = np.clip(ranges, 0, keys, order="C")
    is_empty = result[0] >= result[1]
    result[0, is_empty], result[1, is_empty] = keys, 0
    return result


def key_range(p: AllPrimitives, name: str, value: Any, sizes: AttentionSizes) -> HostInts:
    if not values.is_sequence(value) or len(value) != 2:
        kind = ArgumentError if values.is_sequence(value) else ArgumentTypeError
        raise kind(
            f"{name} is {values.describe(value)}; it must be (start, stop), each integers or None"
        )
    ranges = np.empty((2, sizes.batch, sizes.queries), np.int64)
    for side, (word, default) in enumerate((("start", 0), ("stop", sizes.keys))):
        if value[side] is None:
            ranges[side] = default
            continue
        own_name = f"the {word} of {name}"
        given = arrays.host_ints(p, own_name, value[side], int(_INT64.min), int(_INT64.max))
        arrays.expect_broadcast(own_name, given.shape, ranges.shape[1:])
        ranges[side] = given
    return clipped(ranges, sizes.keys)


def key_indices(p: AllPrimitives, name: str, value: Any, sizes: AttentionSizes) -> None:
    shape, _ = arrays.array(p, name, value, ("int32", "int64"))
    arrays.expect_broadcast(
        name, shape, (sizes.batch, sizes.kv_heads, sizes.queries, *(shape[-1:] or (1,)))
    )


def block_mask(p: AllPrimitives, name: str, value: Any, sizes: AttentionSizes) -> None:
    """Its shape depends on `block_size`, so `fitted_block_size` checks that."""
    arrays.array(p, name, value, ("bool",))


def fitted_block_size(
    p: AllPrimitives, mask: Any, size: Pair | None, sizes: AttentionSizes
) -> Pair:
    """`size`, cut down to the lengths, once `mask` is known to have an entry for each block."""
    if size is None:
        raise ArgumentError("block_mask is given without block_size; give an int, or (bq, bk)")
    blocks = -(-sizes.queries // size[0]), -(-sizes.keys // size[1])
    name = f"block_mask, for a block_size of {size},"
    arrays.expect_broadcast(name, p.shape(mask), (sizes.batch, sizes.q_heads, *blocks))
    return min(size[0], sizes.queries or 1), min(size[1], sizes.keys or 1)
