"""`be.compile`: a function is traced once for each signature, and replayed after that."""

import itertools
import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial, update_wrapper
from operator import attrgetter
from typing import Any

import numpy as np

from ..backend_api.checks.values import describe
from ..backend_api.dtypes import numpy_dtype
from ..backend_api.errors import ArgumentError, ArgumentTypeError
from ..backend_api.primitives import AllPrimitives
from .cache.pool import Pool
from .cache.step import Step
from .cache.step_ops import StepMethods
from .dispatch import out_of_memory
from .stand_ins import StandIn, Stateful, current_trace, leaves, mapped, peeked, real
from .tracing import Program, Trace

MAX_PROGRAMS = 32
MAX_OWN_BYTES = 2**28
"""Of the arrays that only one of the older programs holds, such as a mask made while tracing."""

_CONSTANTS = type(None), bool, int, float, str, np.number, np.bool_


class _StepStandIn(StandIn, StepMethods):
    __slots__ = ()

    @property
    def positions(self) -> Any:
        return self._attribute("positions")

    @property
    def cu_seqlens(self) -> Any:
        return self._attribute("cu_seqlens")

    def _attribute(self, name: str) -> Any:
        self.peek()
        return self.trace.derived(attrgetter(name), self)

    @property
    def dispatcher(self) -> Any:  # type: ignore[override]
        return self.peek().dispatcher

    def attention(self, q: Any, k: Any = None, v: Any = None, **options: Any) -> Any:
        for name in ("mask", "bias"):
            if options.get(name) is not None:
                raise ArgumentError(
                    f"a compiled function can't give a step a {name}, whose shape follows the "
                    "cache's length; use key_range or a window, or leave the function uncompiled"
                )
        return super().attention(q, k, v, **options)


@dataclass
class _Kept:
    program: Program
    sizes: dict[int, int]
    """The bytes of each of its constants, by id."""
    last_used: int


class Compiled:
    def __init__(self, backend: Any, p: AllPrimitives, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())
        self._backend, self._p, self._function = backend, p, function
        self._programs: dict[Hashable, _Kept] = {}
        self._clock, self._lock = itertools.count(), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._backend.compile, (self._function,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_trace.get() is not None:  # Its ops become part of the outer program.
            return self._function(*args, **kwargs)
        arguments: list[Any] = []
        signature = self._signature((args, kwargs), arguments)
        if (kept := self._programs.get(signature)) is None:
            program, result = self._traced(args, kwargs)
            self._keep(signature, program)
            return result
        kept.last_used = next(self._clock)
        pools = {x.pool for x in arguments if type(x) is Step and not x.pool.is_in_host_memory}
        try:
            return self._replay(kept.program, arguments, sorted(pools, key=id))
        except MemoryError as error:
            out_of_memory("a compiled function", error)

    def _replay(self, program: Program, arguments: list[Any], pools: list[Pool]) -> Any:
        """A device may put off a replay's work until its end, so its pools stay locked."""
        if pools:
            with pools[0].lock:
                return self._replay(program, arguments, pools[1:])
        with self._p.replaying():
            return program(arguments)

    def _is_array(self, x: Any) -> bool:
        return self._p.owns(x) or (isinstance(x, np.ndarray) and x.dtype.kind in "iu")

    def _signature(self, x: Any, arguments: list[Any]) -> Any:
        """Also appends each array and step in `x` to `arguments`."""
        kind = type(x)
        if kind is dict:
            return self._signature([*x.items()], arguments), kind
        if kind is list or issubclass(kind, tuple):
            return kind, *[self._signature(entry, arguments) for entry in x]
        if isinstance(x, _CONSTANTS):
            return kind, float(x).hex() if isinstance(x, float | np.floating) else x
        arguments.append(real(x))
        if kind is Step:
            return x.signature, x.dispatcher
        if self._p.owns(x):
            return kind, self._p.array_signature(x)
        if self._is_array(x):
            return kind, x.shape, x.dtype
        if isinstance(x, Stateful):
            raise ArgumentError("a compiled function can't take a cache; give it a cache_step")
        raise ArgumentTypeError(
            f"an argument is {describe(x)}; a compiled function takes the backend's arrays, NumPy "
            "integer arrays, steps, None, numbers and strings, also in tuples, lists and dicts"
        )

    def _traced(self, args: Any, kwargs: Any) -> tuple[Program, Any]:
        trace = Trace()

        def stand_in(x: Any) -> Any:
            if isinstance(x, _CONSTANTS):
                return x
            return trace.argument(x, _StepStandIn if type(x) is Step else StandIn)

        args, kwargs = mapped(stand_in, (args, kwargs))
        given, token = leaves((args, kwargs)), current_trace.set(trace)
        try:
            result = self._function(*args, **kwargs)
            if [*map(id, given)] != [*map(id, leaves((args, kwargs)))]:
                raise ArgumentError(
                    "the function changed a list or dict that it was given, which its caller "
                    "wouldn't see once it is compiled; return those values instead"
                )
            result = mapped(partial(self._for_the_caller, trace), result)
            return trace.program(result), mapped(peeked, result)
        finally:
            current_trace.reset(token)
            trace.end()

    def _for_the_caller(self, trace: Trace, x: Any) -> Any:
        """A result that no argument leads to may be a view of a constant, so it is copied."""
        if isinstance(x, _CONSTANTS):
            return x
        if not self._is_array(peeked(x)):
            raise ArgumentTypeError(
                f"the function returned {describe(peeked(x))}; a compiled function returns arrays, "
                "also in tuples, lists and dicts"
            )
        return x if trace.follows_arguments(x) else trace.derived(partial(_copy, self._p), x)

    def _keep(self, signature: Hashable, program: Program) -> None:
        sizes = {id(x): _bytes_of(self._p, x) for x in leaves(program.slots)}
        with self._lock:
            self._programs.pop(signature, None)
            older = sorted(self._programs, key=lambda x: self._programs[x].last_used)
            self._programs[signature] = _Kept(program, sizes, next(self._clock))
            while len(older) >= MAX_PROGRAMS or self._own_bytes(older) > MAX_OWN_BYTES:
                del self._programs[older.pop(0)]

    def _own_bytes(self, signatures: list[Hashable]) -> int:
        """Weights are in several programs, and don't count."""
        holders = Counter(key for kept in self._programs.values() for key in kept.sizes)
        each = (self._programs[signature].sizes.items() for signature in signatures)
        return sum(size for sizes in each for key, size in sizes if holders[key] == 1)


def _bytes_of(p: AllPrimitives, x: Any) -> int:
    if p.owns(x):
        return math.prod(p.shape(x)) * numpy_dtype(p.dtype_of(x)).itemsize
    return x.nbytes if isinstance(x, np.ndarray) else 0


def _copy(p: AllPrimitives, x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return x.copy()
    count = math.prod(p.shape(x))
    return p.reshape(p.take(p.reshape(x, (count,)), p.arange(count), 0), p.shape(x))
