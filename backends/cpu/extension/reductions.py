"""Hands the ops that reduce an axis to the SIMD extension: softmaxes, topk and batch_norm."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ....backend_api import Kernel
from ....backend_api.calls import AxisCall, BatchNormCall, TopkCall
from ....backend_api.dtypes import FLOATS
from ..primitives import Array, name_of, quietly
from .calls import INVARIANT, NO_FLOAT64, Run, Simd, as_matrix

_SMALL_IMAGE = 32
"""Under this many pixels, batch_norm takes a whole sample as one row, and not each channel."""


def kernels(simd: Simd) -> list[Kernel]:
    return [
        *(simd.kernel(op, partial(_softmax, op), INVARIANT) for op in ("softmax", "log_softmax")),
        simd.kernel("argmax", _largest, INVARIANT),
        simd.kernel("topk", _largest, INVARIANT),
        simd.kernel("batch_norm", _batch_norm, {"weight", "bias", "training"}),
    ]


def _softmax(op: str, simd: Simd, call: AxisCall) -> Run | str:
    if call.x.itemsize == 8:
        return NO_FLOAT64
    shape, dtype, axis = call.x.shape, call.x.dtype, call.axis
    if call.invariant and axis != len(shape) - 1:
        return "is invariant only along the last axis"
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    seen_as: tuple[int, ...] = (outer, shape[axis]) if inner == 1 else (outer, shape[axis], inner)
    if axis == len(shape) - 1 and len(shape) <= 4:
        seen_as = shape  # Joining axes would copy a strided x.
    softmax = simd.bound("rows", op=op, dtype=name_of(dtype), down_columns=inner != 1)

    def run(call: AxisCall) -> Array:
        y = np.empty(shape, dtype)
        softmax(x=call.x.reshape(seen_as), y=y.reshape(seen_as))
        return y

    return run


def _largest(simd: Simd, call: AxisCall | TopkCall) -> Run | str:
    dtype, axis, rank = call.x.dtype, call.axis, call.x.ndim
    if name_of(dtype) not in FLOATS:
        return "takes only floats"
    if dtype.itemsize == 8:
        return NO_FLOAT64
    k, has_values = (call.k, True) if isinstance(call, TopkCall) else (1, False)
    shape = *call.x.swapaxes(axis, -1).shape[:-1], k
    top_k = simd.bound("top_k", dtype=name_of(dtype), k=k)

    def run(call: AxisCall | TopkCall) -> Array | tuple[Array, Array]:
        x = call.x.swapaxes(axis, -1)
        values, indices = np.empty(shape, dtype), np.empty(shape, np.int32)
        if rank <= 4:
            top_k(x=x, values=values, indices=indices)
        else:
            top_k(x=as_matrix(x), values=as_matrix(values), indices=as_matrix(indices))
        indices = np.ascontiguousarray(indices.swapaxes(axis, -1))
        return (np.ascontiguousarray(values.swapaxes(axis, -1)), indices) if has_values else indices

    return run


def _batch_norm(simd: Simd, call: BatchNormCall) -> Run | str:
    if call.x.itemsize == 8:
        return NO_FLOAT64
    return partial(_normalised, simd.bound("rows", dtype=name_of(call.x.dtype)))


@quietly
def _normalised(
    rows: Callable[..., None], call: BatchNormCall
) -> tuple[Array, Array | None, Array | None]:
    batch, channels, *image = call.x.shape
    pixels, running = math.prod(image), (call.running_mean, call.running_var)
    if call.x.size == 0:
        return np.empty(call.x.shape, call.x.dtype), *running
    is_flat = pixels < _SMALL_IMAGE
    x = call.x.reshape((batch, -1) if is_flat else (batch, channels, pixels))
    mean, var = _moments(rows, x, channels) if call.training else running

    operands = np.empty((3, channels, 1), np.float32)
    centre, weight, bias = operands[:, :, 0]
    centre[:], bias[:] = mean, 0 if call.bias is None else call.bias
    weight[:] = 1 / np.sqrt(var.astype(np.float64) + call.eps)
    if call.weight is not None:
        weight *= call.weight
    if call.training:  # The bias takes on what rounding the mean has lost.
        bias -= np.where(mean == centre, 0, (mean - centre) * weight)
    centre, weight, bias = operands.repeat(pixels, 2).reshape(3, -1) if is_flat else operands
    y = np.empty(x.shape, x.dtype)
    rows(op="affine", x=x, y=y, centre=centre, weight=weight, bias=bias)

    if call.training and call.running_mean is not None:
        unbiased = var * (batch * pixels / (batch * pixels - 1))
        running = _blended(running[0], mean, call), _blended(running[1], unbiased, call)
    return y.reshape(call.x.shape), *running


def _moments(rows: Callable[..., None], x: Array, channels: int) -> tuple[Array, Array]:
    """Each channel's mean and variance, from those of its equal parts."""
    is_flat = x.ndim == 2
    found = np.empty((4, x.shape[1]) if is_flat else (*x.shape[:2], 4), np.float32)
    rows(op="moments", x=x, y=found, down_columns=is_flat)
    found = found.reshape(4, channels, -1) if is_flat else found.T
    scales, means, rests, variances = found.astype(np.float64)  # `Moments` in lines.h
    means, variances = (means + rests) / scales, variances / scales**2
    return means.mean(1), variances.mean(1) + means.var(1)


def _blended(old: Array, new: Array, call: BatchNormCall) -> Array:
    blended: Array = old.astype(np.float64) * (1 - call.momentum) + new * call.momentum
    return blended.astype(old.dtype)
