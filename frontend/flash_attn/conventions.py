"""FlashAttention's layouts and options in our terms."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..backend_api import ArgumentError, ArgumentTypeError, OutOfRangeError
from ..backend_api.checks import values
from ..torch.arguments import checked_tensor
from ..torch.functional import attend

WindowSize: TypeAlias = Sequence[int | Tensor] | Tensor


def laid_out(name: str, x: Any, axes: str) -> Tensor:
    """`x`, if it is a tensor with the comma-separated `axes`. A digit among them is a size."""
    shape, wanted = checked_tensor(name, x, False).shape, axes.split(", ")
    sizes = zip(wanted, shape, strict=False)
    if len(shape) != len(wanted) or any(w.isdigit() and int(w) != size for w, size in sizes):
        raise ArgumentError(f"{name} has shape {tuple(shape)}; it must be [{axes}]")
    return x


def within(name: str, x: Tensor, most: int) -> Tensor:
    outside = x[(x < 0) | (x > most)]
    if len(outside):
        raise OutOfRangeError(f"{name} holds {int(outside[0])}; it must be from 0 to {most}")
    return x


def writable(*tensors: Tensor) -> Any:
    """A context for writing to them. FlashAttention also writes to what `inference_mode` made."""
    return torch.inference_mode() if any(x.is_inference() for x in tensors) else nullcontext()


def plain(x: Any) -> Any:
    """Callers often give a number as the tensor that they computed it in."""
    return x.item() if isinstance(x, Tensor) and x.numel() == 1 else x


def _window(window_size: WindowSize) -> tuple[int | None, ...] | None:
    sides = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    if not (values.is_sequence(sides) and len(sides) == 2):
        found = values.describe(window_size)
        raise ArgumentTypeError(f"window_size is {found}; it must be (left, right)")
    left, right = (values.integer("window_size", plain(side)) for side in sides)
    if left < 0 and right < 0:
        return None
    return None if left < 0 else left, None if right < 0 else right


def score_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: WindowSize,
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    slopes = checked_tensor("alibi_slopes", alibi_slopes)
    return {
        "scale": plain(softmax_scale),
        "causal": bool(causal),
        "window": _window(window_size),
        "softcap": plain(softcap) or None,
        "alibi_slopes": None if slopes is None else slopes.detach(),
    }


def by_token(
    q: Tensor, k: Tensor, v: Tensor, wants_lse: bool, deterministic: bool = False, **options: Any
) -> tuple[Tensor, Any]:
    """Attention on `[B, L, H, D]`: a contiguous output in q's dtype, and the lse or None."""
    options["return_lse"] = bool(wants_lse)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    result = attend(q, k, v, options, "by_token", bool(deterministic))
    out, lse = result if wants_lse else (result, None)
    return out.transpose(1, 2), lse
