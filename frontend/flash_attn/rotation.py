"""Turns pairs of a head's entries by tables of cosines and sines."""

import torch
from torch import Tensor

from ..backend_api import ArgumentError
from .conventions import laid_out, within


def turned(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x `[..., H, D]`, with its first P pairs turned by cos and sin `[..., P]`."""
    pairs = cos.shape[-1]
    if cos.shape != sin.shape or 2 * pairs > x.shape[-1]:
        raise ArgumentError(
            f"the cosines and sines have {pairs} and {sin.shape[-1]} columns; "
            f"they must be alike, with at most {x.shape[-1] // 2} columns"
        )
    cos, sin, axis = cos.unsqueeze(-2), sin.unsqueeze(-2), -1 if interleaved else -2
    a, b = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    front = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    return front if 2 * pairs == x.shape[-1] else torch.cat([front, x[..., 2 * pairs :]], -1)


def rotated(
    x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, prefix: str = ""
) -> Tensor:
    """x `[..., H, D]`, turned by the tables' lines at `positions`, which broadcast to `[...]`.

    The arithmetic is at least float32. Errors put `prefix` before the tables' names.
    """
    for name, table in (("cos", cos), ("sin", sin)):
        laid_out(prefix + name, table, "positions, rotary_dim / 2")
    # On a GPU the check would wait for the device, whose own lookup asserts the same.
    if positions.is_cpu and not torch.compiler.is_compiling():
        within(f"a position in {prefix}cos", positions, min(len(cos), len(sin)) - 1)
    wide, positions = torch.promote_types(x.dtype, torch.float32), positions.to(cos.device)
    cos, sin = (torch.embedding(table.detach(), positions).to(wide) for table in (cos, sin))
    return turned(x, cos, sin, interleaved).to(x.dtype)
