"""Turns a recording of mods into a program. Each value is lowered together with its fault."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..dtypes import FLOATS
from .graph import Graph
from .program import INPUTS, TOO_WIDE, Kind, Program, Step
from .slopes import slopes_of

WIDE_INTEGERS = "int64", "uint32", "uint64"
_LARGEST_FLOAT_IN_INT32 = 2.0**31 - 128


class Form(NamedTuple):
    """All that a program depends on. `values.py` says what the entries are."""

    entries: tuple[tuple[Any, ...], ...]
    number_kinds: tuple[Kind, ...]
    arrays: tuple[tuple[str, int], ...]  # the dtype and rank of each
    score: int | None
    mask: int | None


class _Lowered(NamedTuple):
    value: int
    fault: int | None = None


def _floor_divided(g: Graph, a: int, b: int) -> _Lowered:
    if g.kind(a) == "float":
        return _Lowered(g("floor", g("div", a, b)))
    is_zero = g("eq", b, 0.0)
    return _Lowered(g("div", a, g("guard", is_zero, 1.0, b)), is_zero)


def _remainder(g: Graph, a: int, b: int) -> _Lowered:
    quotient, fault = _floor_divided(g, a, b)
    return _Lowered(g("sub", a, g("mul", quotient, b)), fault)


def _shifted(op: str, g: Graph, x: int, count: int) -> _Lowered:
    is_negative = g("lt", count, 0.0)
    result = g(op, x, g("min", g("guard", is_negative, 0.0, count), 31.0))
    if op == "shl":
        result = g("and", result, g("where", g("le", count, 31.0), -1.0, 0.0, kind="int"))
    return _Lowered(result, is_negative)


def _extreme(op: str, g: Graph, a: int, b: int) -> _Lowered:
    """Equal floats share the gradient, and a NaN gets through."""
    if g.kind(a) == "int":
        return _Lowered(g(op, a, b))
    lesser, greater = (a, b) if op == "min" else (b, a)
    mean = g("add", g("mul", a, 0.5), g("mul", b, 0.5))
    return _Lowered(g("where", g("lt", a, b), lesser, g("where", g("lt", b, a), greater, mean)))


def _bounded(op: str, g: Graph, x: int, bound: int) -> _Lowered:
    """One side of a clamp. At the bound, `x` gets all of the gradient."""
    if g.kind(x) == "int":
        return _Lowered(g(op, x, bound))
    return _Lowered(g("where", g("lt", *((x, bound) if op == "max" else (bound, x))), bound, x))


def _integer_power(g: Graph, base: int, exponent: int) -> _Lowered:
    """Past an exponent of 31 only 0, 1 and -1 stay within int32, and for those parity decides."""
    is_negative = g("lt", exponent, 0.0)
    bits = g("guard", is_negative, 0.0, exponent)
    bits = g("min", bits, g("add", g("and", bits, 1.0), 30.0))
    result = g.constant(1, "int")
    for bit in (1.0, 2.0, 4.0, 8.0, 16.0):
        result = g("where", g("eq", g("and", bits, bit), 0.0), result, g("mul", result, base))
        base = g("mul", base, base)
    return _Lowered(result, is_negative)


def _power(g: Graph, base: int, exponent: int) -> _Lowered:
    if g.kind(base) == "int":
        return _integer_power(g, base, exponent)
    size = g("exp", g("mul", exponent, g("log", g("abs", base))))
    half = g("mul", exponent, 0.5)
    of_negative = g("where", g("eq", g("floor", exponent), exponent), -1.0, math.nan)
    of_negative = g("where", g("eq", g("floor", half), half), 1.0, of_negative)
    signed = g("mul", size, g("where", g("lt", base, 0.0), of_negative, 1.0))
    of_zero = g("where", g("lt", 0.0, exponent), 0.0, math.inf)
    of_zero = g("where", g("eq", exponent, 1.0), base, of_zero)
    of_zero = g("where", g("eq", exponent, 0.0), 1.0, of_zero)
    is_plain = g("or", g("eq", base, 0.0), g("eq", exponent, 0.0))
    return _Lowered(g("where", is_plain, of_zero, signed))


def _sigmoid(g: Graph, x: int) -> _Lowered:
    is_negative = g("lt", x, 0.0)
    odds = g("exp", g("where", is_negative, x, g("mul", x, -1.0)))
    return _Lowered(g("div", g("where", is_negative, odds, 1.0), g("add", odds, 1.0)))


def _to_int(g: Graph, x: int) -> _Lowered:
    if g.kind(x) == "bool":
        return _Lowered(g("where", x, 1.0, 0.0, kind="int"))
    is_outside = g.negated(g("le", g("abs", x), _LARGEST_FLOAT_IN_INT32))
    return _Lowered(g("to_int", g("guard", is_outside, 0.0, x)), is_outside)


_COMPOUND: dict[str, Callable[..., _Lowered]] = {
    "floordiv": _floor_divided,
    "mod": _remainder,
    "shl": functools.partial(_shifted, "shl"),
    "shr": functools.partial(_shifted, "shr"),
    "minimum": functools.partial(_extreme, "min"),
    "maximum": functools.partial(_extreme, "max"),
    "at_least": functools.partial(_bounded, "max"),
    "at_most": functools.partial(_bounded, "min"),
    "pow": _power,
    "sigmoid": _sigmoid,
    "to_int": _to_int,
    "to_float": lambda g, x: _Lowered(
        g("where", x, 1.0, 0.0) if g.kind(x) == "bool" else g("to_float", x)
    ),
    "to_bool": lambda g, x: _Lowered(g.negated(g("eq", x, 0.0))),
    "exp2": lambda g, x: _Lowered(g("exp", g("mul", x, math.log(2)))),
    "neg": lambda g, x: _Lowered(g("mul", x, -1.0)),
    "invert": lambda g, x: _Lowered(g("xor", x, 1.0 if g.kind(x) == "bool" else -1.0)),
}


class _Lowering:
    def __init__(self, form: Form) -> None:
        self.g, self.kinds, self._arrays = Graph(), [*form.number_kinds], form.arrays
        self._first_numbers = []
        for _, rank in form.arrays:
            self._first_numbers.append(len(self.kinds))
            self.kinds += ["int"] * (1 + 2 * rank)
        self.found: list[_Lowered] = []
        for op, *rest in form.entries:
            self.found.append(self._entry(op, rest))

    def _number(self, slot: int) -> int:
        return self.g.enter(Step("number", self.kinds[slot], literal=slot))

    def _entry(self, op: str, rest: list[int]) -> _Lowered:
        g = self.g
        if op in INPUTS:
            return _Lowered(g.input(op))
        if op in ("number", "flag"):
            return _Lowered(self._number(*rest) if op == "number" else g.constant(rest[0], "bool"))
        if op == "item":
            return self._item(rest[0], [self.found[x] for x in rest[1:]])
        values, faults = zip(*(self.found[x] for x in rest), strict=True)
        if op == "where":
            chosen = g.both(faults[1], values[0]), g.both(faults[2], g.negated(values[0]))
            return _Lowered(g(op, *values), g.either(faults[0], *chosen))
        if op in ("and", "or") and g.kind(values[0]) == "bool":
            # A sound side that settles the result leaves the other unused.
            opens = [
                g.either(x if op == "and" else g.negated(x), fault)
                for x, fault in zip(values, faults, strict=True)
            ]
            used = g.both(faults[0], opens[1]), g.both(faults[1], opens[0])  # type: ignore[arg-type]
            return _Lowered(g(op, *values), g.either(*used))
        value, own = _COMPOUND[op](g, *values) if op in _COMPOUND else (g(op, *values), None)
        return _Lowered(value, g.either(own, *faults))

    def _item(self, array: int, indices: list[_Lowered]) -> _Lowered:
        """An array's numbers are its first place, and then each axis's size and stride."""
        g, first, (dtype, rank) = self.g, self._first_numbers[array], self._arrays[array]
        terms, faults = [self._number(first)], [x.fault for x in indices]
        for axis, (index, _) in enumerate(indices):
            size, stride = (self._number(first + 2 * axis + n) for n in (1, 2))
            offset = g("offset", index, size)
            terms.append(offset if axis == rank - 1 else g("mul", offset, stride))
            faults.append(g("outside", index, size))
        terms.sort(key=lambda x: g.steps[x].varies)
        place = functools.reduce(functools.partial(g, "add"), terms)
        value = g("load", place, kind="float" if dtype in FLOATS else "int")
        if dtype in WIDE_INTEGERS:
            faults.append(is_too_wide := g("eq", value, float(TOO_WIDE)))
            value = g("guard", is_too_wide, 0.0, value)
        return _Lowered(g("lt", 0.0, value) if dtype == "bool" else value, g.either(*faults))


@functools.lru_cache(maxsize=256)
def program_of(form: Form) -> Program:
    lowering = _Lowering(form)
    g, given = lowering.g, lowering.g.input("score")
    score, fault = (given, None) if form.score is None else lowering.found[form.score]
    mask = shown = None
    if form.mask is not None:
        mask, mask_fault = lowering.found[form.mask]
        shown, fault = g.either(mask, mask_fault), g.either(g.both(fault, mask), mask_fault)
    checked = score if fault is None else g("where", fault, math.nan, score)
    slopes = slopes_of(g, score)
    partials = [(g.steps[x].operands[0], y) for x, y in slopes.items() if g.steps[x].op == "load"]
    slope = slopes[given] if given in slopes else g.constant(0, "float")
    outputs = score, mask, fault, shown, checked, slope, tuple(partials)
    return Program(tuple(g.steps), tuple(lowering.kinds), *outputs)
