"""conv2d, pooling and batch_norm."""

import math
from functools import lru_cache
from typing import Any

from ....backend_api.calls import BatchNormCall, ConvCall, Pair, PoolCall
from ..device.array import Array
from ..dispatch.layout import Layout, packed
from ..dispatch.pieces import (
    MAX_ITERATIONS,
    MEMORY_WORK,
    Limits,
    Operands,
    at_most,
    in_five_axes,
    pieces,
)
from ..dispatch.programs import Program, dispatch_per_element, program_of
from .elementwise import reshape, with_rows_in_reach
from .products import DEEPEST, TILE, tiled_dispatch
from .rows import over_rows, too_long

_NARROW_GROUP = 4
"""Up to this many output channels in a group, most of a tile would be wasted."""


def _geometry(x: Layout, taps: Pair, stride: Pair, padding: Pair, dilation: Pair) -> dict[str, Any]:
    """The parameters of `shaders/window.wgsl`."""
    image = x.shape[-2:]
    return {
        "image": image,
        "taps": taps,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
    }


def _too_large(limits: Limits, parts: list[Layout], work: int, *spacing: int) -> str | None:
    """`parts` are what one dispatch must have at the least, and `work` is what it must do."""
    if not all(limits.binds(x.reach) for x in parts) or work > limits.work:
        return "one image is more than one dispatch can take"
    return "takes strides, padding and dilation below 2**30" if max(spacing) >= 2**30 else None


def _last_axes(x: Layout, *shape: int) -> Layout:
    return x._replace(shape=shape, strides=x.strides[-len(shape) :])


def conv_declines(call: ConvCall) -> str | None:
    x, weight = call.x.layout, call.weight.layout
    depth = math.prod(weight.shape[1:])
    if depth > DEEPEST:
        return f"sums up to {DEEPEST} products for an output, not {depth}"
    parts = [
        _last_axes(x, weight.shape[1], *x.shape[2:]),
        _last_axes(weight, *weight.shape[1:]),
        packed(call.out_size, x.dtype),
    ]
    work = TILE * math.prod(call.out_size) * depth
    return _too_large(
        call.x.device.limits, parts, work, *call.stride, *call.padding, *call.dilation
    )


@lru_cache(maxsize=1024)
def _conv_program(
    limits: Limits,
    x: Layout,
    weight: Layout,
    bias: Layout | None,
    y: Layout,
    groups: int,
    *spacing: Pair,
) -> Program:
    if not y.size:
        return ()
    operands: Operands = {
        "y": (y.divided(1, groups), "ngoyx"),
        "x": (x.divided(1, groups), "ngchw"),
        "weight": (weight.divided(0, groups), "gocij"),
        "bias": (bias and bias.divided(0, groups).inserted(0, y.shape[0]), "ngo"),
    }
    params = _geometry(x, (weight.shape[2], weight.shape[3]), *spacing) | {"out_width": y.shape[3]}
    depth, pixels = math.prod(weight.shape[1:]), y.shape[2] * y.shape[3]
    is_narrow = y.shape[1] // groups <= _NARROW_GROUP
    work_each = depth * (MEMORY_WORK // 2 if is_narrow else 1) + MEMORY_WORK
    budget = at_most("ngo", max(limits.work // (pixels * work_each), 1 if is_narrow else TILE))
    dispatches = []
    for piece in pieces(limits, operands, "yxchwij", [budget]):
        shape = (*piece.of("ngo"), pixels)
        dispatches.append(
            dispatch_per_element(
                limits, "conv_direct", piece, shape, work_each, {}, depth=depth, **params
            )
            if is_narrow
            else tiled_dispatch(limits, "conv", piece, shape, depth, (True, False), **params)
        )
    return program_of(limits, dispatches)


def conv2d(call: ConvCall) -> Array:
    x, weight, device = call.x, call.weight, call.x.device
    y: Array = device.empty((x.shape[0], weight.shape[0], *call.out_size), x.dtype)
    layouts = x.layout, weight.layout, None if call.bias is None else call.bias.layout, y.layout
    program = _conv_program(
        device.limits, *layouts, call.groups, call.stride, call.padding, call.dilation
    )
    device.run(program, {"x": x, "weight": weight, "bias": call.bias, "y": y})
    return y


def pool_declines(call: PoolCall) -> str | None:
    x, taps = call.x.layout, math.prod(call.kernel_size)
    if taps > MAX_ITERATIONS // 2:
        return f"takes windows of up to {MAX_ITERATIONS // 2} pixels, not {taps}"
    parts = [_last_axes(x, *x.shape[2:]), packed(call.out_size, x.dtype)]
    work = math.prod(call.out_size) * taps * MEMORY_WORK
    return _too_large(call.x.device.limits, parts, work, *call.stride, *call.padding)


@lru_cache(maxsize=1024)
def _pool_program(
    limits: Limits, x: Layout, y: Layout, is_maximum: bool, call: PoolCall
) -> Program:
    if not y.size:
        return ()
    params = _geometry(x, call.kernel_size, call.stride, call.padding, (1, 1))
    params["counts_padding"] = call.count_include_pad
    work_each = math.prod(call.kernel_size) * MEMORY_WORK
    budget = at_most("nc", limits.work // (math.prod(call.out_size) * work_each))
    constants = {"MAXIMUM": is_maximum}
    dispatches = (
        dispatch_per_element(
            limits, "pool", piece, piece.of("ncyx"), work_each, constants, **params
        )
        for piece in pieces(limits, {"y": (y, "ncyx"), "x": (x, "nchw")}, "yxhw", [budget])
    )
    return program_of(limits, dispatches)


def pool2d(call: PoolCall, is_maximum: bool) -> Array:
    x, device = call.x, call.x.device
    y: Array = device.empty((*x.shape[:2], *call.out_size), x.dtype)
    program = _pool_program(device.limits, x.layout, y.layout, is_maximum, call._replace(x=None))
    device.run(program, {"x": x, "y": y})
    return y


def _samples(x: Array) -> int:
    return x.shape[0] * math.prod(x.shape[2:])


def batch_norm_declines(call: BatchNormCall) -> str | None:
    return too_long(call.x, _samples(call.x)) if call.training else None


def _batch_statistics(call: BatchNormCall) -> list[Array]:
    """The first field of each channel's normaliser, and then the running mean and variance."""
    x, count = call.x, _samples(call.x)
    channels, rank = x.shape[1], len(x.shape)
    rows = reshape(x.view(x.layout.permuted([1, 0, *range(2, rank)])), (channels, count))
    normalisers = x.device.empty((channels, 4), "float32")
    results = [normalisers.view(Layout((channels,), (4,), 0, "float32"))]
    results += [x.device.empty((channels,), x.dtype) for _ in range(2)]
    names = "normalisers", "new_mean", "new_variance", "old_mean", "old_variance"
    vectors = zip(names, (*results, call.running_mean, call.running_var), strict=True)
    columns = {name: v if v is None else v.view(v.layout.inserted(1, 1)) for name, v in vectors}
    params = {"momentum": float(call.momentum), "unbiasing": count / max(count - 1, 1)}
    params["eps"] = float(call.eps)
    arrays = {"x": with_rows_in_reach(rows), **columns}
    over_rows("batch_statistics", (("CENTRED", True),), (*params.items(),), arrays)
    return results


@lru_cache(maxsize=1024)
def _normalising_program(
    limits: Limits, x: Layout, vectors: tuple[tuple[str, Layout], ...], eps: float
) -> Program:
    layouts = {"y": packed(x.shape, x.dtype), "x": x}
    for name, vector in vectors:
        strides = tuple(vector.strides[0] * (axis == 1) for axis in range(len(x.shape)))
        layouts[name] = vector._replace(shape=x.shape, strides=strides)
    operands, axes = in_five_axes(
        {name: z.inserted(len(x.shape), 1) for name, z in layouts.items()}
    )
    constants = {"TRAINING": "normalisers" in layouts}
    dispatches = (
        dispatch_per_element(
            limits, "batch_norm", piece, piece.of(axes[-4:]), constants=constants, eps=eps
        )
        for piece in pieces(limits, operands, budgets=[at_most(axes, limits.work // MEMORY_WORK)])
    )
    return program_of(limits, dispatches)


def batch_norm(call: BatchNormCall) -> tuple[Array, Array | None, Array | None]:
    x, device = call.x, call.x.device
    running = call.running_mean, call.running_var
    vectors = {"weight": call.weight, "bias": call.bias}
    if not x.layout.size:
        return x, *running
    if call.training:
        vectors["normalisers"], *updated = _batch_statistics(call)
        running = running if call.running_mean is None else (updated[0], updated[1])
    else:
        vectors["mean"], vectors["variance"] = running
    given = tuple((name, v.layout) for name, v in vectors.items() if v is not None)
    y = device.empty(x.shape, x.dtype)
    device.run(
        _normalising_program(device.limits, x.layout, given, float(call.eps)),
        {"x": x, "y": y, **vectors},
    )
    return y, *running
