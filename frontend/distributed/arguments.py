"""Checks the ring's arguments on one rank, and says what the ranks must have alike."""

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backend_api import ArgumentError, ArgumentTypeError
from ..backend_api.calls import HostInts
from ..backend_api.checks import values
from ..backend_api.checks.arrays import MAX_POSITION
from ..backend_api.checks.options import ARRAY_OPTIONS, OPTIONS, SETTINGS, RingOptions
from ..torch.arguments import seed_of
from ..torch.bridge import bridge_for
from .team import Facts

RING_OPTIONS = [name for name in OPTIONS if name in RingOptions.__annotations__]


def _checksum(x: Tensor | None) -> str | None:
    if x is None:
        return None
    return f"checksum {zlib.crc32(x.detach().cpu().double().numpy().tobytes()):08x}"


def _whole_ranges(key_range: Any, q: Tensor) -> HostInts:
    """A checked `key_range` as `[2, B, L]`. It isn't clipped, since other ranks have keys too."""
    ranges = np.empty((2, q.shape[0], q.shape[2]), np.int64)
    for side, default in enumerate((0, MAX_POSITION)):
        given = default if key_range[side] is None else key_range[side]
        ranges[side] = given.cpu() if isinstance(given, Tensor) else given
    return ranges.clip(0, MAX_POSITION)


def checked_arguments(operands: dict[str, Any], given: dict[str, Any]) -> tuple[Facts, Facts]:
    """What every rank must have alike, and every option, with the settings as plain values."""
    arrays = {name: given.get(name) for name in RING_OPTIONS if name in ARRAY_OPTIONS}
    tensors = operands | arrays
    for name, x in tensors.items():
        if not isinstance(x, Tensor) and (x is not None or name in operands):
            raise ArgumentTypeError(f"{name} is {values.describe(x)}; it must be a torch tensor")
    plain = {name: SETTINGS[name].default for name in RING_OPTIONS if name in SETTINGS}
    for name in plain:
        if given.get(name) is not None:
            plain[name] = SETTINGS[name].check(name, given[name])

    q, k, v = operands.values()
    bridge, key_range = bridge_for(q.device), given.get("key_range")
    own = {"key_range": bridge.integers(key_range), "seed": seed_of(plain, q.device)}
    bridge.be.explain("attention", **given | own | {n: bridge.array(x) for n, x in tensors.items()})
    if key_range is not None:
        own["key_range"] = _whole_ranges(key_range, q)
    for name, x in arrays.items():
        if x is not None and x.requires_grad and not ARRAY_OPTIONS[name].has_gradient:
            raise ArgumentError(f"{name} has no derivative; detach it")

    tracked = any(x is not None and x.requires_grad for x in tensors.values())
    facts = {
        "call": "ring_attention",
        "the batch size": q.shape[0],
        "the heads of q and k": (q.shape[1], k.shape[1]),
        "the head sizes of k and v": (k.shape[3], v.shape[3]),
        "dtype": str(q.dtype),
        "device": q.device.type,
        "whether gradients are needed": tracked and torch.is_grad_enabled(),
        **{name: _checksum(x) for name, x in arrays.items()},
    }
    return facts | plain, plain | own | arrays
