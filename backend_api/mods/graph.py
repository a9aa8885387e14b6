"""Builds a program's steps, each only once."""

from .program import INPUTS, Kind, Step

_KINDS: dict[str, Kind] = {
    "lt": "bool", "le": "bool", "eq": "bool", "outside": "bool",
    "to_int": "int", "to_float": "float",
}  # fmt: skip


class Graph:
    """A value is the index of its step. A float in place of an operand is a constant."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._indices: dict[tuple[object, ...], int] = {}

    def enter(self, step: Step) -> int:
        key = *step, str(step.literal)
        if key not in self._indices:
            self._indices[key] = len(self.steps)
            self.steps.append(step)
        return self._indices[key]

    def input(self, name: str) -> int:
        return self.enter(Step(name, "float" if name == "score" else "int", varies=INPUTS[name]))

    def constant(self, value: float, kind: Kind) -> int:
        return self.enter(Step("constant", kind, literal=float(value)))

    def kind(self, x: int) -> Kind:
        return self.steps[x].kind

    def __call__(self, op: str, *operands: float, kind: Kind | None = None) -> int:
        """Constants take the kind of the other operands, which is by default the result's too."""
        alike = operands[1:] if op in ("where", "guard") else operands
        own = next((self.kind(x) for x in alike if isinstance(x, int)), kind or "float")
        values = tuple(x if isinstance(x, int) else self.constant(x, own) for x in operands)
        varies = 0
        for x in values:
            varies |= self.steps[x].varies
        return self.enter(Step(op, kind or _KINDS.get(op, own), values, varies=varies))

    def negated(self, x: int) -> int:
        return self("xor", x, 1.0)

    def either(self, *flags: int | None) -> int | None:
        """None stands for false. Flags that vary least are joined first."""
        given = sorted({x for x in flags if x is not None}, key=lambda x: (self.steps[x].varies, x))
        result = given[0] if given else None
        for x in given[1:]:
            result = self("or", result, x)  # type: ignore[arg-type]
        return result

    def both(self, flag: int | None, condition: int) -> int | None:
        return None if flag is None else self("and", flag, condition)
