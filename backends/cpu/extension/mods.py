"""Writes a mods' program as the code that `simd/attention/mod_machine.h` interprets."""

import functools
from typing import Any

import numpy as np

from ....backend_api.mods.program import BY_PAIR, INPUTS, Mods, Program, Step
from ....fallback.attention.mod_arrays import packed_floats, packed_integers
from ....fallback.defaults import completed
from ..primitives import NumpyPrimitives

_ON_FLOATS = "add sub mul div abs lt le eq floor exp log sqrt tanh erf to_int load"
_OTHERS = "add sub mul div abs lt le eq min max shl shr to_float load and or xor where guard"
OPCODES = [
    *("constant", "number"),
    *(f"float {op}" for op in _ON_FLOATS.split()),
    *(*_OTHERS.split(), "offset", "outside", "output"),
]
"""In the order of `ModOp`."""
_INPUT_REGISTERS = {"b": 0, "h": 1, "i": 2, "j": 0, "score": 0}
_INPUT_COUNTS = 0, 3, 1, 1

PRIMITIVES = completed(NumpyPrimitives())


def _bits(step: Step) -> int:
    if step.kind == "float":
        return int(np.float32(step.literal).view(np.int32))
    return int(step.literal if step.kind == "int" else -step.literal)


class _Writer:
    """A register is its index times 4, plus its bank, which is its step's `varies`."""

    def __init__(self, program: Program) -> None:
        self.program, self.code, self.stops = program, list[list[int]](), list[int]()
        self.counts = [*_INPUT_COUNTS]
        self.registers = {
            index: 4 * _INPUT_REGISTERS[step.op] + step.varies
            for index, step in enumerate(program.steps)
            if step.op in INPUTS
        }

    def place(self, steps: list[int]) -> None:
        """Gives each step that doesn't vary by pair a register of its own."""
        for index in steps:
            if index not in self.registers and (bank := self.program.steps[index].varies) < BY_PAIR:
                self.registers[index] = 4 * self.counts[bank] + bank
                self.counts[bank] += 1

    def write(self, index: int) -> None:
        step, steps = self.program.steps[index], self.program.steps
        operands, op = [self.registers[x] for x in step.operands], step.op
        if op in ("constant", "number"):
            operands = [_bits(step) if op == "constant" else int(step.literal)]
        elif (step.kind if op == "load" else steps[step.operands[0]].kind) == "float":
            op = f"float {op}"
        self.code.append([OPCODES.index(op), self.registers[index], *operands, 0, 0][:5])

    def write_for_pairs(self, outputs: list[int]) -> None:
        """A register is used again once its value is dead, so that few fill the cache."""
        steps = self.program.steps
        own = [x for x in self.program.needed(*outputs) if steps[x].varies == BY_PAIR]
        own = [x for x in own if steps[x].op not in INPUTS]
        last_uses = {x: user for user in own for x in steps[user].operands if x not in outputs}
        live: set[int] = set()
        for index in own:
            live -= {x for x in steps[index].operands if last_uses.get(x) == index}
            taken = {self.registers[x] // 4 for x in live}
            free = min(set(range(1, len(taken) + 2)) - taken)
            self.registers[index] = 4 * free + BY_PAIR
            self.counts[BY_PAIR] = max(self.counts[BY_PAIR], free + 1)
            live.add(index)
            self.write(index)
        self.code += [[OPCODES.index("output"), 0, self.registers[x], 0, 0] for x in outputs]
        self.stops.append(len(self.code))


@functools.lru_cache(maxsize=256)
def code_of(program: Program) -> dict[str, Any]:
    """The extension's arguments that only the program decides."""
    masks = [[] if x is None else [x] for x in (program.mask, program.shown)]
    slopes = [program.slope, *(x for pair in program.partials for x in pair)]
    stages = *masks, [program.score], [program.checked_score], slopes
    outputs, steps, writer = [x for each in stages for x in each], program.steps, _Writer(program)
    needed = program.needed(*outputs)
    by_pairs = [x for user in needed if steps[user].varies == BY_PAIR for x in steps[user].operands]
    writer.place([x for x in needed if not steps[x].varies] + by_pairs + outputs)
    shared = writer.counts.copy()
    writer.place(needed)
    for bank in range(BY_PAIR):
        for index in needed:
            if steps[index].varies == bank and steps[index].op not in INPUTS:
                writer.write(index)
        writer.stops.append(len(writer.code))
    for each in stages:
        writer.write_for_pairs(each)
    sizes = np.array([*writer.stops, *writer.counts, *shared], np.int32)
    return {"mod_steps": np.array(writer.code, np.int32), "mod_sizes": sizes[:, None]}


def operands_of(mods: Mods) -> dict[str, Any]:
    return {
        "mod_numbers": mods.words()[:, None],
        "mod_floats": packed_floats(PRIMITIVES, mods.arrays, "float32"),
        "mod_integers": packed_integers(PRIMITIVES, mods.arrays),
    }
