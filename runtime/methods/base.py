from collections.abc import Callable
from typing import Any, Generic

from ...backend_api.primitives import AllPrimitives, Array
from ..dispatch import Dispatcher


class Ops(Generic[Array]):
    """What the public methods need of `GenericBackend`."""

    _p: AllPrimitives
    _dispatcher: Dispatcher

    def _run(self, op: str, call: Any) -> Array:
        result: Array = self._dispatcher.run(op, call)
        return result

    def _run_generic(self, op: str, work: Callable[..., Array], *args: Any) -> Array:
        return self._dispatcher.run_generic(op, work, *args)
