"""What a backend must write, and what it may. Arguments arrive here already checked."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

Array = TypeVar("Array")
Shape = tuple[int, ...]


class Primitives(Protocol[Array]):
    """The ops from which `GenericBackend` builds all others.

    Axes are never negative. Operands of one call share a dtype and broadcast as in NumPy. Any
    array may be 0-d or empty, and a result may be a view. Only `put` may change an argument.
    """

    @property
    def array_type(self) -> type[Array]:
        """The class of this backend's arrays."""

    @property
    def dtypes(self) -> Collection[str]:
        """Names of the dtypes held: at least float32, int32, bool and (storage only) uint8."""

    def from_numpy(self, x: NDArray[Any]) -> Array:
        """Take in a host array, which may be strided or read-only."""

    def to_numpy(self, x: Array) -> NDArray[Any]:
        """Read back; bfloat16 comes as `ml_dtypes.bfloat16`."""

    def dtype_of(self, x: Array) -> str: ...

    def shape(self, x: Array) -> Shape: ...

    def cast(self, x: Array, dtype: str) -> Array:
        """Round to nearest even into floats, and toward zero into integers, uint8 among them."""

    def synchronize(self, x: Array) -> None:
        """Return once `x` is computed and another thread may use it."""

    def full(self, shape: Shape, value: float, dtype: str) -> Array: ...

    def arange(self, count: int) -> Array:
        """0 to `count` - 1, in int32."""

    def reshape(self, x: Array, shape: Shape) -> Array:
        """Row-major; `shape` holds no -1."""

    def permute(self, x: Array, axes: Shape) -> Array: ...

    def slice(self, x: Array, axis: int, start: int, stop: int, step: int) -> Array:
        """`0 <= start <= stop <= size` and `step >= 1`."""

    def concat(self, arrays: Sequence[Array], axis: int) -> Array: ...

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        """A copy of the entries at `indices` (1-d int32, in range) along `axis`."""

    def put(self, destination: Array, indices: Array, values: Array, axis: int) -> Array:
        """The inverse of `take`, for distinct indices.

        Consumes `destination` and returns the array to use from then on, so it may work in place.
        """

    def add(self, a: Array, b: Array) -> Array: ...

    def sub(self, a: Array, b: Array) -> Array: ...

    def mul(self, a: Array, b: Array) -> Array: ...

    def div(self, a: Array, b: Array) -> Array:
        """Floats only."""

    def maximum(self, a: Array, b: Array) -> Array:
        """NaN if either is."""

    def less(self, a: Array, b: Array) -> Array: ...

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        """A selection: NaN on the side not chosen leaves no trace."""

    def exp(self, x: Array) -> Array: ...

    def log(self, x: Array) -> Array: ...

    def sqrt(self, x: Array) -> Array: ...

    def tanh(self, x: Array) -> Array: ...

    def sin(self, x: Array) -> Array: ...

    def cos(self, x: Array) -> Array: ...

    def sum(self, x: Array, axis: int) -> Array:
        """Keeps the axis, at size 1. Never given half precision."""

    def max(self, x: Array, axis: int) -> Array:
        """Keeps the axis, which is never empty, at size 1. NaN if any entry is."""

    def matmul(self, a: Array, b: Array) -> Array:
        """`[..., M, K] @ [..., K, N]`: floats of one rank, summed in at least float32."""


class OptionalPrimitives(Protocol[Array]):
    """Methods with defaults. A backend replaces one by defining it beside its primitives."""

    def owns(self, x: object) -> bool:
        """Whether `x` is an array of this backend and device. Default: it is an `array_type`."""

    def array_signature(self, x: Array) -> object:
        """A dictionary key, equal for two arrays only if `owns`, `shape` and `dtype_of` agree.

        Every op calls this on every array, so a quick one helps small calls. Default: those three.
        """

    def strides(self, x: Array) -> Shape:
        """In elements. Default: row-major."""

    def contiguous(self, x: Array) -> Array:
        """Row-major `x`. Default: `x` itself, so define this wherever you define `strides`."""

    def expand(self, x: Array, shape: Shape) -> Array:
        """Broadcast to `shape`. Default: a copy."""

    def equal(self, a: Array, b: Array) -> Array: ...

    def erfc(self, x: Array) -> Array: ...

    def expm1(self, x: Array) -> Array: ...

    def log1p(self, x: Array) -> Array: ...

    def with_number(self, op: str, x: Array, number: float, number_first: bool) -> Array:
        """`add`, `sub`, `mul`, `div` or `maximum` of half-precision `x` and a float32 number.

        Default: `x` is cast to float32, and the result is cast back.
        """

    def encode_fp8(self, x: Array) -> Array:
        """float32 to e4m3fn in uint8, rounding to nearest even and saturating at ±448."""

    def decode_fp8(self, codes: Array) -> Array:
        """To float32."""

    def encode_int8(self, x: Array) -> Array:
        """Finite float32 to two's complement in uint8, to nearest even and saturating at ±127."""

    def decode_int8(self, codes: Array) -> Array:
        """To float32."""

    def rotate(self, x: Array, matrix: Array) -> Array:
        """`x @ matrix.T`, for a square matrix of x's dtype, float32 or float64. Default: matmul."""

    def uniform(self, shape: Shape, seed: int | None) -> Array:
        """float32 noise in [0, 1). Default: NumPy's generator, uploaded."""

    def dropout_mask(self, row_words: Array, key_words: Array, threshold: int) -> Array:
        """Whether `mix(row_word + key_word) >> 8` is at least `threshold`, as bool.

        The words are int32 that stand for uint32, and broadcast. `docs/attention.md` gives `mix`.
        Default: computed by NumPy and uploaded, which a lazy framework holds until it evaluates.
        """

    def total_memory(self) -> int | None:
        """The device's bytes, if it accepts allocations beyond them, as a host's system does.

        Default: the machine's memory and swap if the arrays are NumPy's, and otherwise None.
        """

    def replaying(self) -> AbstractContextManager[object]:
        """Entered around each replay of a compiled function, whose ops then follow with no pause.

        Threads may be inside at once. The pools of its steps are locked unless they are NumPy's,
        so `schedule` may wait until the end. Default: nothing.
        """

    def schedule(self, planes: Sequence[Array], readers: Sequence[Array]) -> None:
        """For a lazy framework: start computing a cache's planes, and what was just read from
        them. Any thread may use the planes next. Default: nothing.
        """


class AllPrimitives(Primitives[Any], OptionalPrimitives[Any], Protocol):
    """A backend's primitives with the defaults filled in."""
