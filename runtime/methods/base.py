from collections.abc import Callable
from typing import Generic

from ...backend_api.primitives import AllPrimitives, Array
from ..dispatch import Dispatcher


class Methods(Generic[Array]):
    """What the public methods need of `GenericBackend`."""

    _p: AllPrimitives
    _dispatcher: Dispatcher
    _call: Callable[..., Array]
    """`Dispatcher.call`, for the ops that give one array."""
