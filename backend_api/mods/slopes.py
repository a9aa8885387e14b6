"""Adds the steps that differentiate a score, from its result back to its inputs."""

import math
from collections.abc import Iterator
from typing import Any

from .graph import Graph


def slopes_of(g: Graph, result: int) -> dict[int, int]:
    """The derivative of `result` with respect to each float that it is computed from."""
    slopes = {result: g.constant(1, "float")}
    for index in range(result, -1, -1):
        if index in slopes:
            for operand, part in _parts(g, index, slopes[index]):
                slopes[operand] = g("add", slopes[operand], part) if operand in slopes else part
    return slopes


def _parts(g: Graph, y: int, slope: int) -> Iterator[tuple[int, int]]:
    """What the derivative with respect to step `y` adds to those of its operands."""

    def times(factor: int) -> int:
        """On the unchosen side of a `where` the slope is 0, and the factor may be anything."""
        if slope == g.constant(1, "float"):
            return factor
        return g("where", g("eq", slope, 0.0), 0.0, g("mul", slope, factor))

    step: tuple[Any, ...] = g.steps[y].op, *g.steps[y].operands
    match step:
        case "add", a, b:
            yield from ((a, slope), (b, slope))
        case "sub", a, b:
            yield from ((a, slope), (b, g("mul", slope, -1.0)))
        case "mul", a, b:
            yield from ((a, times(b)), (b, times(a)))
        case "div", a, b:
            yield from ((a, times(g("div", 1.0, b))), (b, times(g("div", g("mul", y, -1.0), b))))
        case "where", condition, a, b:
            yield a, g("where", condition, slope, 0.0)
            yield b, g("where", condition, 0.0, slope)
        case "abs", x:
            above = g("where", g("lt", 0.0, x), slope, 0.0)
            yield x, g("where", g("lt", x, 0.0), g("mul", slope, -1.0), above)
        case "exp", x:
            yield x, times(y)
        case "log", x:
            yield x, times(g("div", 1.0, x))
        case "sqrt", x:
            yield x, times(g("div", 0.5, y))
        case "tanh", x:
            yield x, times(g("mul", g("sub", 1.0, y), g("add", 1.0, y)))
        case "erf", x:
            bell = g("exp", g("mul", g("mul", x, x), -1.0))
            yield x, times(g("mul", bell, 2 / math.sqrt(math.pi)))
