"""Runs a call's mods on recorded values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..dtypes import FLOATS
from ..errors import ArgumentError, ArgumentTypeError, describe
from ..primitives import Shape
from .lowering import Form, program_of
from .program import Mods
from .values import Recording

MAX_ELEMENTS = 2**28
"""Of all the arrays together."""

Mod = Callable[..., Any]


@dataclass(frozen=True)
class TracedMods:
    """Stands among a call's options for both mods, under the name `score_mod`."""

    form: Form
    layouts: tuple[tuple[Shape, str], ...]
    numbers: tuple[float, ...]

    @property
    def signature(self) -> object:
        return self.form, self.layouts

    def on(self, arrays: Sequence[Any]) -> Mods:
        numbers = np.array([*self.numbers, *_places(self.layouts)], np.float64)
        return Mods(program_of(self.form), numbers, tuple(arrays))


def packed_size(shape: Shape) -> int:
    """An empty array takes room too, so that index 0 is always somewhere to read."""
    return math.prod(max(size, 1) for size in shape)


def _places(layouts: Sequence[tuple[Shape, str]]) -> list[int]:
    """Floats are packed one array after another, and so are all the others."""
    numbers, ends = [], [0, 0]
    for shape, dtype in layouts:
        numbers.append(ends[dtype in FLOATS])
        ends[dtype in FLOATS] += packed_size(shape)
        for axis, size in enumerate(shape):
            numbers += size, packed_size(shape[axis + 1 :])
    if sum(ends) > MAX_ELEMENTS:
        raise ArgumentError(
            f"the mods' arrays have {sum(ends)} entries; at most {MAX_ELEMENTS} fit"
        )
    return numbers


def _result(recording: Recording, name: str, mod: Mod, arguments: Sequence[Any]) -> Any:
    if not callable(mod):
        raise ArgumentTypeError(f"{name} is {describe(mod)}; it must be a function")
    try:
        result = mod(*arguments)
    except (TypeError, IndexError) as error:
        if isinstance(error, ArgumentTypeError):
            raise
        inputs = "score, b, h, i, j" if name == "score_mod" else "b, h, i, j"
        raise ArgumentTypeError(
            f"{name} can't be traced ({error}); it must take ({inputs}, *mod_arrays), use only "
            "operators and anyattn.mods, and index only what is in mod_arrays"
        ) from error
    if result is None:
        raise ArgumentTypeError(f"{name} returned None; it must return its result")
    return recording.lifted(result)


def traced(
    recording: Recording, score_mod: Mod | None, mask_mod: Mod | None, arrays: Sequence[Any]
) -> TracedMods:
    """`arrays` are what the `recording` has made of `mod_arrays`."""
    arguments = [*(recording.enter("int", name) for name in "bhij"), *arrays]
    score = mask = None
    if score_mod is not None:
        given = recording.enter("float", "score")
        result = _result(recording, "score_mod", score_mod, [given, *arguments])
        score = recording.converted(result, "float").index
    if mask_mod is not None:
        result = _result(recording, "mask_mod", mask_mod, arguments)
        if result.kind != "bool":
            raise ArgumentTypeError(f"mask_mod gives a {result.kind}; end it with a comparison")
        mask = result.index
    layouts = tuple(recording.layouts)
    ranks = tuple((dtype, len(shape)) for shape, dtype in layouts)
    form = Form(tuple(recording.entries), tuple(recording.number_kinds), ranks, score, mask)
    return TracedMods(form, layouts, tuple(recording.numbers))
