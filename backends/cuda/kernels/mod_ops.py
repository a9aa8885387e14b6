"""What the code that is written for a user's mods calls. `attention/mods.py` writes that code."""

import triton
import triton.language as tl

from .records import Mods


@triton.jit
def floor_divided(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's own division rounds toward zero."""
    rest = a % b
    return (a - rest) // b - ((rest != 0) & ((a ^ b) < 0)).to(tl.int32)


@triton.jit
def outside(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return (index < -size) | (index >= size)


@triton.jit
def offset(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.where(outside(index, size), 0, tl.where(index < 0, index + size, index))


@triton.jit
def indices(
    mods: Mods, batch: tl.tensor, head: tl.tensor, query: tl.tensor, position: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """b, h, i and j."""
    line = mods.table + tl.load(mods.table) + 3 * batch
    i, j = tl.load(line + 1) + query.to(tl.int32), tl.load(line + 2) + position.to(tl.int32)
    return tl.load(line), head.to(tl.int32), i, j


@triton.jit
def add_terms(sums: tl.tensor, places: tl.tensor, terms: tl.tensor) -> None:
    """Adds a tile to the gradient. Terms that share a place are summed first, to spare atomics."""
    places += tl.zeros([1, 1], tl.int32)
    if places.shape[0] == 1:
        terms = tl.sum(terms, 0, keep_dims=True)
    if places.shape[1] == 1:
        terms = tl.sum(terms, 1, keep_dims=True)
    least = tl.min(tl.min(places, 1), 0)
    if least == -tl.min(tl.min(-places, 1), 0):
        tl.atomic_add(sums + least, tl.sum(tl.sum(terms, 1), 0).to(tl.float64), sem="relaxed")
    else:
        tl.atomic_add(sums + places, terms.to(tl.float64), terms != 0, sem="relaxed")
