"""A case: a small seeded program, and how its right result is known."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from .covering import Row
from .inputs import Session
from .narrowing import Family

Program = Callable[[Session], Any]

FLOAT_DTYPES = ("float32", "float16", "bfloat16", "float64")

_STAGE_RULES = {
    "signatures": "A backend has every method of the protocols, with the arguments that they name.",
    "primitives": "A primitive gives NumPy's result, to within rounding, for any shape and layout.",
    "errors": "A bad call changes nothing, and raises the right AnyAttnError, which says why.",
}


@dataclass(frozen=True, eq=False)
class Case:
    """`program` returns arrays and plain values. By default the oracle's run of it is the truth."""

    op: str
    label: str
    program: Program
    stage: str = "ops"
    tier: str = "quick"
    dtypes: tuple[str, ...] = FLOAT_DTYPES
    expected: Any = None
    """Stated values that stand in for the oracle's, broadcast to their shapes."""
    reference: Program | None = None
    """Another program whose result must be the same: the other side of an invariant."""
    relative: bool = False
    """Judge each element against its own size, and not against the largest."""
    raises: tuple[type[Exception], str] | None = None
    """The built-in error wanted, and a word that its message must have."""
    asserts: bool = False
    """The program judges itself with `require`, and the oracle doesn't run it."""
    rule: str = ""
    """The promise that the case tests, as a sentence. A failure quotes it."""
    origin: tuple[Family, Row] | None = None
    """What a generated case was made from, so that it can be narrowed for a kernel."""

    def __str__(self) -> str:
        return f"{self.stage}/{self.op}/{self.label}"

    @property
    def promise(self) -> str:
        """The case's own rule, or else the one that holds for its whole stage."""
        general = f"{self.op} gives the float64 result, to within the rounding of its dtype."
        return self.rule or _STAGE_RULES.get(self.stage, general)

    def but(self, **changes: Any) -> "Case":
        return replace(self, **changes)

    def gives(self, *expected: Any) -> "Case":
        return self.but(expected=expected)

    def refused(self, error: type[Exception], word: str) -> "Case":
        return self.but(stage="errors", dtypes=("float32",), raises=(error, word))


Cases = Callable[[], Iterator[Case]]


def call(op: str, label: str, /, *args: Any, **kwargs: Any) -> Case:
    """A case of one call. Arguments that are an `Input` become arrays."""

    def program(s: Session) -> Any:
        return getattr(s.be, op)(*map(s, args), **{name: s(x) for name, x in kwargs.items()})

    return Case(op, label, program)


def ruled(rule: str) -> Callable[[Cases], Cases]:
    """Gives a rule to each case of a generator that has none of its own."""

    def decorate(generator: Cases) -> Cases:
        return lambda: (case if case.rule else case.but(rule=rule) for case in generator())

    return decorate


def require(condition: object, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)
