"""MLX's fused norms, on rows that are first brought to where float32 sums are exact enough."""

from collections.abc import Callable

import mlx.core as mx

from ...backend_api.calls import NormCall
from .primitives import MlxPrimitives

_LARGEST = 2.0**40
"""A row is scaled down to this. Its squares then add up in float32, and still dwarf eps."""


def _refusal(call: NormCall) -> str | None:
    """Beside a smaller eps the squares that underflow would count, and a larger resists scaling."""
    return None if 1e-30 <= call.eps <= 1e9 else "takes an eps from 1e-30 to 1e9"


def _factor(largest: mx.array) -> mx.array:
    """Exactly 1 for an ordinary row. It is never 0, which would turn inf into NaN."""
    return _LARGEST / mx.clip(largest, _LARGEST, 2.0**126)


def _scaled(x: mx.array, low: mx.array, high: mx.array) -> mx.array:
    return (x * _factor(mx.maximum(high, -low).astype(mx.float32))).astype(x.dtype)


def _shifted_and_scaled(x: mx.array, low: mx.array, high: mx.array) -> mx.array:
    """A row that lies on one side of 0 is moved to touch it, so its mean's rounding is small."""
    low, high = low.astype(mx.float32), high.astype(mx.float32)
    shift = mx.clip(mx.array(0.0), low, high)
    return (x - shift) * _factor(mx.maximum(high - shift, shift - low))


def _bounds(x: mx.array) -> tuple[mx.array, mx.array]:
    fixed = mx.stop_gradient(x)  # Neither a shift nor such a scale changes the result.
    return fixed.min(-1, keepdims=True), fixed.max(-1, keepdims=True)


class Norms:
    def __init__(self, p: MlxPrimitives) -> None:
        self._p = p
        self._scaled, self._shifted_and_scaled = p.fused(_scaled), p.fused(_shifted_and_scaled)

    def bind_rms_norm(self, like: NormCall) -> Callable[[NormCall], mx.array] | str:
        return _refusal(like) or self._rms_norm

    def bind_layer_norm(self, like: NormCall) -> Callable[[NormCall], mx.array] | str:
        return _refusal(like) or self._layer_norm

    def _rms_norm(self, call: NormCall) -> mx.array:
        x = self._p.fitting(call.x)
        if x.size == 0:
            return x
        with mx.stream(self._p.device):
            if x.dtype != mx.float16:  # MLX squares in float32, where no float16 overflows.
                x = self._scaled(x, *_bounds(x))
            return mx.fast.rms_norm(x, call.weight, call.eps)

    def _layer_norm(self, call: NormCall) -> mx.array:
        x = self._p.fitting(call.x)
        if x.size == 0:
            return x
        with mx.stream(self._p.device):
            wide = self._p.fitting(self._shifted_and_scaled(x, *_bounds(x)))
            return mx.fast.layer_norm(wide, call.weight, call.bias, call.eps).astype(x.dtype)
