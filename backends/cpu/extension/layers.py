"""Hands a transformer block's other ops to the SIMD extension: linear, the norms and rope."""

import sys
from functools import partial
from threading import get_ident

import numpy as np

from ....backend_api import Kernel
from ....backend_api.calls import LinearCall, NormCall, RopeCall
from ....fallback.rope import rope_frequencies
from ..primitives import Array, name_of
from .calls import INVARIANT, NO_FLOAT64, Run, Simd, as_matrix, main_thread

_FEW_ROWS = 16  # `Linear::kFewRows` in problems.h.
_NARROWEST_WEIGHT = 48


def kernels(simd: Simd) -> list[Kernel]:
    return [
        simd.kernel(
            "linear", _linear, INVARIANT | {"bias", "weight_dtype"}, _declines_strided_weight
        ),
        simd.kernel("rms_norm", partial(_norm, "rms_norm"), INVARIANT | {"weight"}),
        simd.kernel("layer_norm", partial(_norm, "layer_norm"), INVARIANT | {"weight", "bias"}),
        simd.kernel("rope", _rope, INVARIANT | {"inv_freq", "interleaved", "rotary_dim"}),
    ]


def _declines_strided_weight(call: LinearCall) -> str | None:
    is_packed = call.weight.strides[1] == call.weight.itemsize or call.invariant
    return None if is_packed else "reads the weight in place, so its rows must be packed"


def _linear(simd: Simd, call: LinearCall) -> Run | str:
    x, weight, bias, weight_dtype, is_invariant = call
    if x.size > _FEW_ROWS * weight.shape[1] and not is_invariant:
        if sys.platform == "darwin":
            return f"leaves over {_FEW_ROWS} rows to Accelerate, which has the matrix units"
        if min(weight.shape) < _NARROWEST_WEIGHT:
            return f"is slower than BLAS on many rows and a weight under {_NARROWEST_WEIGHT} wide"
    if x.itemsize == 8:
        return NO_FLOAT64
    shape, dtype, is_deep = (*x.shape[:-1], len(weight)), x.dtype, x.ndim > 4
    bias_dtype = None if bias is None else name_of(bias.dtype)
    linear = simd.bound(
        "linear",
        dtype=name_of(dtype),
        weight_dtype=weight_dtype,
        bias_dtype=bias_dtype,
        is_invariant=is_invariant or None,
    )

    def run(call: LinearCall) -> Array:
        y = np.empty(shape, dtype)
        linear(
            x=as_matrix(call.x) if is_deep else call.x,
            y=as_matrix(y) if is_deep else y,
            weight=np.ascontiguousarray(call.weight) if is_invariant else call.weight,
            bias=call.bias,
            interruptible=get_ident() == main_thread.ident,
        )
        return y

    return run


def _norm(op: str, simd: Simd, call: NormCall) -> Run | str:
    if call.x.itemsize == 8:
        return NO_FLOAT64
    shape, dtype, is_deep = call.x.shape, call.x.dtype, call.x.ndim > 4
    normalise = simd.bound("rows", op=op, dtype=name_of(dtype), eps=call.eps)

    def run(call: NormCall) -> Array:
        y = np.empty(shape, dtype)
        normalise(
            x=as_matrix(call.x) if is_deep else call.x,
            y=as_matrix(y) if is_deep else y,
            weight=call.weight,
            bias=call.bias,
        )
        return y

    return run


def _rope(simd: Simd, call: RopeCall) -> Run | str:
    if call.x.itemsize == 8:
        return NO_FLOAT64
    shape, dtype, first = call.x.shape, call.x.dtype, call.inv_freq
    rotated = shape[3] if call.rotary_dim is None else call.rotary_dim
    default = rope_frequencies(call.base, rotated // 2) if first is None else None
    size = 8 if first is None else first.itemsize
    rope = simd.bound(
        "rope",
        dtype=name_of(dtype),
        positions=call.positions,
        interleaved=call.interleaved,
        is_double=size == 8,
    )

    def run(call: RopeCall) -> Array:
        y, given = np.empty(shape, dtype), call.inv_freq if default is None else default
        rope(x=call.x, y=y, frequencies=given.astype(np.float32) if size == 2 else given)
        return y

    return run
