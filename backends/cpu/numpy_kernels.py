"""Ops that NumPy and BLAS do better than the fallback's composition of primitives."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...backend_api import Kernel
from ...backend_api.calls import AxisCall, ConvCall, LinearCall, TopkCall
from ...fallback.attention.tiling import pieces
from .primitives import Array, quietly, widened

_PATCH_ELEMENTS = 2**22


@quietly
def linear(call: LinearCall) -> Array:
    *leading, inputs = call.x.shape
    rows = widened(call.x).reshape(math.prod(leading), inputs)
    y: Array = rows @ widened(call.weight).T
    if call.bias is not None:
        y += widened(call.bias)
    return y.astype(call.x.dtype, copy=False).reshape(*leading, y.shape[1])


@quietly
def conv2d(call: ConvCall) -> Array:
    """Copies patches into columns, a bounded number at a time, for one matmul a group."""
    outputs, inputs, *kernel = call.weight.shape
    (height, width), groups, depth = call.out_size, call.groups, inputs * math.prod(kernel)
    weight = widened(call.weight).reshape(groups, outputs // groups, depth)
    padded = np.pad(widened(call.x), [(0, 0), (0, 0), *((pad, pad) for pad in call.padding)])
    spans = [gap * (size - 1) + 1 for size, gap in zip(kernel, call.dilation, strict=True)]
    steps = (slice(None, None, step) for step in (*call.stride, *call.dilation))
    patches = sliding_window_view(padded, spans, (2, 3))[:, :, *steps]
    patches = patches.transpose(0, 1, 4, 5, 2, 3)  # [N, C, kH, kW, height, width]

    y = np.empty((len(padded), outputs, height, width), call.x.dtype)
    lines_each = max(1, _PATCH_ELEMENTS // max(1, groups * depth * width, outputs * width))
    for images in pieces(range(len(y)), max(1, lines_each // height)):
        for lines in pieces(range(height), lines_each):
            part = np.s_[images.start : images.stop, ..., lines.start : lines.stop, :]
            columns = patches[part].reshape(len(images), groups, depth, len(lines) * width)
            product = (weight @ columns).reshape(y[part].shape)
            if call.bias is not None:
                product += widened(call.bias)[:, None, None]
            y[part] = product
    return y


def argmax(call: AxisCall) -> Array:
    indices: Array = widened(call.x).argmax(call.axis, keepdims=True)
    return indices.astype(np.int32)


def topk(call: TopkCall) -> tuple[Array, Array]:
    # A stable sort of the reversed entries, read backward, puts NaN and earlier ties first.
    axis = call.axis
    order = np.flip(np.argsort(np.flip(widened(call.x), axis), axis, stable=True), axis)
    indices = call.x.shape[axis] - 1 - order.take(np.arange(call.k), axis)
    return np.take_along_axis(call.x, indices, axis), indices.astype(np.int32)


KERNELS = (
    Kernel(name="blas", op="linear", run=linear, features={"bias"}, trusted=True),
    Kernel(
        name="blas",
        op="conv2d",
        run=conv2d,
        features={"bias", "stride", "padding", "dilation", "groups"},
        trusted=True,
    ),
    Kernel(name="numpy", op="argmax", run=argmax, trusted=True),
    Kernel(name="numpy", op="topk", run=topk, trusted=True),
)
