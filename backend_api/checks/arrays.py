"""Checks of a backend's arrays, and of the small integer arguments that live on the host."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..calls import HostInts
from ..dtypes import DTYPES, FLOATS, INTEGERS, dtype_name
from ..errors import (
    AnyAttnError,
    ArgumentError,
    ArgumentTypeError,
    OutOfMemoryError,
    OutOfRangeError,
)
from ..primitives import AllPrimitives, Shape
from .values import describe, is_sequence

MAX_POSITION = 2**48
"""Bounds offsets and positions, so that sums of them are exact in int64 and float64."""
MAX_ELEMENTS = 2**56


def array(
    p: AllPrimitives,
    name: str,
    x: object,
    dtypes: Collection[str] = FLOATS,
    layout: tuple[str, ...] | None = None,
) -> tuple[Shape, str]:
    """The shape and dtype of a backend's array. `layout` names the axes that it must have."""
    if not p.owns(x):
        raise ArgumentTypeError(
            f"{name} is {describe(x)}, not an array of this backend; convert it with asarray"
        )
    shape, dtype = p.shape(x), p.dtype_of(x)
    if dtype not in dtypes:
        usable = ", ".join(sorted(set(dtypes) & set(p.dtypes)))
        raise ArgumentTypeError(f"{name} has dtype {dtype}; it must be one of {usable}")
    if layout is not None:
        expect_layout(name, shape, layout)
    return shape, dtype


def expect_layout(name: str, shape: Shape, layout: tuple[str, ...]) -> None:
    if len(shape) != len(layout):
        raise ArgumentError(
            f"{name} has shape {shape}; it must have {len(layout)} axes, [{', '.join(layout)}]"
        )


def matching(
    p: AllPrimitives,
    name: str,
    x: object,
    dtype: str,
    other: str,
    layout: tuple[str, ...] | None = None,
) -> Shape:
    """The shape of an array that must share the `dtype` of the argument called `other`."""
    shape, own = array(p, name, x, p.dtypes, layout)
    if own != dtype:
        raise ArgumentTypeError(
            f"{name} has dtype {own}, but {other} has {dtype}; cast one of them"
        )
    return shape


def expect_shape(name: str, shape: Shape, expected: Shape, why: str) -> None:
    if shape != expected:
        raise ArgumentError(f"{name} has shape {shape}; it must be {expected}, {why}")


def expect_axes(name: str, shape: Shape, least: int) -> None:
    if len(shape) < least:
        raise ArgumentError(f"{name} has shape {shape}; its rank must be at least {least}")


def expect_broadcast(name: str, shape: Shape, target: Shape) -> None:
    sizes = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size not in (1, full) for size, full in sizes):
        raise ArgumentError(f"{name} has shape {shape}; it must broadcast to {target}")


def broadcast(**shapes: Shape) -> Shape:
    if len(distinct := set(shapes.values())) == 1:  # NumPy is slow at this, the usual case.
        return distinct.pop()
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = " and ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ArgumentError(
            f"the shapes of {listed} don't broadcast; from the right, sizes must be equal or 1"
        ) from None


def supported_dtype(p: AllPrimitives, dtype: object, among: Collection[str] = DTYPES) -> str:
    name = dtype_name(dtype)
    if name not in p.dtypes or name not in among:
        usable = ", ".join(sorted(set(among) & set(p.dtypes)))
        raise ArgumentTypeError(f"dtype is {name}; on this backend it must be one of {usable}")
    return name


def allocatable(shape: Shape) -> Shape:
    """Refuse a size that no machine has, before a framework overflows on it."""
    if math.prod(size or 1 for size in shape) >= MAX_ELEMENTS:
        raise OutOfMemoryError(f"an array of shape {shape} can't be allocated")
    return shape


def on_host(p: AllPrimitives, name: str, value: Any) -> NDArray[Any]:
    """A small argument given as Python or NumPy values, or read back from the device."""
    if p.owns(value):
        value = p.to_numpy(value)
    elif not isinstance(value, int | float | np.generic | np.ndarray) and not is_sequence(value):
        raise ArgumentTypeError(
            f"{name} is {describe(value)}; give Python or NumPy values, or use asarray"
        )
    try:
        return np.asarray(value)
    except ValueError:
        raise ArgumentError(f"{name} is {describe(value)}; its rows must be equally long") from None


def host_ints(
    p: AllPrimitives,
    name: str,
    value: Any,
    low: int,
    high: int,
    error: type[AnyAttnError] = ArgumentError,
) -> HostInts:
    """A private copy of Python, NumPy or device integers, each from `low` to `high`."""
    host = on_host(p, name, value)
    if host.size:
        if host.dtype.kind not in "iu" and not _holds_python_ints(host):
            raise ArgumentTypeError(f"{name} has dtype {host.dtype}; it must hold integers")
        for extreme in (host.item(),) if host.size == 1 else (int(host.min()), int(host.max())):
            if not low <= extreme <= high:
                raise error(f"{name} holds {extreme}; it must lie between {low} and {high}")
    return host.astype(np.int64, order="C")


def _holds_python_ints(host: NDArray[Any]) -> bool:
    """NumPy keeps integers beyond int64 as objects."""
    return host.dtype == object and all(type(item) is int for item in host.flat)


def indices(p: AllPrimitives, name: str, value: Any, count: int) -> HostInts:
    """Indices into `count` things. They travel as int32."""
    return host_ints(p, name, value, 0, min(count, 2**31) - 1, OutOfRangeError)


def per_sequence(
    p: AllPrimitives, name: str, value: Any, batch: int, low: int, high: int
) -> HostInts:
    """One integer for all rows or one for each, as `[batch]`."""
    host = host_ints(p, name, value, low, high)
    if host.ndim == 0:
        return np.full(batch, host)
    expect_shape(name, host.shape, (batch,), "one integer a row")
    return host


def mask_dtype(p: AllPrimitives, mask: object, target: Shape) -> str:
    """Check a bool or float mask over scores of shape `target`."""
    shape, dtype = array(p, "mask", mask, p.dtypes)
    if dtype in INTEGERS:
        raise ArgumentTypeError(
            f"mask has dtype {dtype}, which is ambiguous; "
            "cast it to bool (True attends) or give a float mask to add"
        )
    expect_broadcast("mask", shape, target)
    return dtype
