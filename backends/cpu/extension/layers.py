"""Hands a transformer block's other ops to the SIMD extension: linear, the norms and rope."""

import sys
from functools import partial
from typing import Any, SupportsIndex

import numpy as np

from ....backend_api import Kernel
from ....backend_api.calls import LinearCall, NormCall, RopeCall
from ....fallback.rope import rope_frequencies
from ..primitives import Array, name_of, widened
from .calls import NO_FLOAT64, Caller, as_matrix, declines_float64, on_main_thread

_FEW_ROWS = 16  # `Linear::kFewRows` in problems.h.
_NARROWEST_WEIGHT = 48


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
        x = call.x
        y = np.empty(x.shape, x.dtype)
        self._extension.rows(
            build=self._build,
            threads=self._threads,
            op=op,
            dtype=name_of(x.dtype),
            x=x if x.ndim <= 4 else as_matrix(x),
            y=y if x.ndim <= 4 else as_matrix(y),
            eps=call.eps,
            weight=call.weight,
            bias=call.bias,
        )
        return y

    def rope(self, call: RopeCall) -> Array:
        x, inv_freq = call.x, call.inv_freq
        if inv_freq is None:
            rotated = x.shape[3] if call.rotary_dim is None else call.rotary_dim
            inv_freq = rope_frequencies(call.base, rotated // 2)
        y = np.empty(x.shape, x.dtype)
        self._extension.rope(
            build=self._build,
            threads=self._threads,
            dtype=name_of(x.dtype),
            x=x,
            y=y,
            positions=call.positions,
            frequencies=widened(inv_freq),
            is_double=inv_freq.itemsize == 8,
            interleaved=call.interleaved,
        )
        return y
