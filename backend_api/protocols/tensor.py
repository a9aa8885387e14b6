from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray

from ..primitives import Array, Shape

Axes = int | Sequence[int] | None


@runtime_checkable
class TensorOps(Protocol[Array]):
    """Layout, arithmetic and reductions.

    The arrays of one call share a dtype and broadcast as in NumPy. Axes may be negative. Layout ops
    and `cast` may return a view of their input, or the input itself.

    Every op of a backend raises `ArgumentTypeError` for another backend's array or an argument of
    the wrong type, and `OutOfMemoryError` if its result can't be allocated.
    """

    def asarray(self, x: Any, dtype: object = None) -> Array:
        """Bring in x, which is a NumPy, DLPack or buffer object or Python values, and keep its
        shape.

        Nothing is copied if x is in place already. Without `dtype`, Python floats become float32,
        and integers of a dtype that the backend lacks become int32 if no value changes.

        Raises:
            ArgumentTypeError: x can't be read as an array, or the backend lacks `dtype`, or it
                lacks x's own dtype and none is given.
        """

    def from_numpy(self, x: NDArray[Any]) -> Array:
        """`asarray(x)`, for a NumPy array or scalar of any shape.

        Raises:
            ArgumentTypeError: x isn't NumPy's, or the backend lacks its dtype.
        """

    def to_numpy(self, x: Array) -> NDArray[Any]:
        """x as a NumPy array of the same shape, with no copy if it is on the host already.

        bfloat16 comes back as `ml_dtypes.bfloat16`.

        Raises:
            ArgumentTypeError: x isn't an array of this backend.
        """

    def dtype_of(self, x: Array) -> str:
        """The name of the dtype of x, such as "float32".

        Raises:
            ArgumentTypeError: x isn't an array of this backend.
        """

    def shape(self, x: Array) -> Shape:
        """The sizes of the axes of x, as a tuple of ints.

        Raises:
            ArgumentTypeError: x isn't an array of this backend.
        """

    def numel(self, x: Array) -> int:
        """The number of entries in x.

        Raises:
            ArgumentTypeError: x isn't an array of this backend.
        """

    def strides(self, x: Array) -> Shape:
        """For each axis of x, the distance between its entries, counted in elements.

        Raises:
            ArgumentTypeError: x isn't an array of this backend.
        """

    def is_contiguous(self, x: Array) -> bool:
        """Whether x lies in row-major order with no gaps. An empty array does.

        Raises:
            ArgumentTypeError: x isn't an array of this backend.
        """

    def contiguous(self, x: Array) -> Array:
        """An array with the shape and values of x, in row-major order.

        Raises:
            ArgumentTypeError: x isn't an array of this backend.
        """

    def cast(self, x: Array, dtype: object) -> Array:
        """x in another `dtype`, given by name or as a dtype object. The shape stays.

        Values are rounded to nearest into floats, and toward zero into integers.

        Raises:
            ArgumentTypeError: the backend lacks that dtype.
        """

    def synchronize(self, x: Array) -> None:
        """Wait until x is computed. Call this before handing an array to another thread.

        Raises:
            ArgumentTypeError: x isn't an array of this backend.
        """

    def full(self, shape: int | Sequence[int], value: float, dtype: object = "float32") -> Array:
        """A new array of this `shape` and `dtype`, with `value` in every entry.

        Raises:
            ArgumentTypeError: the backend lacks the dtype, or the value isn't of its kind.
            ArgumentError: a size is negative, or the value is outside an integer dtype's range.
        """

    def arange(self, start: int, stop: int | None = None, step: int = 1) -> Array:
        """The values of Python's `range(start, stop, step)`, as int32 with one axis.

        Raises:
            ArgumentError: `step` is 0, or an argument or the count doesn't fit an int32.
        """

    def reshape(self, x: Array, shape: int | Sequence[int]) -> Array:
        """The entries of x, in row-major order, in a new `shape`. One size may be -1.

        Raises:
            ArgumentError: the sizes don't multiply to the number of entries.
        """

    def permute(self, x: Array, axes: Sequence[int]) -> Array:
        """Reorder the axes of x, so that axis i of the result is its axis `axes[i]`.

        Raises:
            ArgumentError: `axes` doesn't name each axis exactly once.
        """

    def transpose(self, x: Array, axis0: int = -2, axis1: int = -1) -> Array:
        """Swap `axis0` and `axis1` of x.

        Raises:
            ArgumentError: x has no such axis.
        """

    def expand(self, x: Array, shape: Sequence[int]) -> Array:
        """Broadcast x to `shape`, in which -1 keeps a size of x.

        Raises:
            ArgumentError: x doesn't broadcast to that shape, or -1 stands for a new axis.
        """

    def slice(
        self, x: Array, axis: int, start: int | None = None, stop: int | None = None, step: int = 1
    ) -> Array:
        """Python's `start:stop:step` along one `axis` of x. The bounds are clipped as in Python.

        Raises:
            ArgumentError: x has no such axis, or `step` isn't positive.
        """

    def concat(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        """Join a list or tuple of `arrays` along `axis`.

        Raises:
            ArgumentTypeError: their dtypes differ.
            ArgumentError: there are none, they have no such axis, or their other sizes differ.
        """

    def take(self, x: Array, indices: Any, axis: int = 0) -> Array:
        """The entries of x at `indices` along `axis`. The shape of `indices` replaces that axis.

        The indices may be Python, NumPy or device integers.

        Raises:
            ArgumentError: x has no such axis.
            OutOfRangeError: an index is negative or past the end.
        """

    def add(self, a: Array | float, b: Array | float) -> Array:
        """`a + b`. The shapes broadcast, and one side may be a number.

        Raises:
            ArgumentTypeError: the dtypes differ or are bool, or neither side is an array.
            ArgumentError: the shapes don't broadcast.
        """

    def sub(self, a: Array | float, b: Array | float) -> Array:
        """`a - b`. The shapes broadcast, and one side may be a number.

        Raises:
            ArgumentTypeError: the dtypes differ or are bool, or neither side is an array.
            ArgumentError: the shapes don't broadcast.
        """

    def mul(self, a: Array | float, b: Array | float) -> Array:
        """`a * b`. The shapes broadcast, and one side may be a number.

        Raises:
            ArgumentTypeError: the dtypes differ or are bool, or neither side is an array.
            ArgumentError: the shapes don't broadcast.
        """

    def div(self, a: Array | float, b: Array | float) -> Array:
        """`a / b`. The shapes broadcast, and one side may be a number.

        Raises:
            ArgumentTypeError: the dtypes differ or aren't floats, or neither side is an array.
            ArgumentError: the shapes don't broadcast.
        """

    def maximum(self, a: Array | float, b: Array | float) -> Array:
        """The larger of a and b, or NaN if either is. The shapes broadcast, and one side may be a
        number.

        Raises:
            ArgumentTypeError: the dtypes differ or are bool, or neither side is an array.
            ArgumentError: the shapes don't broadcast.
        """

    def less(self, a: Array | float, b: Array | float) -> Array:
        """`a < b`, as bools. The shapes broadcast, and one side may be a number.

        Raises:
            ArgumentTypeError: the dtypes differ or are bool, or neither side is an array.
            ArgumentError: the shapes don't broadcast.
        """

    def equal(self, a: Array | float, b: Array | float) -> Array:
        """`a == b`, as bools. The shapes broadcast, and one side may be a number.

        Raises:
            ArgumentTypeError: the dtypes differ, or neither side is an array.
            ArgumentError: the shapes don't broadcast.
        """

    def where(self, condition: Array, a: Array | float, b: Array | float) -> Array:
        """a where `condition` is True, and b elsewhere. All three shapes broadcast.

        One of a and b may be a number. NaN on the side that isn't chosen leaves no trace.

        Raises:
            ArgumentTypeError: `condition` isn't bool, a and b differ in dtype, or both are numbers.
            ArgumentError: the shapes don't broadcast.
        """

    def mask_fill(self, x: Array, mask: Array, value: float) -> Array:
        """x with `value` wherever `mask` is True. The result has the shape of x.

        Raises:
            ArgumentTypeError: `mask` isn't bool.
            ArgumentError: `mask` doesn't broadcast to x, or x's dtype can't hold the value.
        """

    def clamp(self, x: Array, min: float | None = None, max: float | None = None) -> Array:
        """x, of any shape, limited to lie between the numbers `min` and `max`. None is no limit.

        Raises:
            ArgumentTypeError: x is bool.
            ArgumentError: both limits are None, or x's dtype can't hold one.
        """

    def exp(self, x: Array) -> Array:
        """The exponential for each entry of x, which may have any shape.

        Raises:
            ArgumentTypeError: x isn't a float array.
        """

    def expm1(self, x: Array) -> Array:
        """`exp(x) - 1`, accurate near 0, for each entry of x, which may have any shape.

        Raises:
            ArgumentTypeError: x isn't a float array.
        """

    def log(self, x: Array) -> Array:
        """The natural log for each entry of x, which may have any shape.

        Raises:
            ArgumentTypeError: x isn't a float array.
        """

    def log1p(self, x: Array) -> Array:
        """`log(1 + x)`, accurate near 0, for each entry of x, which may have any shape.

        Raises:
            ArgumentTypeError: x isn't a float array.
        """

    def sqrt(self, x: Array) -> Array:
        """The square root for each entry of x, which may have any shape.

        Raises:
            ArgumentTypeError: x isn't a float array.
        """

    def tanh(self, x: Array) -> Array:
        """The hyperbolic tangent for each entry of x, which may have any shape.

        Raises:
            ArgumentTypeError: x isn't a float array.
        """

    def sin(self, x: Array) -> Array:
        """The sine for each entry of x, which may have any shape.

        Raises:
            ArgumentTypeError: x isn't a float array.
        """

    def cos(self, x: Array) -> Array:
        """The cosine for each entry of x, which may have any shape.

        Raises:
            ArgumentTypeError: x isn't a float array.
        """

    def erfc(self, x: Array) -> Array:
        """The complementary error function for each entry of x, which may have any shape.

        Raises:
            ArgumentTypeError: x isn't a float array.
        """

    def sum(self, x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
        """The sum of x over some axes.

        `axis` is an int, several ints, or None for all. With `keepdims` those axes stay, at size 1.
        Integers and bools are summed in int64, or in int32 on a backend without it.

        Raises:
            ArgumentError: x has no such axis, or one is named twice.
        """

    def mean(self, x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
        """The mean of x over some axes.

        `axis` is an int, several ints, or None for all. With `keepdims` those axes stay, at size 1.

        Raises:
            ArgumentTypeError: x isn't a float array.
            ArgumentError: x has no such axis, or one is named twice.
        """

    def max(self, x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
        """The largest entry of x over some axes, or NaN if there is one among them.

        `axis` is an int, several ints, or None for all. With `keepdims` those axes stay, at size 1.

        Raises:
            ArgumentTypeError: x is bool.
            ArgumentError: an axis is missing, empty or named twice.
        """

    def argmax(self, x: Array, axis: int | None = None, keepdims: bool = False) -> Array:
        """The int32 index of the first largest entry of x along `axis`. NaN counts as largest.

        With no axis, the index is into the flattened x. With `keepdims` the axis stays, at size 1.

        Raises:
            ArgumentTypeError: x is bool.
            ArgumentError: the axis is missing or empty.
        """

    def topk(self, x: Array, k: int, axis: int = -1) -> tuple[Array, Array]:
        """The k largest entries of x along `axis`, largest first, and their int32 indices.

        Both have the shape of x, with k on that axis. Of equal entries the earlier comes first.

        Raises:
            ArgumentTypeError: x is bool.
            ArgumentError: x has no such axis, or k isn't between 0 and its size.
        """

    def matmul(self, a: Array, b: Array) -> Array:
        """a `[..., M, K]` and b `[..., K, N]` give `[..., M, N]`.

        The leading axes broadcast, and either side may be a vector.

        Raises:
            ArgumentTypeError: a and b aren't floats of one dtype.
            ArgumentError: either has no axis, they disagree on K, or the leading axes don't
                broadcast.
        """

    def bmm(self, a: Array, b: Array) -> Array:
        """a `[N, M, K]` times b `[N, K, P]` gives `[N, M, P]`.

        Raises:
            ArgumentTypeError: a and b aren't floats of one dtype.
            ArgumentError: either has another rank, or they disagree on N or K.
        """

    def bmm_nt(self, a: Array, b: Array) -> Array:
        """a `[N, M, K]` times the transpose of b `[N, P, K]` gives `[N, M, P]`.

        Raises:
            ArgumentTypeError: a and b aren't floats of one dtype.
            ArgumentError: either has another rank, or they disagree on N or K.
        """

    def bmm_tn(self, a: Array, b: Array) -> Array:
        """The transpose of a `[N, K, M]` times b `[N, K, P]` gives `[N, M, P]`.

        Raises:
            ArgumentTypeError: a and b aren't floats of one dtype.
            ArgumentError: either has another rank, or they disagree on N or K.
        """
