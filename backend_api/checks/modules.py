"""Checks of the module ops."""

import math
from typing import Any

import numpy as np

from ..calls import BatchNormCall, ConvCall, LinearCall, NormCall, Pair, PoolCall, RopeCall
from ..dtypes import FLOATS, HALVES
from ..errors import ArgumentError
from ..primitives import AllPrimitives, Shape
from . import Builder, arrays, values

_IMAGE_LAYOUT = ("N", "C", "H", "W")


def _vectors(p: AllPrimitives, dtype: str, size: int, each: str, **vectors: Any) -> None:
    """Check the optional weights, biases and statistics that go with `x`."""
    for name, vector in vectors.items():
        if vector is not None:
            shape = arrays.matching(p, name, vector, dtype, "x")
            arrays.expect_shape(name, shape, (size,), f"one entry for each {each}")


def _out_size(image: Shape, kernel: Shape, stride: Pair, padding: Pair, dilation: Pair) -> Pair:
    padded = [size + 2 * pad for size, pad in zip(image[2:], padding, strict=True)]
    arrays.allocatable((*image[:2], *padded))
    spans = [gap * (size - 1) + 1 for size, gap in zip(kernel, dilation, strict=True)]
    if 0 in kernel or 0 in image[2:] or spans[0] > padded[0] or spans[1] > padded[1]:
        raise ArgumentError(
            f"the kernel spans {tuple(spans)}, and x is {image[2:]}, or {tuple(padded)} padded; "
            "neither may be empty, and the kernel must fit"
        )
    return (padded[0] - spans[0]) // stride[0] + 1, (padded[1] - spans[1]) // stride[1] + 1


def conv2d(
    p: AllPrimitives,
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
) -> Builder[ConvCall]:
    shape, dtype = arrays.array(p, "x", x, FLOATS, _IMAGE_LAYOUT)
    filters = arrays.matching(p, "weight", weight, dtype, "x", ("O", "C/groups", "kH", "kW"))
    groups = values.integer("groups", groups, 1)
    if filters[1] * groups != shape[1] or filters[0] % groups:
        raise ArgumentError(
            f"weight has shape {filters}, x has {shape[1]} channels and groups is {groups}; "
            "weight must be [O, C/groups, kH, kW] with O a multiple of groups"
        )
    _vectors(p, dtype, filters[0], "output channel", bias=bias)
    stride = values.pair("stride", stride, 1)
    padding = values.pair("padding", padding, 0)
    dilation = values.pair("dilation", dilation, 1)
    out_size = _out_size(shape, filters[2:], stride, padding, dilation)
    return lambda x, weight, bias: ConvCall(
        x, weight, out_size, bias, stride, padding, dilation, groups
    )


def pool2d(
    p: AllPrimitives, x: Any, kernel_size: Any, stride: Any, padding: Any, count_include_pad: Any
) -> Builder[PoolCall]:
    shape, _ = arrays.array(p, "x", x, FLOATS, _IMAGE_LAYOUT)
    kernel = values.pair("kernel_size", kernel_size, 1)
    stride = kernel if stride is None else values.pair("stride", stride, 1)
    padding = values.pair("padding", padding, 0)
    if 2 * padding[0] > kernel[0] or 2 * padding[1] > kernel[1]:
        raise ArgumentError(f"padding is {padding}; it must be at most half of the kernel {kernel}")
    out_size = _out_size(shape, kernel, stride, padding, (1, 1))
    count_include_pad = values.flag("count_include_pad", count_include_pad)
    return lambda x: PoolCall(x, kernel, stride, out_size, padding, count_include_pad)


def batch_norm(
    p: AllPrimitives,
    x: Any,
    mean: Any,
    var: Any,
    weight: Any,
    bias: Any,
    training: Any,
    momentum: Any,
    eps: Any,
    return_stats: bool,
) -> Builder[BatchNormCall]:
    shape, dtype = arrays.array(p, "x", x)
    arrays.expect_axes("x", shape, 2)
    training = values.flag("training", training)
    if (mean is None) != (var is None) or (mean is None and (return_stats or not training)):
        raise ArgumentError(
            "running_mean or running_var is None; give both, "
            "or neither in training without return_stats"
        )
    _vectors(
        p, dtype, shape[1], "channel", running_mean=mean, running_var=var, weight=weight, bias=bias
    )
    if training and shape[0] * math.prod(shape[2:]) == 1:
        raise ArgumentError(f"x has shape {shape}; training needs more than one value a channel")
    momentum = values.finite("momentum", momentum, 0, 1)
    eps = values.finite("eps", eps, 0)
    return lambda x, mean, var, weight, bias: BatchNormCall(
        x, mean, var, momentum, eps, weight, bias, training
    )


def linear(p: AllPrimitives, x: Any, weight: Any, bias: Any) -> Builder[LinearCall]:
    shape, dtype = arrays.array(p, "x", x)
    arrays.expect_axes("x", shape, 1)
    _, stored = arrays.array(p, "weight", weight, p.dtypes)
    is_mixed = dtype == "float32" and stored in HALVES
    matrix = arrays.matching(p, "weight", weight, stored if is_mixed else dtype, "x", ("out", "in"))
    arrays.expect_shape("weight", matrix, (matrix[0], shape[-1]), "[out, in] for x's last axis")
    if is_mixed and bias is not None:
        _, dtype = arrays.array(p, "bias", bias, (stored, dtype))
    _vectors(p, dtype, matrix[0], "output", bias=bias)
    weight_dtype = stored if is_mixed else None
    return lambda x, weight, bias: tuple.__new__(LinearCall, (x, weight, bias, weight_dtype, False))


def norm(p: AllPrimitives, x: Any, weight: Any, bias: Any, eps: Any) -> Builder[NormCall]:
    shape, dtype = arrays.array(p, "x", x)
    arrays.expect_axes("x", shape, 1)
    _vectors(p, dtype, shape[-1], "along x's last axis", weight=weight, bias=bias)
    eps = values.finite("eps", eps, 0)
    return lambda x, weight, bias: tuple.__new__(NormCall, (x, eps, weight, bias, False))


def rope(
    p: AllPrimitives,
    x: Any,
    positions: Any,
    inv_freq: Any,
    base: Any,
    interleaved: Any,
    rotary_dim: Any,
) -> Builder[RopeCall]:
    (batch, _, length, dim), _ = arrays.array(p, "x", x, FLOATS, ("B", "H", "L", "D"))
    rotated = dim if rotary_dim is None else values.integer("rotary_dim", rotary_dim, 0, dim)
    if rotated % 2:
        raise ArgumentError(f"rotary_dim (by default x's last size) is {rotated}; it must be even")
    if inv_freq is not None:
        shape, _ = arrays.array(p, "inv_freq", inv_freq)
        arrays.expect_shape("inv_freq", shape, (rotated // 2,), "one frequency a rotated pair")
    base, interleaved = values.finite("base", base, 1e-30), values.flag("interleaved", interleaved)
    rotary_dim = None if rotated == dim else rotated

    turns = arrays.host_ints(p, "positions", positions, -(2**31), 2**31 - 1)
    if turns.shape == (length,):
        turns = turns[None]
    elif turns.shape != (1, length):
        why = f"or {(length,)}: one position a token"
        arrays.expect_shape("positions", turns.shape, (batch, length), why)
    if base < 1 and inv_freq is None and rotated and turns.size:  # Frequencies are over 1.
        angle = np.abs(turns).max() * base ** (2 / rotated - 1)
        if angle > 2**31:
            raise ArgumentError(
                f"base is {base}, so an angle would be {angle:.3g} radians; "
                "beyond 2**31 it can't be computed accurately"
            )
    fixed = turns, base, interleaved, rotary_dim
    return lambda x, positions, inv_freq: tuple.__new__(RopeCall, (x, *fixed, inv_freq))
