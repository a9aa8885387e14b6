"""Writes a program's steps in a GPU's language. Only our own text and constants go in."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from .program import INPUTS, Kind, Program

OPERATORS = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}",
    "lt": "{0} < {1}", "le": "{0} <= {1}", "eq": "{0} == {1}",
    "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}",
    "shl": "{0} << {1}", "shr": "{0} >> {1}",
}  # fmt: skip


class Dialect(NamedTuple):
    statement: str
    """With the fields `name`, `kind` and `value`."""
    ops: Mapping[str, str]
    """By an op's name, or by a kind and the name, as in "int div". That is the kind of the result
    for `number` and `load`, and otherwise of the last operand.
    """
    constant: Callable[[float, Kind], str]


def name_of(step: int) -> str:
    return f"v{step}"


def statements(program: Program, dialect: Dialect, *outputs: int | None) -> Iterator[str]:
    """They read the `INPUTS` by name, or as `ops` says, and name each output by `name_of`."""
    for index in program.needed(*outputs):
        op, kind, operands, literal, _ = program.steps[index]
        if op in INPUTS:
            value = dialect.ops.get(op, op)
        elif op == "constant":
            value = dialect.constant(literal, kind)
        else:
            op = "where" if op == "guard" else op
            own = kind if op in ("number", "load") else program.steps[operands[-1]].kind
            template = dialect.ops.get(f"{own} {op}") or dialect.ops[op]
            value = template.format(*(map(name_of, operands) if operands else [int(literal)]))
        yield dialect.statement.format(name=name_of(index), kind=kind, value=value)
