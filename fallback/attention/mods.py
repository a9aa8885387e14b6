"""Runs a call's mods on the host, a tile at a time.

The primitives have no integer division, bit operations or scattered sums, so the mods' arrays and
each tile's scores are read back.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import AttentionCall, Keys, indices_of
from ...backend_api.dtypes import working_dtype
from ...backend_api.errors import OutOfRangeError
from ...backend_api.mods.program import INPUTS
from ...backend_api.primitives import AllPrimitives
from ..expr import Expr
from .mod_arrays import packed_floats, packed_integers
from .tiling import Block

Host = NDArray[Any]


def _outside(index: Host, size: Host) -> Host:
    return (index < -size) | (index >= size)


_OPS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "abs": np.abs,
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "min": np.minimum, "max": np.maximum,
    "floor": np.floor, "exp": np.exp, "log": np.log, "sqrt": np.sqrt, "tanh": np.tanh,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "shl": np.left_shift, "shr": np.right_shift, "where": np.where, "guard": np.where,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else a // b,
    "erf": np.vectorize(math.erf, [float]),
    "to_int": np.trunc,
    "to_float": np.asarray,
    "outside": _outside,
    "offset": lambda index, size: np.where(_outside(index, size), 0, index + size * (index < 0)),
}  # fmt: skip


class HostMods:
    """For one call."""

    def __init__(self, p: AllPrimitives, call: AttentionCall) -> None:
        assert call.mods is not None
        self.p, self.program, self.arrays = p, call.mods.program, call.mods.arrays
        self._dtype = working_dtype(call.dtype, p.dtype_of(call.k))
        self._dtypes = {"float": self._dtype, "int": "int32", "bool": "bool"}
        largest, numbers = np.finfo(self._dtype).max, call.mods.numbers
        self._numbers = np.where(np.isinf(numbers), numbers, numbers.clip(-largest, largest))
        self._packed = {
            "float": self.on_host(None),
            "int": p.to_numpy(packed_integers(p, self.arrays)),
        }
        self.sums = np.zeros(0)
        """The gradient of the packed floats, once a tile has added to it."""

    def on_host(self, tangents: tuple[Any, ...] | None) -> Host:
        """The packed floats, or their `tangents`."""
        return self.p.to_numpy(packed_floats(self.p, self.arrays, self._dtype, tangents))

    def start_sums(self) -> None:
        self.sums = np.zeros(len(self._packed["float"]))

    @np.errstate(all="ignore")
    def evaluate(self, known: dict[Any, Host], *outputs: int | None) -> None:
        """`known` has the inputs by name, and gains each step that the `outputs` need by index."""
        for index in self.program.needed(*outputs):
            if index in known:
                continue
            op, kind, operands, literal, _ = self.program.steps[index]
            value: Any
            if op in INPUTS:
                value = known[op]
            elif op in ("number", "constant"):
                value = self._numbers[int(literal)] if op == "number" else literal
            elif op == "load":
                value = self._packed[kind][known[operands[0]]]
            else:
                value = _OPS[op](*(known[x] for x in operands))
            known[index] = np.asarray(value).astype(self._dtypes[kind], copy=False)

    def shown_tiles(self, block: Block) -> Block:
        """The block, with these mods, and without the tiles that the mask empties."""
        tiles = [x for x in block.key_tiles if ModdedTile(self, block, x).shown().any()]
        return block._replace(key_tiles=tiles, mods=self)


class ModdedTile:
    """Its values broadcast to `[sequences, heads, queries, keys]`."""

    def __init__(self, mods: HostMods, block: Block, keys: Keys) -> None:
        self._mods, self._program = mods, mods.program
        b, first_i, first_j = block.plan.mod_lines[block.sequences].T[:, :, None, None, None]
        own = indices_of(keys)
        self._known: dict[Any, Host] = {
            "b": b,
            "h": indices_of(block.q_heads)[:, None, None],
            "i": first_i + indices_of(block.queries)[:, None],
            "j": first_j + (own if block.key_positions is None else block.key_positions[own]),
        }

    def _value(self, step: int) -> Host:
        self._mods.evaluate(self._known, step)
        return self._known[step]

    def shown(self) -> Host:
        return np.array(True) if self._program.shown is None else self._value(self._program.shown)

    def scores(self, given: Expr) -> Expr:
        """`given` has -inf for each key that something else hides."""
        self._known["score"] = scores = given.p.to_numpy(given.data)
        self._visible = (scores != -np.inf) & self.shown()
        if self._program.fault is not None:
            self._refuse(self._value(self._program.fault) & self._visible)
        scores = np.where(self._visible, self._value(self._program.score), -np.inf)
        self._visible = scores != -np.inf
        return given.wrap(given.p.from_numpy(scores))

    def _refuse(self, faults: Host) -> None:
        if faults.any():
            at = np.unravel_index(faults.argmax(), faults.shape)
            pair = (f"{x} = {np.broadcast_to(self._known[x], faults.shape)[at]}" for x in "bhij")
            raise OutOfRangeError(
                f"at {', '.join(pair)}, a mod uses an index outside its array, an integer division "
                "by zero, a negative shift or exponent, or a value that int32 can't hold"
            )

    @np.errstate(all="ignore")
    def _times(self, x: Host, step: int) -> Host:
        return np.where(self._visible, x * self._value(step), 0)

    def pulled(self, d_scores: Expr) -> Expr:
        """The gradient of the scores that came in. It adds to the mods' `sums`, if started."""
        given, sums = d_scores.p.to_numpy(d_scores.data), self._mods.sums
        for place, factor in self._program.partials if len(sums) else ():
            places = np.broadcast_to(self._value(place), given.shape)
            np.add.at(sums, places.ravel(), self._times(given, factor).ravel().astype(float))
        return d_scores.wrap(d_scores.p.from_numpy(self._times(given, self._program.slope)))

    @np.errstate(all="ignore")
    def pushed(self, tangents: Expr, d_floats: Host | None) -> Expr:
        """The tangent of the scores that go out."""
        result = self._times(tangents.p.to_numpy(tangents.data), self._program.slope)
        for place, factor in () if d_floats is None else self._program.partials:
            result += self._times(d_floats[self._value(place)], factor)  # type: ignore[index]
        return tangents.wrap(tangents.p.from_numpy(result))
