from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ...backend_api.ops import KERNEL_OPS
from ...backend_api.primitives import AllPrimitives, Array
from ..dispatch import Dispatcher

Result = TypeVar("Result")
Work = Callable[..., Any]
"""What the check of an op that can't have kernels returns: a function of the op's arrays."""


class Methods(Generic[Array]):
    """What the public methods need of `GenericBackend`."""

    _p: AllPrimitives
    _dispatcher: Dispatcher
    _checked: Callable[..., Callable[..., Any]]

    def _record(self, op: str, arrays: tuple[Any, ...], settings: tuple[Any, ...] = ()) -> Any:
        """Check a call of an op that can have kernels."""
        return self._checked(KERNEL_OPS[op].check, arrays, settings)(*arrays)

    def _call(self, op: str, arrays: tuple[Any, ...], settings: tuple[Any, ...] = ()) -> Array:
        """Check and run an op that can have kernels, and that gives one array."""
        build = self._checked(KERNEL_OPS[op].check, arrays, settings)
        result: Array = self._dispatcher.run(op, build(*arrays))
        return result

    def _call_generic(
        self, op: str, check: Callable[..., Work], arrays: tuple[Any, ...], settings: Any = ()
    ) -> Array:
        """Check and run an op that can't have kernels."""
        result: Array = self._dispatcher.execute(op, self._checked(check, arrays, settings), arrays)
        return result

    def _run_generic(self, op: str, work: Callable[..., Array], *args: Any) -> Array:
        """Run an op that can't have kernels, and that its method has checked."""
        return self._dispatcher.execute(op, work, args)

    def _run_other(self, op: str, work: Callable[..., Result], *args: Any) -> Result:
        """The same, for an op whose result is no array."""
        return self._dispatcher.execute(op, work, args)
