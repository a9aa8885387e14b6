"""What a fallback is given beside its call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from ..backend_api.kernels import Kernel
from ..backend_api.primitives import AllPrimitives


class Context(Protocol):
    """A fallback runs other ops through this, so that it gains from their kernels."""

    @property
    def primitives(self) -> AllPrimitives: ...

    @property
    def kernels(self) -> Mapping[str, Sequence[Kernel]]:
        """Each op's kernels."""

    def run(self, op: str, call: Any) -> Any: ...


Fallback = Callable[[Context, Any], Any]
