"""Hands a transformer block's other ops to the SIMD extension: linear, norms, rope and silu."""

import math
import sys
import threading
from functools import partial
from typing import Any

import numpy as np

from ....backend_api import Kernel
from ....backend_api.calls import ElementwiseCall, LinearCall, NormCall, RopeCall
from ....fallback.rope import rope_frequencies
from ..primitives import Array, name_of, quietly
from .attention import CODES, NO_FLOAT64

_FEW_ROWS = 16  # `Linear::kFewRows` in problem.h.
_NARROWEST_WEIGHT = 48
_SILU, _RMS_NORM, _LAYER_NORM, _ROPE = range(4)  # `RowOp::Kind` in problem.h.


def kernels(extension: Any, build: int, threads: int) -> list[Kernel]:
    simd = _Layers(extension, build, threads)
    kernel = partial(Kernel, name="simd", check=_declines)
    return [
        kernel(op="linear", run=simd.linear, features={"bias"}, check=_declines_linear),
        kernel(op="silu", run=simd.silu),
        kernel(op="rms_norm", run=partial(simd.norm, _RMS_NORM), features={"weight"}),
        kernel(op="layer_norm", run=partial(simd.norm, _LAYER_NORM), features={"weight", "bias"}),
        kernel(op="rope", run=simd.rope, features={"inv_freq"}),
    ]


def _declines(call: Any) -> str | None:
    return NO_FLOAT64 if call.x.itemsize == 8 else None


def _declines_linear(call: LinearCall) -> str | None:
    if math.prod(call.x.shape[:-1]) > _FEW_ROWS:
        if sys.platform == "darwin":
            return f"leaves over {_FEW_ROWS} rows to Accelerate, which has the matrix units"
        if min(call.weight.shape) < _NARROWEST_WEIGHT:
            return f"is slower than BLAS on many rows and a weight under {_NARROWEST_WEIGHT} wide"
    if call.weight.strides[1] != call.weight.itemsize:
        return "reads the weight in place, so its rows must be packed"
    return _declines(call)


def _as_rows(x: Array) -> Array:
    return x.reshape(1, 1, math.prod(x.shape[:-1]), x.shape[-1] if x.ndim else 1)


class _Layers:
    def __init__(self, extension: Any, build: int, threads: int) -> None:
        self._extension, self._runner = extension, (build, threads)

    def linear(self, call: LinearCall) -> Array:
        x, weight, bias = call
        rows = _as_rows(x)[0, 0]
        y = np.empty((len(rows), len(weight)), x.dtype)
        is_long = len(rows) > _FEW_ROWS
        hears_ctrl_c = is_long and threading.current_thread() is threading.main_thread()
        dtype = CODES[name_of(x.dtype)]
        self._extension.linear(*self._runner, hears_ctrl_c, dtype, rows, weight, bias, y)
        return y.reshape(*x.shape[:-1], len(weight))

    def silu(self, call: ElementwiseCall) -> Array:
        return self._by_row(_SILU, _as_rows(call.x)).reshape(call.x.shape)

    def norm(self, kind: int, call: NormCall) -> Array:
        weight, bias = (x if x is None else x[None, None, None] for x in (call.weight, call.bias))
        return self._by_row(kind, _as_rows(call.x), weight, bias, call.eps).reshape(call.x.shape)

    @quietly
    def rope(self, call: RopeCall) -> Array:
        inv_freq = call.inv_freq
        if inv_freq is None:
            inv_freq = rope_frequencies(call.base, call.x.shape[3] // 2)
        # In float32 an angle at position 100,000 would be off by 0.004.
        angles = call.positions[:, None, :, None] * inv_freq.astype(np.float64)
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        return self._by_row(_ROPE, call.x, cos, sin)

    def _by_row(
        self, kind: int, x: Array, first: Any = None, second: Any = None, eps: float = 0.0
    ) -> Array:
        y = np.empty(x.shape, x.dtype)
        dtype, hears_ctrl_c = CODES[name_of(x.dtype)], False  # One pass over x is soon over.
        self._extension.rows(*self._runner, hears_ctrl_c, kind, dtype, x, first, second, eps, y)
        return y
