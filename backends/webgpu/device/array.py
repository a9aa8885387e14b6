"""The backend's array: a view of a buffer on a device."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, NoReturn, Protocol

from numpy.typing import NDArray

from ....backend_api import ArgumentTypeError
from ....backend_api.primitives import Shape
from ..dispatch.layout import Layout
from ..dispatch.pieces import Limits
from ..dispatch.programs import Program
from .memory import Memory


class Owner(Protocol):
    """What an op needs of the device that its arrays are on. `Device` documents these."""

    name: str
    limits: Limits
    storage_buffers: int

    def __hash__(self) -> int: ...

    @property
    def has_teams(self) -> bool: ...

    @property
    def constant(self) -> Callable[[bytes, str], "Array"]: ...

    def empty(self, shape: Shape, dtype: str) -> "Array": ...

    def scratch(self, floats: int) -> "Array": ...

    def upload(self, host: NDArray[Any], dtype: str) -> "Array": ...

    def table(self, host: NDArray[Any]) -> "Table": ...

    def run(self, program: Program, operands: Mapping[str, Any]) -> None: ...


class Array:
    """Its data stays on the device. The backend's ops compute with it, and `to_numpy` reads it."""

    __slots__ = ("__weakref__", "device", "layout", "memory")

    def __init__(self, device: Owner, memory: Memory, layout: Layout) -> None:
        self.device, self.memory, self.layout = device, memory, layout

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def strides(self) -> Shape:
        """In elements."""
        return self.layout.strides

    @property
    def dtype(self) -> str:
        return self.layout.dtype

    def view(self, layout: Layout) -> "Array":
        return Array(self.device, self.memory, layout)

    def __repr__(self) -> str:
        return f"<webgpu array {self.shape} {self.dtype} on {self.device.name}>"

    def __bool__(self) -> NoReturn:
        self.__array__()

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise ArgumentTypeError(
            "a webgpu array stays on its device; read it back with the backend's to_numpy"
        )

    def __deepcopy__(self, memo: Any) -> "Array":
        return self.view(self.layout)  # No op changes an array.

    def __copy__(self) -> "Array":
        return self.view(self.layout)

    def __reduce__(self) -> NoReturn:
        self.__array__()


class Table:
    """Integers from the host. A small table travels with each batch that uses it."""

    __slots__ = ("data", "memory")

    def __init__(self, data: bytes, memory: Memory) -> None:
        self.data = data
        """Empty for a large table, which lies in a buffer of its own."""
        self.memory = memory


layout_of: Callable[[Array], Layout] = attrgetter("layout")
