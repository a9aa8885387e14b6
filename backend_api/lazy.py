from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class cached_property(Generic[Value]):
    """As in `functools`, but without the lock that all instances share there in Python 3.11.

    A child that is forked while another thread holds that lock would wait for it for ever.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            raise AttributeError(f"{self._compute.__name__} belongs to instances")
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value
