"""Records the ops that a function calls, as a program of bound kernels that can be replayed."""

import copy
import weakref
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

from ..backend_api.checks.options import FIXED_SETTINGS
from .dispatch import Arguments, Bound, Dispatcher, Run
from .stand_ins import (
    StandIn,
    Stateful,
    container_like,
    current_trace,
    leaves,
    mapped,
    peeked,
    real,
    refuse_while_tracing,
)

_FIXED = FIXED_SETTINGS | {"layer"}
"""The options that decide what later ops are given, so that they can't be data."""


class Instruction(NamedTuple):
    """A `Bound`, and the slots of its arguments and its result."""

    build: Callable[..., Any]
    run: Run | None
    inputs: tuple[int, ...]
    output: int
    released: tuple[int, ...] = ()
    """The slots that no later instruction reads, so that their memory is used again."""


class Program:
    """Its first slots take the arguments. It keeps nothing from one call to the next."""

    def __init__(self, slots: list[Any], instructions: list[Instruction], result: int) -> None:
        self.slots, self._result, self._instructions = slots, result, []
        needed = {result}
        for each in reversed(instructions):
            used = {x for x in (*each.inputs, each.output) if slots[x] is None}
            self._instructions.append(each._replace(released=(*used - needed,)))
            needed |= used
        self._instructions.reverse()

    def __call__(self, arguments: list[Any]) -> Any:
        slots = self.slots.copy()
        slots[: len(arguments)] = arguments
        read = slots.__getitem__
        for build, run, inputs, output, released in self._instructions:
            if run is None:
                slots[output] = build(*map(read, inputs))
            else:
                slots[output] = run(build(*map(read, inputs)))
            for slot in released:
                slots[slot] = None
        return slots[self._result]


def _fixed(setting: Any) -> Any:
    """A private copy, since a list or a 0-d array may be edited later."""
    return mapped(lambda x: copy.copy(real(x)), setting)


def _untraced(function: Callable[..., Any], *args: Any) -> Any:
    """A kernel may call other ops, which are no part of the program."""
    token = current_trace.set(None)
    try:
        return function(*args)
    finally:
        current_trace.reset(token)


class Trace:
    """Each op runs as it is recorded, so the first call gives real results, and real shapes."""

    def __init__(self) -> None:
        self._slots: list[Any] = []
        """The constants, and None where each call has a value of its own."""
        self._instructions: list[Instruction] = []
        self._stand_ins: list[weakref.ref[StandIn]] = []
        self._from_arguments: set[int] = set()

    def argument(self, value: Any, kind: type[StandIn] = StandIn) -> StandIn:
        """All the arguments must be entered first, in order."""
        self._from_arguments.add(len(self._slots))
        return self._stand_in(self._new_slot(), value, kind)

    def follows_arguments(self, x: Any) -> bool:
        return isinstance(x, StandIn) and x.slot in self._from_arguments

    def record(
        self, dispatcher: Dispatcher, op: str, arrays: Arguments, settings: Arguments
    ) -> Any:
        if any(isinstance(x, Stateful) for x in arrays):
            refuse_while_tracing("a cache, or a step that isn't its argument")
        arrays = tuple(
            {name: _fixed(y) if name in _FIXED else y for name, y in x.items()}
            if type(x) is dict
            else x
            for x in arrays
        )
        values, settings, used = mapped(peeked, arrays), _fixed(settings), list[Bound]()
        result = _untraced(dispatcher.call, op, values, settings, used)
        return self._wrapped(self._append(used[0], *map(self._slot_of, arrays)), result)

    def derived(self, function: Callable[[Any], Any], x: Any) -> Any:
        """A stand-in for `function(x)`."""
        result = _untraced(function, peeked(x))
        return self._wrapped(self._append(Bound(function), self._slot_of(x)), result)

    def program(self, result: Any) -> Program:
        slot = self._packed(result, lambda x: True)
        return Program(self._slots, self._instructions, slot)

    def end(self) -> None:
        for each in self._stand_ins:
            if (stand_in := each()) is not None:
                stand_in.end()

    def _new_slot(self, constant: Any = None) -> int:
        self._slots.append(constant)
        return len(self._slots) - 1

    def _append(self, bound: Bound, *inputs: int) -> int:
        output = self._new_slot()
        self._instructions.append(Instruction(*bound, inputs, output))
        if not self._from_arguments.isdisjoint(inputs):
            self._from_arguments.add(output)
        return output

    def _stand_in(self, slot: int, value: Any, kind: type[StandIn] = StandIn) -> StandIn:
        stand_in = kind(self, slot, value)
        self._stand_ins.append(weakref.ref(stand_in))
        return stand_in

    def _wrapped(self, slot: int, value: Any) -> Any:
        if not isinstance(value, tuple | list):
            return None if value is None else self._stand_in(slot, value)
        return container_like(value)(
            [
                None if x is None else self._wrapped(self._append(Bound(itemgetter(i)), slot), x)
                for i, x in enumerate(value)
            ]
        )

    def _slot_of(self, x: Any) -> int:
        return self._packed(x, lambda tree: any(isinstance(y, StandIn) for y in leaves(tree)))

    def _packed(self, x: Any, is_built_anew: Callable[[Any], bool]) -> int:
        """The slot of a stand-in, a constant, or a tuple, list or dict of those."""
        if isinstance(x, StandIn):
            x.peek()
            return x.slot
        if not (isinstance(x, tuple | list | dict) and is_built_anew(x)):
            return self._new_slot(mapped(peeked, x))
        if isinstance(x, dict):
            names, entries = (*x,), [*x.values()]
            bound = Bound(lambda *values: dict(zip(names, values, strict=True)))
        else:
            make, entries = container_like(x), [*x]
            bound = Bound(lambda *values: make(values))
        return self._append(bound, *[self._packed(entry, is_built_anew) for entry in entries])
