"""What a cache gives a model in place of K and V, so that attention can read them in place."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Size, Tensor
from torch.utils._pytree import tree_map_only


class Lazy(ABC):
    """Tensors that are made only if a model computes on them."""

    tensors: tuple[Tensor, ...] | None = None
    """Once a model has these, attention reads these too, in case it edits them."""

    @abstractmethod
    def copied(self) -> tuple[Tensor, ...]:
        """The tensors, as transformers would have made them."""

    def shape(self, side: int) -> Size:
        return StandIn(self, side).tensor().shape


class Held(Lazy):
    """One layer's keys and values, as they are after an update."""

    takes_indices = True
    """Whether `attend` takes `key_indices`."""
    is_packed = False
    """Whether they are those of several requests, and so can't be copied."""

    @abstractmethod
    def attend(self, query: Tensor, options: dict[str, Any]) -> Tensor | None:
        """query is `[B, Hq, L, D]`. The result is `[B, Hq, L, Dv]`, or None if it takes copies."""

    def stand_ins(self) -> tuple["StandIn", "StandIn"]:
        return StandIn(self, 0), StandIn(self, 1)


def _of_the_tensor(name: str) -> Callable[..., Any]:
    return lambda stand_in, *args: getattr(stand_in.tensor(), name)(*args)


class StandIn:
    """K, V or a mask. A model that computes on it gets a copy to work on.

    It is no subclass of Tensor, because making one would take a tenth of a short layer's attention.
    """

    __slots__ = "held", "side"

    def __init__(self, held: Lazy, side: int) -> None:
        self.held, self.side = held, side

    def tensor(self) -> Tensor:
        held = self.held
        if held.tensors is None:
            held.tensors = held.copied()
        return held.tensors[self.side]

    @property
    def shape(self) -> Size:
        return self.held.shape(self.side) if self.held.tensors is None else self.tensor().shape

    def __getattr__(self, name: str) -> Any:
        if not hasattr(Tensor, name) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.tensor, (args, kwargs or {}))
        return op(*args, **kwargs)

    __getitem__, __setitem__ = _of_the_tensor("__getitem__"), _of_the_tensor("__setitem__")
    __add__, __radd__ = _of_the_tensor("__add__"), _of_the_tensor("__radd__")
    __sub__, __rsub__ = _of_the_tensor("__sub__"), _of_the_tensor("__rsub__")
    __mul__, __rmul__ = _of_the_tensor("__mul__"), _of_the_tensor("__rmul__")
    __truediv__, __neg__ = _of_the_tensor("__truediv__"), _of_the_tensor("__neg__")
    __and__, __or__ = _of_the_tensor("__and__"), _of_the_tensor("__or__")
    __invert__ = _of_the_tensor("__invert__")
    __matmul__ = _of_the_tensor("__matmul__")


def untouched(key: Any, value: Any) -> Held | None:
    """Where they lie, if they came straight from one update of a cache."""
    if type(key) is type(value) is StandIn and (key.side, value.side) == (0, 1):
        held: Held = key.held  # type: ignore[assignment]  # Only a `Held` has a second side.
        if value.held is held and held.tensors is None:
            return held
    return None


def as_tensor(x: Tensor | StandIn) -> Tensor:
    return x.tensor() if isinstance(x, StandIn) else x
