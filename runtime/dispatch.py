"""Sends a checked call to the first kernel that accepts it, or else to the fallback."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

from ..backend_api.errors import KernelDeclinedError, OutOfMemoryError
from ..backend_api.kernels import FALLBACK, Explanation, Kernel
from ..backend_api.primitives import AllPrimitives
from ..fallback.context import Fallback

logger = logging.getLogger("anyattn")

Result = TypeVar("Result")


@dataclass(frozen=True)
class Dispatcher:
    """Fallbacks are handed this, and run other ops through it so as to gain from their kernels."""

    backend_name: str
    primitives: AllPrimitives
    kernels: Mapping[str, tuple[Kernel, ...]]
    fallbacks: Mapping[str, Fallback]
    strict: bool = False

    def explain(self, op: str, call: Any) -> Explanation:
        declined: dict[str, str] = {}
        for kernel in self.kernels.get(op, ()):
            reason = kernel.declines(call)
            if reason is None:
                return Explanation(kernel.name, declined)
            declined[kernel.name] = reason
        return Explanation(FALLBACK, declined)

    def run(self, op: str, call: Any) -> Any:
        """Run an op that can have kernels."""
        for kernel in self.kernels.get(op, ()):
            if kernel.declines(call) is None:
                return self._execute(op, kernel.name, kernel.run, (call,))
        self._refuse_if_strict(op, call)
        return self._execute(op, FALLBACK, self.fallbacks[op], (self, call))

    def run_within(self, op: str, call: Any, work: Callable[..., Result], *args: Any) -> Result:
        """Run an op whose kernel does only a step of it, as `work(step, call, *args)`.

        The kernel is chosen first, so a refusal comes before `work` has changed anything.
        """
        for kernel in self.kernels.get(op, ()):
            if kernel.declines(call) is None:
                return self._execute(op, kernel.name, work, (kernel.run, call, *args))
        self._refuse_if_strict(op, call)
        return self._execute(op, FALLBACK, work, (partial(self.fallbacks[op], self), call, *args))

    def run_generic(self, op: str, work: Callable[..., Result], *args: Any) -> Result:
        """Run an op that has only its generic code."""
        return self._execute(op, FALLBACK, work, args)

    def _refuse_if_strict(self, op: str, call: Any) -> None:
        if self.strict and (declined := self.explain(op, call).declined):
            reasons = "; ".join(f"{name}: {reason}" for name, reason in declined.items())
            raise KernelDeclinedError(
                f"{self.backend_name} declined this {op} call ({reasons}); "
                "without strict or using() it would still run"
            )

    def _execute(self, op: str, kernel: str, work: Callable[..., Result], args: Any) -> Result:
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("%s.%s runs on %s", self.backend_name, op, kernel)
        try:
            return work(*args)
        except OutOfMemoryError:
            raise
        except MemoryError as error:
            raise OutOfMemoryError(f"{op} ran out of memory: {error}") from error


class Explained(Exception):
    """Carries the choice out of an op at the moment when it would have run."""

    def __init__(self, explanation: Explanation) -> None:
        self.explanation = explanation


class Explainer(Dispatcher):
    """Stops each op after its checks."""

    def run(self, op: str, call: Any) -> NoReturn:
        raise Explained(self.explain(op, call))

    def run_within(self, op: str, call: Any, work: Callable[..., Result], *args: Any) -> NoReturn:
        self.run(op, call)

    def run_generic(self, op: str, work: Callable[..., Result], *args: Any) -> NoReturn:
        raise Explained(Explanation(FALLBACK, {}))
