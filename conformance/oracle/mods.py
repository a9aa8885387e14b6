"""Calls a user's mods on whole grids of indices. It shares nothing with the tracer.

Each grid carries its derivatives forward, and marks the entries that may not be used.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...backend_api.errors import OutOfRangeError

_erf = np.vectorize(math.erf, [float])


def _sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


_OF_FLOATS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "exp": (np.exp, np.exp),
    "exp2": (np.exp2, lambda x: np.exp2(x) * math.log(2)),
    "log": (np.log, lambda x: 1 / x),
    "sqrt": (np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    "tanh": (np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "sigmoid": (_sigmoid, lambda x: _sigmoid(x) * _sigmoid(-x)),
    "erf": (_erf, lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x)),
}
"""Each function, and its derivative."""


class Source:
    """What a derivative is taken with respect to: the scores, or the entries of one indexing."""

    def __init__(self, array: int | None = None, index: tuple[Any, ...] = ()) -> None:
        self.array, self.index = array, index


SCORES = Source()


class Grid:
    __array_ufunc__ = None

    def __init__(self, values: Any, dtype: Any, bad: Any = False, slopes: Any = None) -> None:
        values = np.asarray(values)
        kind = {"b": bool, "i": np.int32, "u": np.int32}.get(values.dtype.kind, dtype)
        self.values, self.dtype, self.bad = values.astype(kind), dtype, np.asarray(bad)
        self.slopes: dict[Source, Any] = slopes or {}

    def of(self, x: Any) -> "Grid":
        if type(x) is int and self.values.dtype.kind == "f":
            x = float(x)
        return x if isinstance(x, Grid) else Grid(x, self.dtype)

    def derived(self, values: Any, *parts: tuple["Grid", Any], bad: Any = False) -> "Grid":
        """Each part is an operand, and the derivative with respect to it."""
        slopes: dict[Source, Any] = {}
        for operand, factor in parts:
            bad = bad | operand.bad
            for source, slope in operand.slopes.items() if factor is not None else ():
                term = np.where((slope == 0) | (factor == 0), 0, slope * factor)
                slopes[source] = slopes.get(source, 0) + term
        return Grid(values, self.dtype, bad, slopes)

    def binary(self, op: str, first: Any, second: Any) -> "Grid":
        a, b = self.of(first), self.of(second)
        kinds = {a.values.dtype.kind, b.values.dtype.kind}
        if op in ("and_", "or_") and kinds == {"b"}:
            x, y = a.values, b.values
            settled = (x == (op == "or_")) & ~a.bad | (y == (op == "or_")) & ~b.bad
            return Grid(x | y if op == "or_" else x & y, self.dtype, (a.bad | b.bad) & ~settled)
        is_float = "f" in kinds or op == "truediv"
        kind = self.dtype if is_float else bool if op == "xor" and kinds == {"b"} else np.int64
        x, y = a.values.astype(kind), b.values.astype(kind)
        values, (dx, dy), bad = _binary(op, x, y, is_float)
        return self.derived(values, (a, dx), (b, dy), bad=bad)

    def __mod_function__(self, name: str, *given: Any) -> "Grid":
        if name == "clamp":
            x = self.of(given[0])
            for bound, op in zip(given[1:], ("lt", "gt"), strict=True):
                if bound is not None:
                    beyond = x.binary(op, x, bound)
                    x = x.__mod_function__("where", beyond, bound, x)
            return x
        if name in ("minimum", "maximum"):
            return self.binary(name, *given)
        if name == "where":
            condition, a, b = self.of(given[0]), *map(self.of, given[1:])
            chosen = condition.values != 0
            result = self.derived(np.where(chosen, a.values, b.values), (a, chosen), (b, ~chosen))
            result.bad = condition.bad | np.where(chosen, a.bad, b.bad)
            return result
        function, derivative = _OF_FLOATS[name]
        values = self.values.astype(self.dtype)
        return self.derived(function(values), (self, derivative(values)))

    def __abs__(self) -> "Grid":
        return self.derived(np.abs(self.values + 0), (self, np.sign(self.values + 0)))

    def __neg__(self) -> "Grid":
        return self.binary("mul", self, -1)

    def __invert__(self) -> "Grid":
        return self.derived(~self.values, (self, None))


def _binary(op: str, x: Any, y: Any, is_float: bool) -> tuple[Any, tuple[Any, Any], Any]:
    """The result, its two derivatives, and where it may not be used."""
    flat = None, None
    match op:
        case "add" | "sub":
            return (x + y, (1, 1), False) if op == "add" else (x - y, (1, -1), False)
        case "mul":
            return x * y, (y, x), False
        case "truediv":
            return x / y, (1 / y, -x / y / y), False
        case "floordiv" | "mod":
            whole = np.floor(x / y) if is_float else x // y
            bad = (y == 0) & (not is_float)
            return (whole, flat, bad) if op == "floordiv" else (x - whole * y, (1, -whole), bad)
        case "pow" if is_float:
            return x**y, (y * x ** (y - 1), np.where(x == 0, 0, x**y * np.log(abs(x)))), False
        case "pow":
            return x ** np.maximum(y, 0), flat, y < 0
        case "lshift" | "rshift":
            return (x << y.clip(0, 32) if op == "lshift" else x >> y.clip(0, 32)), flat, y < 0
        case "minimum" | "maximum":
            share = np.where(x == y, 0.5, (x < y) == (op == "minimum")).astype(x.dtype)
            return getattr(np, op)(x, y), (share, 1 - share) if is_float else flat, False
    return getattr(x, f"__{op.rstrip('_')}__")(y), flat, False


def _add_operators() -> None:
    for op in [
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "lshift",
        "rshift",
        "and_",
        "or_",
        "xor",
    ]:
        name = op.rstrip("_")
        setattr(Grid, f"__{name}__", lambda a, b, op=op: a.binary(op, a, b))
        setattr(Grid, f"__r{name}__", lambda a, b, op=op: a.binary(op, b, a))
    for op in ["lt", "le", "gt", "ge", "eq", "ne"]:
        setattr(Grid, f"__{op}__", lambda a, b, op=op: a.binary(op, a, b))


_add_operators()


class Table:
    """One of `mod_arrays`, with the indices that it has been given so far."""

    def __init__(self, number: int, array: Any, like: Grid, index: tuple[Grid, ...] = ()) -> None:
        self._number, self._array, self._like, self._index = number, array, like, index
        self.shape = array.shape[len(index) :]

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, given: Any) -> "Table | Grid":
        like, array = self._like, self._array
        index = *self._index, *map(like.of, given if isinstance(given, tuple) else (given,))
        if len(index) < array.ndim:
            return Table(self._number, array, like, index)
        bad, safe = np.False_, []
        for each, size in zip(index, array.shape, strict=True):
            is_outside = (each.values < -size) | (each.values >= size)
            bad = bad | each.bad | is_outside
            safe.append(np.where(is_outside, 0, each.values))
        values = array[tuple(safe)] if array.size else np.zeros((), array.dtype)
        if array.dtype.kind in "iu":
            bad = bad | (values != values.astype(np.int32))
        is_float = array.dtype.kind not in "iub" and array.size
        slopes = {Source(self._number, tuple(safe)): 1} if is_float else {}
        return Grid(values, like.dtype, bad, slopes)


def modded(scores: Any, grids: Any, score_mod: Any, mask_mod: Any, mod_arrays: Any) -> Grid:
    """`scores` has -inf for each key that something else hides, and `grids` are b, h, i and j."""
    indices = [Grid(x, scores.dtype) for x in grids]
    tables = [Table(n, x, indices[0])[()] for n, x in enumerate(mod_arrays or ())]
    result, visible = Grid(scores, scores.dtype, slopes={SCORES: 1}), scores != -np.inf
    bad = np.False_
    if mask_mod is not None:
        mask = indices[0].of(mask_mod(*indices, *tables))
        bad, visible = mask.bad & visible, visible & mask.values
    if score_mod is not None:
        result = result.of(score_mod(result, *indices, *tables))
    if (bad | result.bad & visible).any():
        raise OutOfRangeError("a mod uses a value that has no meaning")
    values = np.where(visible, result.values.astype(scores.dtype), -np.inf)
    return Grid(values, scores.dtype, slopes=result.slopes)
