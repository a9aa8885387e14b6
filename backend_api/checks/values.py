"""Checks of Python and NumPy scalars. Each returns the plain Python value."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..calls import Pair
from ..dtypes import FLOATS
from ..errors import ArgumentError, ArgumentTypeError, AxisError
from ..errors import describe as describe


def unboxed(value: Any) -> Any:
    """The Python value in a NumPy scalar or 0-d array; anything else as it is."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    return value.item() if isinstance(value, np.generic) else value


def flag(name: str, value: object) -> bool:
    if value is True or value is False:
        return value
    value = unboxed(value)
    if not isinstance(value, int) or value not in (0, 1):
        raise ArgumentTypeError(f"{name} is {describe(value)}; it must be True or False")
    return bool(value)


def integer(name: str, value: object, low: int | None = None, high: int | None = None) -> int:
    if type(value) is not int:
        value = unboxed(value)
        if not isinstance(value, int) or isinstance(value, bool):
            raise ArgumentTypeError(f"{name} is {describe(value)}; it must be an integer")
    if low is not None and value < low:
        raise ArgumentError(f"{name} is {value}; it must be at least {low}")
    if high is not None and value > high:
        raise ArgumentError(f"{name} is {value}; it must be at most {high}")
    return value


def number(name: str, value: object) -> float:
    """Any real number, infinities and NaN included."""
    if type(value) is float:
        return value
    value = unboxed(value)
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise ArgumentTypeError(f"{name} is {describe(value)}; it must be a number")
    try:
        return float(value)
    except OverflowError:
        raise ArgumentError(f"{name} is too large; it must fit a float") from None


def finite(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    result = number(name, value)
    if not math.isfinite(result):
        raise ArgumentError(f"{name} is {result}; it must be finite")
    if not low <= result <= high:
        raise ArgumentError(f"{name} is {result}; it must lie between {low:g} and {high:g}")
    return result


def is_sequence(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def integers(name: str, value: Any, low: int | None = None) -> tuple[int, ...]:
    """An integer or a sequence of them, as a tuple."""
    if not is_sequence(value):
        return (integer(name, value, low),)
    return tuple(integer(f"an entry of {name}", item, low) for item in value)


def pair(name: str, value: object, low: int) -> Pair:
    items = integers(name, value, low)
    if len(items) not in (1, 2):
        raise ArgumentError(f"{name} is {items}; it must be an integer or a pair")
    return items[0], items[-1]


def axis(name: str, value: object, rank: int) -> int:
    index = integer(name, value)
    if not -rank <= index < rank:
        usable = f"use {-rank} to {rank - 1}" if rank else "give an array with at least one"
        raise AxisError(f"{name} is {index}, but the array has {rank} axes; {usable}")
    return index % rank


def axes(name: str, value: object, rank: int) -> tuple[int, ...]:
    result = tuple(axis(name, item, rank) for item in integers(name, value))
    if len(set(result)) != len(result):
        raise ArgumentError(f"{name} is {describe(value)}; name each axis only once")
    return result


def element(name: str, value: object, dtype: str) -> float:
    """A number that an array of `dtype` can hold."""
    value = unboxed(value)
    if isinstance(value, bool) or (
        dtype not in FLOATS and type(value) is float and value.is_integer()
    ):
        value = int(value)
    if dtype == "bool":
        return flag(name, value)
    if dtype in FLOATS:
        return number(name, value)
    limits = np.iinfo(dtype)
    return integer(f"{name}, for dtype {dtype},", value, int(limits.min), int(limits.max))
