"""Hands a transformer block's other ops to the SIMD extension: linear, the norms and rope."""

import sys
from functools import lru_cache, partial
from typing import Any, SupportsIndex

import numpy as np

from ....backend_api import Kernel
from ....backend_api.calls import HostInts, LinearCall, NormCall, RopeCall
from ....fallback.rope import rope_frequencies
from ..primitives import Array, name_of, quietly
from .calls import NO_FLOAT64, Caller, as_matrix, declines_float64, on_main_thread

_FEW_ROWS = 16  # `Linear::kFewRows` in problems.h.
_NARROWEST_WEIGHT = 48
_MAX_KEPT_ANGLES = 2**16


def kernels(extension: Any, build: int, threads: SupportsIndex) -> list[Kernel]:
    simd = _Layers(extension, build, threads)
    kernel = partial(Kernel, name="simd", check=declines_float64)
    return [
        kernel(
            op="linear", run=simd.linear, features={"bias", "weight_dtype"}, check=_declines_linear
        ),
        kernel(op="rms_norm", run=partial(simd.norm, "rms_norm"), features={"weight"}),
        kernel(op="layer_norm", run=partial(simd.norm, "layer_norm"), features={"weight", "bias"}),
        kernel(op="rope", run=simd.rope, features={"inv_freq", "interleaved", "rotary_dim"}),
    ]


def _declines_linear(call: LinearCall) -> str | None:
    x, weight = call.x, call.weight
    if x.size > _FEW_ROWS * weight.shape[1]:
        if sys.platform == "darwin":
            return f"leaves over {_FEW_ROWS} rows to Accelerate, which has the matrix units"
        if min(weight.shape) < _NARROWEST_WEIGHT:
            return f"is slower than BLAS on many rows and a weight under {_NARROWEST_WEIGHT} wide"
    if weight.strides[1] != weight.itemsize:
        return "reads the weight in place, so its rows must be packed"
    return NO_FLOAT64 if x.itemsize == 8 else None


@quietly
def _cos_and_sin(positions: HostInts, inv_freq: Array) -> tuple[Array, Array]:
    """Each is `[1 or B, 1, L, pairs]`. In float32, an angle at position 100,000 is off by 0.004."""
    angles = positions[:, None, :, None] * inv_freq.astype(np.float64)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


@lru_cache(maxsize=4)
def _kept_cos_and_sin(
    positions: bytes, shape: tuple[int, ...], inv_freq: bytes, dtype: np.dtype[Any]
) -> tuple[Array, Array]:
    """The queries and keys of every layer turn by the same angles."""
    return _cos_and_sin(
        np.frombuffer(positions, np.int64).reshape(shape), np.frombuffer(inv_freq, dtype)
    )


class _Layers(Caller):
    def linear(self, call: LinearCall) -> Array:
        x, weight, bias, weight_dtype = call
        y = np.empty((*x.shape[:-1], len(weight)), x.dtype)
        is_long = y.size > _FEW_ROWS * len(weight)
        self._extension.linear(
            build=self._build,
            threads=self._threads,
            interruptible=is_long and on_main_thread(),
            dtype=name_of(x.dtype),
            x=x if x.ndim <= 4 else as_matrix(x),
            weight=weight,
            weight_dtype=weight_dtype,
            bias=bias,
            bias_dtype=None if bias is None else name_of(bias.dtype),
            y=y if x.ndim <= 4 else as_matrix(y),
        )
        return y

    def norm(self, op: str, call: NormCall) -> Array:
        return self._by_row(op, call.x, call.eps, call.weight, call.bias)

    def rope(self, call: RopeCall) -> Array:
        positions, inv_freq = call.positions, call.inv_freq
        if inv_freq is None:
            rotated = call.x.shape[3] if call.rotary_dim is None else call.rotary_dim
            inv_freq = rope_frequencies(call.base, rotated // 2)
        if positions.size * inv_freq.size <= _MAX_KEPT_ANGLES:
            key = positions.tobytes(), positions.shape, inv_freq.tobytes(), inv_freq.dtype
            cos, sin = _kept_cos_and_sin(*key)
        else:
            cos, sin = _cos_and_sin(positions, inv_freq)
        return self._by_row(
            "interleaved_rope" if call.interleaved else "rope", call.x, cos=cos, sin=sin
        )

    def _by_row(
        self,
        op: str,
        x: Array,
        eps: float | None = None,
        weight: Array | None = None,
        bias: Array | None = None,
        cos: Array | None = None,
        sin: Array | None = None,
    ) -> Array:
        y = np.empty(x.shape, x.dtype)
        self._extension.rows(
            build=self._build,
            threads=self._threads,
            op=op,
            dtype=name_of(x.dtype),
            x=x if x.ndim <= 4 else as_matrix(x),
            y=y if x.ndim <= 4 else as_matrix(y),
            eps=eps,
            weight=weight,
            bias=bias,
            pairs=None if cos is None else cos.shape[3],
            cos=cos,
            sin=sin,
        )
        return y
