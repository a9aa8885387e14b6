"""Hands a transformer block's other ops to the SIMD extension: linear, norms, rope and silu."""

import math
import sys
import threading
from functools import lru_cache, partial
from typing import Any, SupportsIndex

import numpy as np

from ....backend_api import Kernel
from ....backend_api.calls import ElementwiseCall, HostInts, LinearCall, NormCall, RopeCall
from ....fallback.rope import rope_frequencies
from ..primitives import Array, name_of, quietly
from .attention import NO_FLOAT64

_FEW_ROWS = 16  # `Linear::kFewRows` in problem.h.
_NARROWEST_WEIGHT = 48
_MAX_KEPT_ANGLES = 2**16


def kernels(extension: Any, build: int, threads: SupportsIndex) -> list[Kernel]:
    simd = _Layers(extension, build, threads)
    kernel = partial(Kernel, name="simd", check=_declines)
    return [
        kernel(op="linear", run=simd.linear, features={"bias"}, check=_declines_linear),
        kernel(op="silu", run=simd.silu),
        kernel(op="rms_norm", run=partial(simd.norm, "rms_norm"), features={"weight"}),
        kernel(op="layer_norm", run=partial(simd.norm, "layer_norm"), features={"weight", "bias"}),
        kernel(op="rope", run=simd.rope, features={"inv_freq"}),
    ]


def _declines(call: Any) -> str | None:
    return NO_FLOAT64 if call.x.itemsize == 8 else None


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


def _as_matrix(x: Array) -> Array:
    """The extension takes up to four axes."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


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


class _Layers:
    def __init__(self, extension: Any, build: int, threads: SupportsIndex) -> None:
        self._linear, self._rows = extension.linear, extension.rows
        self._build, self._threads = build, threads

    def linear(self, call: LinearCall) -> Array:
        x, weight, bias, _ = call
        y = np.empty((*x.shape[:-1], len(weight)), x.dtype)
        is_long = y.size > _FEW_ROWS * len(weight)
        self._linear(
            build=self._build,
            threads=self._threads,
            interruptible=is_long and threading.current_thread() is threading.main_thread(),
            dtype=name_of(x.dtype),
            x=x if x.ndim <= 4 else _as_matrix(x),
            weight=weight,
            bias=bias,
            y=y if x.ndim <= 4 else _as_matrix(y),
        )
        return y

    def silu(self, call: ElementwiseCall) -> Array:
        return self._by_row("silu", call.x)

    def norm(self, op: str, call: NormCall) -> Array:
        return self._by_row(op, call.x, call.eps, call.weight, call.bias)

    def rope(self, call: RopeCall) -> Array:
        positions, inv_freq = call.positions, call.inv_freq
        if inv_freq is None:
            inv_freq = rope_frequencies(call.base, call.x.shape[3] // 2)
        if positions.size * inv_freq.size <= _MAX_KEPT_ANGLES:
            key = positions.tobytes(), positions.shape, inv_freq.tobytes(), inv_freq.dtype
            cos, sin = _kept_cos_and_sin(*key)
        else:
            cos, sin = _cos_and_sin(positions, inv_freq)
        return self._by_row("rope", call.x, cos=cos, sin=sin)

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
        """One pass over x is soon over, so it doesn't listen for Ctrl-C."""
        y = np.empty(x.shape, x.dtype)
        self._rows(
            build=self._build,
            threads=self._threads,
            op=op,
            dtype=name_of(x.dtype),
            x=x if x.ndim <= 4 else _as_matrix(x),
            y=y if x.ndim <= 4 else _as_matrix(y),
            eps=eps,
            weight=weight,
            bias=bias,
            cos=cos,
            sin=sin,
        )
        return y
