from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray

from ..primitives import Array, Shape

Axes = int | Sequence[int] | None


@runtime_checkable
class TensorOps(Protocol[Array]):
    """Layout, arithmetic and reductions.

    Arrays of one call share a dtype and broadcast as in NumPy. Axes may be negative.
    """

    def asarray(self, x: Any, dtype: object = None) -> Array:
        """Bring in a NumPy, DLPack or buffer object or Python values, with no copy if possible.

        Python floats become float32. Integers of a dtype that the backend lacks become int32 if
        no value changes; any other dtype that it lacks is refused unless `dtype` is given.
        """

    def from_numpy(self, x: NDArray[Any]) -> Array: ...

    def to_numpy(self, x: Array) -> NDArray[Any]:
        """On the host, with no copy if it is there already."""

    def dtype_of(self, x: Array) -> str: ...

    def shape(self, x: Array) -> Shape: ...

    def numel(self, x: Array) -> int: ...

    def strides(self, x: Array) -> Shape:
        """In elements."""

    def is_contiguous(self, x: Array) -> bool: ...

    def contiguous(self, x: Array) -> Array: ...

    def cast(self, x: Array, dtype: object) -> Array: ...

    def synchronize(self, x: Array) -> None:
        """Wait for `x`. Call this before handing an array to another thread."""

    def full(
        self, shape: int | Sequence[int], value: float, dtype: object = "float32"
    ) -> Array: ...

    def arange(self, start: int, stop: int | None = None, step: int = 1) -> Array:
        """Python's `range`, in int32."""

    def reshape(self, x: Array, shape: int | Sequence[int]) -> Array:
        """One size may be -1."""

    def permute(self, x: Array, axes: Sequence[int]) -> Array: ...

    def transpose(self, x: Array, axis0: int = -2, axis1: int = -1) -> Array:
        """Swap two axes."""

    def expand(self, x: Array, shape: Sequence[int]) -> Array:
        """Broadcast to `shape`; -1 keeps a size."""

    def slice(
        self, x: Array, axis: int, start: int | None = None, stop: int | None = None, step: int = 1
    ) -> Array:
        """Python's `start:stop:step` along one axis, with a positive step."""

    def concat(self, arrays: Sequence[Array], axis: int = 0) -> Array: ...

    def take(self, x: Array, indices: Any, axis: int = 0) -> Array:
        """The shape of `indices`, each from 0 to size - 1, replaces `axis`."""

    def add(self, a: Array | float, b: Array | float) -> Array: ...

    def sub(self, a: Array | float, b: Array | float) -> Array: ...

    def mul(self, a: Array | float, b: Array | float) -> Array: ...

    def div(self, a: Array | float, b: Array | float) -> Array: ...

    def maximum(self, a: Array | float, b: Array | float) -> Array: ...

    def less(self, a: Array | float, b: Array | float) -> Array: ...

    def equal(self, a: Array | float, b: Array | float) -> Array: ...

    def where(self, condition: Array, a: Array | float, b: Array | float) -> Array: ...

    def mask_fill(self, x: Array, mask: Array, value: float) -> Array:
        """`value` where `mask` is True."""

    def clamp(self, x: Array, min: float | None = None, max: float | None = None) -> Array: ...

    def exp(self, x: Array) -> Array: ...

    def expm1(self, x: Array) -> Array: ...

    def log(self, x: Array) -> Array: ...

    def log1p(self, x: Array) -> Array: ...

    def sqrt(self, x: Array) -> Array: ...

    def tanh(self, x: Array) -> Array: ...

    def sin(self, x: Array) -> Array: ...

    def cos(self, x: Array) -> Array: ...

    def erfc(self, x: Array) -> Array: ...

    def sum(self, x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
        """Integers and bools are summed in int64, or in int32 on a backend without it."""

    def mean(self, x: Array, axis: Axes = None, keepdims: bool = False) -> Array: ...

    def max(self, x: Array, axis: Axes = None, keepdims: bool = False) -> Array: ...

    def argmax(self, x: Array, axis: int | None = None, keepdims: bool = False) -> Array:
        """The first largest entry, as int32. NaN counts as largest."""

    def topk(self, x: Array, k: int, axis: int = -1) -> tuple[Array, Array]:
        """Values, largest first, and their int32 indices. Of equals the earlier comes first."""

    def matmul(self, a: Array, b: Array) -> Array:
        """`[..., M, K] @ [..., K, N]`; either side may be a vector."""

    def bmm(self, a: Array, b: Array) -> Array:
        """`[N, M, K]` and `[N, K, P]` give `[N, M, P]`."""

    def bmm_nt(self, a: Array, b: Array) -> Array:
        """`[N, M, K]` and `[N, P, K]` give `[N, M, P]`."""

    def bmm_tn(self, a: Array, b: Array) -> Array:
        """`[N, K, M]` and `[N, K, P]` give `[N, M, P]`."""
