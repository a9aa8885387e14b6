"""The program that kernels get in place of a user's mods."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..dtypes import FLOAT32_MAX

Kind = Literal["float", "int", "bool"]

BY_ROW, BY_KEY = 1, 2
BY_PAIR = BY_ROW | BY_KEY
"""The bits of `Step.varies`. A row is one query of one head."""

INPUTS = {"score": BY_PAIR, "b": BY_ROW, "h": BY_ROW, "i": BY_ROW, "j": BY_KEY}
TOO_WIDE = -(2**31)
"""Stands in the packed integers for an entry that int32 can't hold."""


class Step(NamedTuple):
    """One value. Every op gives a result for any operands, and integers wrap around.

    - The `INPUTS`; `number`, which is entry `literal` of the call's numbers; and `constant`.
    - For floats and integers: `add`, `sub`, `mul`, `abs`, `lt`, `le` and `eq`.
    - For floats: `div`, `floor`, `exp`, `log`, `sqrt`, `tanh`, `erf`, and `to_int`, whose operand
      is in range.
    - For integers: `div`, which rounds down and never gets a divisor of 0; `min` and `max`; `shl`
      and `shr`, by 0 to 31; and `to_float`.
    - For integers and bools: `and`, `or` and `xor`.
    - `where(condition, a, b)`, and `guard`, which is the same but has a fault as its condition.
    - `offset(index, size)` counts a negative index from the end, and is 0 where
      `outside(index, size)`. `load(place)` reads the packed floats or the packed integers.

    A fault can only be set where a `guard`'s condition is, or where an `offset` is outside.
    """

    op: str
    kind: Kind
    operands: tuple[int, ...] = ()
    literal: float = 0
    varies: int = 0


@dataclass(frozen=True, eq=False)
class Program:
    """It holds none of the user's numbers or names. Its other fields are indices of `steps`."""

    steps: tuple[Step, ...]
    number_kinds: tuple[Kind, ...]
    score: int
    mask: int | None
    fault: int | None
    """True for a pair that uses an index out of range, a division by zero or the like."""
    shown: int | None
    """`mask`, but true where that has a fault."""
    checked_score: int
    """`score`, but NaN where there is a fault."""
    slope: int
    """The derivative of `score` with respect to the score that came in."""
    partials: tuple[tuple[int, int], ...]
    """For each float that `score` loads: its place, and the derivative with respect to it."""

    @property
    def changes_scores(self) -> bool:
        return self.steps[self.score].op != "score"

    def needed(self, *outputs: int | None) -> list[int]:
        """The steps that these are computed from, in order."""
        wanted = {x for x in outputs if x is not None}
        for index in range(len(self.steps) - 1, -1, -1):
            if index in wanted:
                wanted.update(self.steps[index].operands)
        return sorted(wanted)


class Mods(NamedTuple):
    """A call's mods. A bound kernel's calls share the `program`, and nothing else here."""

    program: Program
    numbers: NDArray[np.float64]
    """Those in the user's functions, and then where each array lies once they are packed."""
    arrays: tuple[Any, ...]
    """`mod_arrays`. `fallback/attention/mod_arrays.py` packs them as `load` reads them."""

    def words(self) -> NDArray[np.int32]:
        """The numbers as int32, or as the bits of float32. Finite ones stay finite."""
        numbers = self.numbers
        is_float = np.array([kind == "float" for kind in self.program.number_kinds], bool)
        floats = np.where(np.isinf(numbers), numbers, numbers.clip(-FLOAT32_MAX, FLOAT32_MAX))
        integers = np.where(is_float, 0, numbers).astype(np.int32)
        return np.where(is_float, floats.astype(np.float32).view(np.int32), integers)
