"""Compares the first call of each kind with the fallback, on a GPU that we haven't tested.

It takes the user's own call, because a small stand-in would get other tiles, and so other code.
"""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ....backend_api import AnyAttnError, OutOfMemoryError, OutOfRangeError
from ....fallback.defaults import completed
from ....runtime.dispatch import Dispatcher
from ....runtime.self_check import Verdicts
from ....runtime.stand_ins import leaves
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


def _noise_like(x: Any, seed: int, size: float = 1) -> Any:
    """With the strides and the alignment of `x`, so that it gets the same compiled kernel."""
    if not x.is_floating_point() or not x.numel():
        return x  # A cache's codes have a bounded range already.
    lead = x.data_ptr() % 16 // x.itemsize
    reach = sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True))
    generator = torch.Generator(x.device).manual_seed(seed)
    noise = x.new_empty(lead + reach + 1).normal_(0, size, generator=generator)
    return noise.as_strided(x.shape, x.stride(), lead)


class SelfCheck:
    def __init__(self, device: Device) -> None:
        self._device, self._verdicts = device, Verdicts(device.description)
        self._fallback = Dispatcher("self-check", completed(TorchPrimitives(device)), {})

    def failure(self, op: str, run: Callable[[Any], Any], call: Any) -> str | None:
        """Why the kernel must decline, if it must."""
        forward, name = getattr(call, "forward", call), f"Triton {op}"
        _, q_heads, kv_heads, queries, keys, dim, value_dim = forward.sizes
        group = q_heads // kv_heads
        kind = (
            forward.dtype,
            forward.k.dtype,
            forward.codes and forward.codes.codec,
            dim,
            value_dim,
            group,
            forward.pages and forward.pages.v_is_in_k,
        )
        size = queries * group > DECODE_ROWS, keys > _SEVERAL_TILES
        mods = forward.mods and forward.mods.program, forward.return_max
        variant = kind, size, bytes([x is not None for x in forward]), mods
        verdicts = self._verdicts
        # Reading a result back would spoil a graph that is being captured.
        if (name, variant) not in verdicts.passed and not self._device.is_capturing():
            with contextlib.suppress(OutOfMemoryError, OutOfRangeError):  # The second is a mod's.
                verdicts.of(name, variant, partial(guarded(self._fault), op, run, call))
        return verdicts.failures.get(name)

    def _fault(self, op: str, run: Callable[[Any], Any], call: Any) -> str | None:
        """Large scores magnify rounding without bound, so only noise can convict a kernel."""
        for is_last in (False, True):
            tried = self._on_noise(call) if is_last else call
            try:
                results = run(tried)
            except (AnyAttnError, MemoryError):
                raise
            except Exception as error:  # What Triton and its compilers raise has no common base.
                return f"it can't be compiled or launched ({error!r})"
            if self._agree(op, tried, results):
                return None
        return "its results disagree with the fallback's"

    def _on_noise(self, call: Any) -> Any:
        """The call with random arrays, which give scores of about 1."""
        forward = getattr(call, "forward", call)
        q_size = 1 / max(abs(forward.scale) * math.sqrt(forward.sizes.head_dim), 1)
        tame = forward._replace(
            q=_noise_like(forward.q, 0, q_size),
            k=_noise_like(forward.k, 1),
            v=_noise_like(forward.v, 2),
        )
        if forward.pages and forward.pages.v_is_in_k:
            tame = tame._replace(v=tame.k[..., : forward.sizes.value_dim])
        if forward is call:
            return tame
        given = [name for name in ("d_out", "dq", "dk", "dv") if name in call._fields]
        fields = {name: _noise_like(getattr(call, name), i) for i, name in enumerate(given, 3)}
        if "out" in call._fields:
            results = self._fallback.run("attention", tame._replace(return_lse=True))
            fields["out"], fields["lse"] = results
        return call._replace(forward=tame, **fields)

    def _agree(self, op: str, call: Any, results: Any) -> bool:
        forward = getattr(call, "forward", call)
        wanted = self._fallback.run(op, call)
        if forward is call and not call.return_lse:
            wanted = wanted[:1]
        both = zip(leaves(results), leaves(wanted), strict=False)
        pairs = [(x, y) for x, y in both if y is not None and y.numel()]
        sizes = [max(float(y.nan_to_num(0, 0, 0).abs().max()), 1) for _, y in pairs]
        if forward is not call:  # One derivative may be the small difference of large terms.
            sizes = [max(sizes, default=1)] * len(sizes)
        tolerance = _TOLERANCES[
            "float16" if allows_tf32() and forward.dtype == "float32" else forward.dtype
        ]
        tolerance = _FP8_TOLERANCE if op == "flash_attention_fp8" else tolerance
        return all(
            (((got - right).abs() <= tolerance * size) | ~right.isfinite()).all()
            for (got, right), size in zip(pairs, sizes, strict=True)
        )
