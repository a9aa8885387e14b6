"""Sends a checked call to the first kernel that accepts it, or else to the fallback."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, NoReturn, TypeVar

from ..backend_api.errors import KernelDeclinedError, OutOfMemoryError
from ..backend_api.kernels import FALLBACK, Explanation, Kernel
from ..backend_api.ops import KERNEL_OPS
from ..backend_api.primitives import AllPrimitives
from ..fallback.context import Fallback

logger = logging.getLogger("anyattn")

Result = TypeVar("Result")

FALLBACKS: dict[str, Fallback] = {
    name: getattr(import_module(f"..fallback.{op.fallback}", __package__), name)
    for name, op in KERNEL_OPS.items()
}


@dataclass(frozen=True)
class Dispatcher:
    """Fallbacks are handed this, and run other ops through it so as to gain from their kernels."""

    backend_name: str
    primitives: AllPrimitives
    kernels: Mapping[str, tuple[Kernel, ...]]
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
                return self.execute(op, kernel.run, (call,), kernel.name)
        return self.execute(op, self._fallback(op, call), (call,))

    def run_within(self, op: str, call: Any, work: Callable[..., Result], *args: Any) -> Result:
        """Run an op whose kernel does only a step of it, as `work(step, call, *args)`.

        The kernel is chosen first, so a refusal comes before `work` has changed anything.
        """
        for kernel in self.kernels.get(op, ()):
            if kernel.declines(call) is None:
                return self.execute(op, work, (kernel.run, call, *args), kernel.name)
        return self.execute(op, work, (self._fallback(op, call), call, *args))

    def execute(
        self, op: str, work: Callable[..., Result], args: tuple[Any, ...], kernel: str = FALLBACK
    ) -> Result:
        """Every op ends here. Those that can't have kernels come here directly."""
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("%s.%s runs on %s", self.backend_name, op, kernel)
        try:
            return work(*args)
        except OutOfMemoryError:
            raise
        except MemoryError as error:
            raise OutOfMemoryError(f"{op} ran out of memory: {error}") from error

    def _fallback(self, op: str, call: Any) -> Callable[[Any], Any]:
        if self.strict and (declined := self.explain(op, call).declined):
            reasons = "; ".join(f"{name}: {reason}" for name, reason in declined.items())
            raise KernelDeclinedError(
                f"{self.backend_name} declined this {op} call ({reasons}); "
                "without strict or using() it would still run"
            )
        return partial(FALLBACKS[op], self)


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

    def execute(
        self, op: str, work: Callable[..., Result], args: tuple[Any, ...], kernel: str = FALLBACK
    ) -> NoReturn:
        raise Explained(Explanation(FALLBACK, {}))
