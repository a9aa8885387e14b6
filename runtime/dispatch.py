"""The one point that every op passes: it finds the call's bound kernel, or binds one."""

import logging
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, NoReturn, TypeVar

from ..backend_api.checks.results import checked_result
from ..backend_api.errors import ArgumentTypeError, KernelDeclinedError, OutOfMemoryError
from ..backend_api.kernels import FALLBACK, INVARIANT, Explanation, Kernel
from ..backend_api.ops import KERNEL_OPS
from ..backend_api.primitives import AllPrimitives
from ..fallback.context import Fallback
from .signatures import OF_SETTING, UnsignedError, of_operands
from .stand_ins import current_trace, mapped, real

logger = logging.getLogger("anyattn")

Result = TypeVar("Result")
Run = Callable[[Any], Any]
Arguments = tuple[Any, ...]

MAX_SIGNATURES = 1024
"""Contiguous keys that grow bring a new signature with each token, so old ones must go."""

FALLBACKS: dict[str, Fallback] = {
    name: getattr(import_module(f"..fallback.{op.fallback}", __package__), name)
    for name, op in KERNEL_OPS.items()
}


class Bound(NamedTuple):
    """Serves every call of one signature, with no checks but of data. It holds no array."""

    build: Callable[..., Any]
    """From the call's arrays to the kernel's record. Without `run`, it gives the result itself."""
    run: Run | None = None


Binder = Callable[["Dispatcher", str, Arguments, Arguments], Bound]
BINDERS: dict[str, Binder] = {}
"""For each op, what checks its arrays and settings and gives its `Bound`. See `binders.py`."""


def out_of_memory(op: str, error: MemoryError) -> NoReturn:
    if isinstance(error, OutOfMemoryError):
        raise error
    raise OutOfMemoryError(f"{op} ran out of memory: {error}") from error


def _as_invariant(call: Any) -> Any:
    """That field is a record's last. This takes a third of the time of `_replace`."""
    return tuple.__new__(type(call), (*call[:-1], True))


@dataclass(eq=False)
class Dispatcher:
    """Fallbacks are handed this, and run other ops through it so as to gain from their kernels."""

    backend_name: str
    primitives: AllPrimitives
    kernels: Mapping[str, tuple[Kernel, ...]]
    strict: bool = False
    invariant: frozenset[str] | None = None
    """In that view: the ops that may run on generic code."""

    def __post_init__(self) -> None:
        self.bound: dict[Hashable, Bound] = {}
        """By signature."""
        self.bound_to_tables: dict[Hashable, Bound] = {}
        """The latest few whose lengths or positions came as arguments, and not from a step."""
        self._of_operand = of_operands(self.primitives)

    def call(
        self, op: str, arrays: Arguments, settings: Arguments = (), used: list[Bound] | None = None
    ) -> Any:
        """Check and run a public op. A trace learns what ran from `used`."""
        if (trace := current_trace.get()) is not None:
            return trace.record(self, op, arrays, settings)
        signature: tuple[Any, ...] = op, logger.isEnabledFor(logging.DEBUG)
        try:
            try:
                for x in arrays:
                    signature += (self._of_operand[type(x)](x),)
                for x in settings:
                    signature += (OF_SETTING[type(x)](x),)
            except UnsignedError:
                signature = ()
            bound = self.bound.get(signature) or self._bind(signature, op, arrays, settings)
            if used is not None:
                used.append(bound)
            build, run = bound
            return build(*arrays) if run is None else run(build(*arrays))
        except MemoryError as error:
            out_of_memory(op, error)
        except ArgumentTypeError:
            mapped(real, (arrays, settings))  # A stray stand-in has a better message.
            raise

    def _bind(self, signature: Hashable, op: str, arrays: Arguments, settings: Arguments) -> Bound:
        bound = BINDERS[op](self, op, arrays, settings)
        return self.keep(signature, bound) if signature else bound

    def keep(self, signature: Hashable, bound: Bound) -> Bound:
        """A framework's bridge enters signatures of its own here too."""
        if len(self.bound) >= MAX_SIGNATURES:
            self.bound.clear()
        self.bound[signature] = bound
        return bound

    def route(self, op: str, call: Any) -> Run:
        """What runs records that differ from `call` only in their arrays and their seed."""
        candidates = [x for x in self.kernels.get(op, ()) if self._lacks(x, call) is None]
        if self.invariant is None or INVARIANT not in call._fields:
            return self._chosen(op, candidates, call)
        run = self._chosen(op, candidates, _as_invariant(call))
        return lambda call: run(_as_invariant(call))

    def _lacks(self, kernel: Kernel, call: Any) -> str | None:
        if self.invariant is not None and INVARIANT not in kernel.features:
            return "is not invariant"
        if self.invariant is not None and getattr(call, "seed", None) is not None:
            return "has dropout, which follows a token's place in the call"
        return kernel.lacks(call)

    def _chosen(self, op: str, candidates: list[Kernel], call: Any) -> Run:
        while candidates and candidates[0].check is None:
            if not isinstance(run := self._bound_kernel(candidates.pop(0), call), str):
                return run
        return partial(self._ask, op, candidates, {})

    def _bound_kernel(self, kernel: Kernel, call: Any) -> Run | str:
        run = kernel.bound_to(call)
        if isinstance(run, str):
            return run
        if not kernel.trusted:
            run = partial(checked_result, self.primitives, kernel.name, kernel.op, run)
        return self.logged(kernel.op, run, kernel.name)

    def _ask(self, op: str, kernels: list[Kernel], runs: dict[str, Run | str], call: Any) -> Any:
        """Offers one call to kernels of which the first has a `check`, and then falls back."""
        for kernel in kernels:
            if kernel.check is None or kernel.check(call) is None:
                if (run := runs.get(kernel.name)) is None:
                    run = runs[kernel.name] = self._bound_kernel(kernel, call)
                if not isinstance(run, str):
                    return run(call)
        if self.invariant is not None and op not in self.invariant:
            self.refuse_as_variant(op, self._reasons(op, call))
        if self.strict and (reasons := self._reasons(op, call)):
            raise KernelDeclinedError(
                f"{self.backend_name} declined this {op} call ({reasons}); "
                "without strict or using() it would still run"
            )
        return self.logged(op, FALLBACKS[op])(self, call)

    def _reasons(self, op: str, call: Any) -> str:
        return "; ".join(f"{name}: {x}" for name, x in self.explain(op, call).declined.items())

    def refuse_as_variant(self, op: str, reason: str = "") -> NoReturn:
        raise KernelDeclinedError(
            f"{self.backend_name} can't promise the same bits for this {op} call "
            f"({reason or 'it has no invariant kernel'}); outside invariant() it would still run"
        )

    def run(self, op: str, call: Any) -> Any:
        """Run one record of an op that can have kernels."""
        return self.route(op, call)(call)

    def logged(
        self, op: str, work: Callable[..., Result], kernel: str = FALLBACK
    ) -> Callable[..., Result]:
        """Whatever runs an op is passed through this first."""
        if self.invariant is not None and kernel == FALLBACK and op not in self.invariant:
            self.refuse_as_variant(op)
        if not logger.isEnabledFor(logging.DEBUG):
            return work

        def log_and_work(*args: Any) -> Result:
            logger.debug("%s.%s runs on %s", self.backend_name, op, kernel)
            return work(*args)

        return log_and_work

    def execute(self, op: str, work: Callable[..., Result], *args: Any) -> Result:
        """Run an op that has nothing to bind, such as one that edits a cache."""
        try:
            return self.logged(op, work)(*args)
        except MemoryError as error:
            out_of_memory(op, error)

    def foresee(self, op: str, call: Any) -> None:
        """An op that must change something before it has its record tells of one like it."""

    def explain(self, op: str, call: Any) -> Explanation:
        declined: dict[str, str] = {}
        if self.invariant is not None and INVARIANT in call._fields:
            call = _as_invariant(call)
        for kernel in self.kernels.get(op, ()):
            reason = self._lacks(kernel, call) or kernel.declines(call)
            if reason is None:
                return Explanation(kernel.name, declined)
            declined[kernel.name] = reason
        return Explanation(FALLBACK, declined)


class Explained(Exception):
    """Carries the choice out of an op at the moment when it would have run."""

    def __init__(self, explanation: Explanation) -> None:
        self.explanation = explanation


class Explainer(Dispatcher):
    """Stops each op after its checks."""

    def route(self, op: str, call: Any) -> NoReturn:
        raise Explained(self.explain(op, call))

    foresee = route

    def logged(self, op: str, work: Callable[..., Result], kernel: str = FALLBACK) -> NoReturn:
        raise Explained(Explanation(FALLBACK, {}))
