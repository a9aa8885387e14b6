"""What a function sees in place of its arrays while `compile` traces it."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, NoReturn

from ..backend_api.errors import ArgumentError

current_trace: ContextVar[Any] = ContextVar("current_trace", default=None)


class StandIn:
    """Has a shape and a dtype, and can be an op's argument. Any other use would freeze its data."""

    __slots__ = ("__weakref__", "_value", "slot", "trace")

    def __init__(self, trace: Any, slot: int, value: Any) -> None:
        self.trace, self.slot, self._value = trace, slot, value

    def end(self) -> None:
        self.trace = self._value = None

    def peek(self) -> Any:
        """What it stands for in the call that is being traced."""
        if self.trace is None or self.trace is not current_trace.get():
            raise ArgumentError(
                "a stand-in was used outside the trace that made it; "
                "return it from the compiled function, and use that call's result"
            )
        return self._value

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.peek().shape)

    @property
    def dtype(self) -> Any:
        return self.peek().dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return "<stand-in of a compiled function>"

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.peek()
        raise ArgumentError(
            "a compiled function would freeze the data of this stand-in; pass it to the backend's "
            "ops as an array, read only its shape and dtype, or use it outside the function"
        )

    __getattr__ = __getitem__ = __setitem__ = __iter__ = __contains__ = __reduce_ex__ = refuse
    __array__ = __array_ufunc__ = __bool__ = __int__ = __index__ = __float__ = __round__ = refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = refuse
    __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __matmul__ = __divmod__ = refuse
    __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = __rmatmul__ = refuse
    __neg__ = __pos__ = __abs__ = __invert__ = refuse


class Stateful:
    """A cache or a step: an argument whose lengths and pages are data, and change between calls."""

    signature: Hashable


def refuse_while_tracing(what: str) -> None:
    if current_trace.get() is not None:
        raise ArgumentError(
            f"a compiled function can't touch {what}, since a replay wouldn't; "
            "open a cache_step outside the function, and pass the step as an argument"
        )


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of nested tuples, lists and dicts, with `function` applied to all else in them."""
    kind = type(tree)
    if kind is dict:
        return {key: mapped(function, entry) for key, entry in tree.items()}
    if kind is list or issubclass(kind, tuple):
        return container_like(tree)([mapped(function, entry) for entry in tree])
    return function(tree)


def container_like(sequence: Any) -> Callable[[Any], Any]:
    make: Callable[[Any], Any] = getattr(sequence, "_make", type(sequence))
    return make


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def peeked(x: Any) -> Any:
    """For reading a shape or a dtype."""
    return x.peek() if isinstance(x, StandIn) else x


def real(x: Any) -> Any:
    """For reading anything else."""
    return x.refuse() if isinstance(x, StandIn) else x
