"""Checks of packed sequences and of the caller's pages. No bound that passes leads outside them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..calls import AttentionCall, AttentionSizes, HostInts
from ..errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from ..primitives import AllPrimitives, Shape
from . import arrays

PAGES_LAYOUT = ("pages", "Hkv", "page_size", "D")


def _shape_of(p: AllPrimitives, name: str, value: Any) -> Shape:
    return p.shape(value) if p.owns(value) else arrays.on_host(p, name, value).shape


def sequence_count(p: AllPrimitives, cu_seqlens_q: Any, batch: int) -> int:
    if batch != 1:
        raise ArgumentError(
            f"q has a batch of {batch}; with cu_seqlens_q it must be [1, Hq, tokens, D]"
        )
    shape = _shape_of(p, "cu_seqlens_q", cu_seqlens_q)
    if len(shape) != 1 or shape[0] == 0:
        raise ArgumentError(
            f"cu_seqlens_q has shape {shape}; it must be N + 1 integers for N sequences"
        )
    return shape[0] - 1


def table_width(p: AllPrimitives, block_table: Any) -> int:
    shape = _shape_of(p, "block_table", block_table)
    arrays.expect_layout("block_table", shape, ("sequences", "pages"))
    return shape[1]


def _bounds(p: AllPrimitives, name: str, value: Any, sequences: int, tokens: int) -> HostInts:
    bounds = arrays.host_ints(p, name, value, 0, tokens)
    arrays.expect_shape(name, bounds.shape, (sequences + 1,), "like cu_seqlens_q")
    expect_running_sum(name, bounds)
    return bounds


def expect_running_sum(name: str, bounds: HostInts) -> None:
    if bounds[0] != 0:
        raise ArgumentError(f"{name} starts at {bounds[0]}; it must start at 0")
    if (falls := bounds[1:] < bounds[:-1]).any():
        n = falls.argmax()
        raise ArgumentError(
            f"{name} falls from {bounds[n]} to {bounds[n + 1]}; give the running sum of the lengths"
        )


def query_bounds(p: AllPrimitives, name: str, value: Any, sizes: AttentionSizes) -> HostInts:
    return _bounds(p, name, value, sizes.batch, sizes.queries)


def key_bounds(p: AllPrimitives, name: str, value: Any, sizes: AttentionSizes) -> HostInts:
    return _bounds(p, name, value, sizes.batch, sizes.keys)


def table(p: AllPrimitives, name: str, value: Any, sizes: AttentionSizes) -> NDArray[Any]:
    """Which of its entries must be pages depends on the lengths, so `completed` checks those."""
    host = arrays.on_host(p, name, value)
    if host.size and host.dtype.kind not in "iu":
        raise ArgumentTypeError(f"{name} has dtype {host.dtype}; it must hold integers")
    arrays.expect_shape(name, host.shape, (sizes.batch, host.shape[1]), "a line a sequence")
    return host


def _used_pages(table: NDArray[Any], lengths: HostInts, pages: Shape) -> NDArray[np.int32]:
    count, _, page_size, _ = pages
    used = np.where(np.arange(table.shape[1]) * page_size < lengths[:, None], table, 0)
    if lengths.any():
        for page in (used.min(), used.max()):
            if not 0 <= page < min(count, 2**31):
                raise OutOfRangeError(f"block_table names page {page}, but k has {count} pages")
    return used.astype(np.int32, order="C")


def completed(call: AttentionCall, k_shape: Shape) -> AttentionCall:
    """Check a call's bounds, lengths and table against each other, and fill in their defaults."""
    lengths = call.kv_lengths
    if call.block_table is not None:
        if lengths is None:
            raise ArgumentError("block_table is given without kv_lengths; give each sequence's")
        return call._replace(block_table=_used_pages(call.block_table, lengths, k_shape))
    if call.cu_seqlens_q is None:
        raise ArgumentError("cu_seqlens_k is given without cu_seqlens_q; give both")
    bounds = call.cu_seqlens_q if call.cu_seqlens_k is None else call.cu_seqlens_k
    if bounds[-1] > call.sizes.keys:
        raise ArgumentError(
            f"cu_seqlens_q ends at {bounds[-1]}, but k has {call.sizes.keys} tokens; "
            "give cu_seqlens_k too"
        )
    if lengths is not None and (too_long := lengths > np.diff(bounds)).any():
        n = too_long.argmax()
        raise ArgumentError(
            f"kv_lengths holds {lengths[n]} for sequence {n}, which has only "
            f"{bounds[n + 1] - bounds[n]} keys"
        )
    return call._replace(cu_seqlens_k=bounds)
