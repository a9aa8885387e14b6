"""Hands the ops that reduce an axis to the SIMD extension: softmaxes, topk and batch_norm."""

import math
from functools import partial
from typing import Any, SupportsIndex

import numpy as np

from ....backend_api import Kernel
from ....backend_api.calls import AxisCall, BatchNormCall, TopkCall
from ....backend_api.dtypes import FLOATS
from ..primitives import Array, name_of, quietly
from .calls import Caller, as_matrix, declines_float64

_SMALL_IMAGE = 32
"""Under this many pixels, batch_norm takes a whole sample as one row, and not each channel."""


def kernels(extension: Any, build: int, threads: SupportsIndex) -> list[Kernel]:
    simd = _Reductions(extension, build, threads)
    kernel = partial(Kernel, name="simd", check=declines_float64)
    return [
        *(kernel(op=op, run=partial(simd.softmax, op)) for op in ("softmax", "log_softmax")),
        kernel(op="argmax", run=simd.argmax, check=_declines_selection),
        kernel(op="topk", run=simd.topk, check=_declines_selection),
        kernel(op="batch_norm", run=simd.batch_norm, features={"weight", "bias", "training"}),
    ]


def _declines_selection(call: Any) -> str | None:
    return declines_float64(call) if name_of(call.x.dtype) in FLOATS else "takes only floats"


class _Reductions(Caller):
    def _rows(self, op: str, x: Array, y: Array, **more: Any) -> Array:
        self._extension.rows(
            build=self._build,
            threads=self._threads,
            op=op,
            dtype=name_of(x.dtype),
            x=x,
            y=y,
            **more,
        )
        return y

    def softmax(self, op: str, call: AxisCall) -> Array:
        x, axis = call.x, call.axis
        y = np.empty(x.shape, x.dtype)
        if axis == x.ndim - 1 and x.ndim <= 4:
            return self._rows(op, x, y)
        outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        shape = (outer, x.shape[axis]) if inner == 1 else (outer, x.shape[axis], inner)
        self._rows(op, x.reshape(shape), y.reshape(shape), down_columns=inner != 1)
        return y

    def argmax(self, call: AxisCall) -> Array:
        return self._largest(call.x, 1, call.axis)[1]

    def topk(self, call: TopkCall) -> tuple[Array, Array]:
        return self._largest(call.x, call.k, call.axis)

    def _largest(self, x: Array, k: int, axis: int) -> tuple[Array, Array]:
        if axis != x.ndim - 1:
            found = self._largest(x.swapaxes(axis, -1), k, x.ndim - 1)
            values, indices = (np.ascontiguousarray(each.swapaxes(axis, -1)) for each in found)
            return values, indices
        values, indices = (np.empty((*x.shape[:-1], k), dtype) for dtype in (x.dtype, np.int32))
        self._extension.top_k(
            build=self._build,
            threads=self._threads,
            dtype=name_of(x.dtype),
            k=k,
            x=x if x.ndim <= 4 else as_matrix(x),
            values=as_matrix(values) if x.ndim > 4 else values,
            indices=as_matrix(indices) if x.ndim > 4 else indices,
        )
        return values, indices

    @quietly
    def batch_norm(self, call: BatchNormCall) -> tuple[Array, Array | None, Array | None]:
        batch, channels, *image = call.x.shape
        pixels, running = math.prod(image), (call.running_mean, call.running_var)
        if call.x.size == 0:
            return np.empty(call.x.shape, call.x.dtype), *running
        is_flat = pixels < _SMALL_IMAGE
        x = call.x.reshape((batch, -1) if is_flat else (batch, channels, pixels))
        mean, var = self._moments(x, channels) if call.training else running

        operands = np.empty((3, channels, 1), np.float32)
        centre, weight, bias = operands[:, :, 0]
        centre[:], bias[:] = mean, 0 if call.bias is None else call.bias
        weight[:] = 1 / np.sqrt(var.astype(np.float64) + call.eps)
        if call.weight is not None:
            weight *= call.weight
        if call.training:  # The bias takes on what rounding the mean has lost.
            bias -= np.where(mean == centre, 0, (mean - centre) * weight)
        centre, weight, bias = operands.repeat(pixels, 2).reshape(3, -1) if is_flat else operands
        y = self._rows(
            "affine", x, np.empty(x.shape, x.dtype), centre=centre, weight=weight, bias=bias
        )

        if call.training and call.running_mean is not None:
            unbiased = var * (batch * pixels / (batch * pixels - 1))
            running = _blended(running[0], mean, call), _blended(running[1], unbiased, call)
        return y.reshape(call.x.shape), *running

    def _moments(self, x: Array, channels: int) -> tuple[Array, Array]:
        """Each channel's mean and variance, from those of its equal parts."""
        if x.ndim == 2:
            found = np.empty((4, x.shape[1]), np.float32)
            found = self._rows("moments", x, found, down_columns=True).reshape(4, channels, -1)
        else:
            found = self._rows("moments", x, np.empty((*x.shape[:2], 4), np.float32)).T
        scales, means, rests, variances = found.astype(np.float64)  # `Moments` in lines.h
        means, variances = (means + rests) / scales, variances / scales**2
        return means.mean(1), variances.mean(1) + means.var(1)


def _blended(old: Array, new: Array, call: BatchNormCall) -> Array:
    blended: Array = old.astype(np.float64) * (1 - call.momentum) + new * call.momentum
    return blended.astype(old.dtype)
