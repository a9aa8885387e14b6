"""Compares the first call of each kind with the fallback, on a GPU that we haven't tested.

It takes the user's own call, because a small stand-in would get other tiles, and so other code.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from triton.errors import TritonError

from ....backend_api import OutOfMemoryError
from ....fallback.defaults import completed
from ....runtime.dispatch import Dispatcher
from ....runtime.self_check import Verdicts
from ..device import Device
from ..guard import guarded
from ..primitives import TorchPrimitives, allows_tf32
from .tuning import DECODE_ROWS

PROVEN: frozenset[int] = frozenset()
"""The architectures on which the kernels have passed the conformance kit, such as 90."""

# Of the largest entry. This looks for faults, and leaves rounding to the conformance kit.
_TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 4e-2}
_FP8_TOLERANCE = 0.25
_SEVERAL_TILES = 256


class _Inconclusive(Exception):
    """The next call of its kind is tried instead."""


class SelfCheck:
    def __init__(self, device: Device) -> None:
        self._device, self._verdicts = device, Verdicts(device.description)
        self._fallback = Dispatcher("self-check", completed(TorchPrimitives(device)), {})

    def failure(self, op: str, run: Callable[[Any], Any], call: Any) -> str | None:
        """Why the kernel must decline, if it must."""
        forward, name = getattr(call, "forward", call), f"Triton {op}"
        _, q_heads, kv_heads, queries, keys, dim, value_dim = forward.sizes
        group = q_heads // kv_heads
        kind = forward.dtype, forward.k.dtype, dim, value_dim, group
        size = queries * group > DECODE_ROWS, keys > _SEVERAL_TILES
        variant = kind, size, bytes([x is not None for x in forward])
        verdicts = self._verdicts
        # Reading a result back would spoil a graph that is being captured.
        if (name, variant) not in verdicts.passed and not self._device.is_capturing():
            with contextlib.suppress(_Inconclusive, OutOfMemoryError):
                verdicts.of(name, variant, partial(guarded(self._fault), op, run, call))
        return verdicts.failures.get(name)

    def _fault(self, op: str, run: Callable[[Any], Any], call: Any) -> str | None:
        forward = getattr(call, "forward", call)
        wanted = self._fallback.run(op, call)
        try:
            results = run(call)
        except TritonError as error:
            return f"it can't be compiled ({error})"
        if forward is call and not call.return_lse:
            wanted = wanted[:1]
        pairs = [
            (x, y) for x, y in zip(results, wanted, strict=False) if y is not None and y.numel()
        ]
        sizes = [max(float(y.nan_to_num(0, 0, 0).abs().max()), 1) for _, y in pairs]
        if forward is not call:  # One derivative may be the small difference of large terms.
            sizes = [max(sizes, default=1)] * len(sizes)
        tolerance = _TOLERANCES[
            "float16" if allows_tf32() and forward.dtype == "float32" else forward.dtype
        ]
        tolerance = _FP8_TOLERANCE if op == "flash_attention_fp8" else tolerance
        for (got, right), size in zip(pairs, sizes, strict=True):
            if not (((got - right).abs() <= tolerance * size) | ~right.isfinite()).all():
                if not torch.isfinite(forward.v).all():  # It may or may not reach hidden rows.
                    raise _Inconclusive
                return "its results disagree with the fallback's"
        return None
