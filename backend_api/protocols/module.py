from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from ..calls import CausalConvGradients
from ..primitives import Array

IntOrPair = int | Sequence[int]


@runtime_checkable
class ModuleOps(Protocol[Array]):
    """The layers around attention, with the meanings of `torch.nn.functional`.

    A result has the dtype of the input. `TensorOps` lists the errors that all ops share.
    """

    def conv2d(
        self,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
    ) -> Array:
        """Convolve x `[N, C, H, W]` with weight `[O, C / groups, kH, kW]`, giving `[N, O, H', W']`.

        Args:
            bias: `[O]`, added to each output channel.
            stride: the step between outputs. This and the next two are an int or a pair.
            padding: the zeros added on each side.
            dilation: the step between the entries that the kernel covers.
            groups: the channels are split into this many groups, each convolved apart.

        Raises:
            ArgumentTypeError: the arrays aren't floats of one dtype.
            ArgumentError: the shapes disagree, a setting is out of range, or the kernel doesn't
                fit.
        """

    def causal_conv1d(
        self,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        *,
        state: Array | None = None,
        activation: str | None = None,
        cu_seqlens: Any = None,
    ) -> tuple[Array, Array]:
        """Convolve each channel of x `[B, T, C]` with its own past. It returns `(out, state)`.

        Args:
            weight: `[C, W]`, in the dtype of x or float32. Its last column meets the current token.
            bias: `[C]`, in the weight's dtype.
            state: `[B, W - 1, C]`, the tokens before x, oldest first. It is zeros by default.
            activation: None or "silu".
            cu_seqlens: the N + 1 bounds of N sequences that are packed in a batch of 1. The state
                has an entry for each, and tokens past the last give 0.

        Raises:
            ArgumentTypeError: an array has a dtype other than these.
            ArgumentError: the shapes disagree, `activation` is unknown, or `cu_seqlens` doesn't
                rise from 0 to at most T.
        """

    def causal_conv1d_vjp(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        d_out: Array,
        *,
        d_state: Array | None = None,
        state: Array | None = None,
        activation: str | None = None,
        cu_seqlens: Any = None,
    ) -> CausalConvGradients:
        """The gradients of `causal_conv1d`: `dx`, `dweight`, `dbias` and `dstate`.

        `d_out` and `d_state` are the gradients of its two results, and `d_state` is zeros by
        default. x, `weight`, `bias`, `state`, `activation`, `cu_seqlens` and the errors are those
        of that op.
        """

    def max_pool2d(
        self,
        x: Array,
        kernel_size: IntOrPair,
        stride: IntOrPair | None = None,
        padding: IntOrPair = 0,
    ) -> Array:
        """The largest entry in each window of x `[N, C, H, W]`, as `[N, C, H', W']`.

        Padding is never the largest.

        Args:
            kernel_size: the window's size. This and the next two are an int or a pair.
            stride: the step between windows, which is `kernel_size` by default.
            padding: added on each side, and at most half of the window.

        Raises:
            ArgumentTypeError: x isn't a float array.
            ArgumentError: x has another rank, a setting is out of range, or the window doesn't fit.
        """

    def avg_pool2d(
        self,
        x: Array,
        kernel_size: IntOrPair,
        stride: IntOrPair | None = None,
        padding: IntOrPair = 0,
        *,
        count_include_pad: bool = True,
    ) -> Array:
        """The mean of each window of x `[N, C, H, W]`, as `[N, C, H', W']`.

        Args:
            kernel_size: the window's size. This and the next two are an int or a pair.
            stride: the step between windows, which is `kernel_size` by default.
            padding: added on each side, and at most half of the window.
            count_include_pad: whether padding counts in the divisor, as zeros.

        Raises:
            ArgumentTypeError: x isn't a float array.
            ArgumentError: x has another rank, a setting is out of range, or the window doesn't fit.
        """

    def batch_norm(
        self,
        x: Array,
        running_mean: Array | None,
        running_var: Array | None,
        weight: Array | None = None,
        bias: Array | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
        *,
        return_stats: bool = False,
    ) -> Any:
        """Normalise each channel of x `[N, C, ...]`. The result has the shape of x.

        Args:
            running_mean: `[C]`. It may be None in training without `return_stats`.
            running_var: `[C]`, or None together with `running_mean`.
            weight: `[C]`, which multiplies the normalised values.
            bias: `[C]`, which is then added.
            training: use the batch's own statistics instead of the running ones.
            momentum: the batch's share in the new running statistics, from 0 to 1.
            eps: added to the variance.
            return_stats: return `(y, new_mean, new_var)`. The inputs are never updated in place.

        Raises:
            ArgumentTypeError: the arrays aren't floats of one dtype.
            ArgumentError: a shape is wrong, a needed statistic is None, a setting is out of range,
                or training has only one value for each channel.
        """

    def dropout(self, x: Array, prob: float, training: bool, *, seed: int | None = None) -> Array:
        """Zero each entry of x with probability `prob`, and divide the rest by `1 - prob`.

        x may have any shape, and is returned as it is unless `training` is set. The same `seed`
        gives the same result on one backend, and None gives a new one each time.

        Raises:
            ArgumentTypeError: x isn't a float array.
            ArgumentError: `prob` isn't between 0 and 1, or `seed` isn't between 0 and 2**64 - 1.
        """

    def linear(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        """x `[..., in]` times the transpose of weight `[out, in]`, plus bias `[out]`.

        The result is `[..., out]`, in the dtype of x. Beside float32 x, the weight may be float16
        or bfloat16, and the bias may then have either dtype. x is not rounded.

        Raises:
            ArgumentTypeError: the arrays aren't floats, or their dtypes differ in any other way.
            ArgumentError: the shapes disagree.
        """

    def embedding(self, indices: Any, weight: Array) -> Array:
        """The rows of weight `[V, E]` at `indices`, as `[*indices.shape, E]`.

        The indices may be Python, NumPy or device integers.

        Raises:
            ArgumentTypeError: `weight` isn't a float array, or the indices aren't integers.
            ArgumentError: `weight` has another rank.
            OutOfRangeError: an index isn't between 0 and V - 1.
        """

    def layer_norm(
        self, x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
    ) -> Array:
        """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axis of x `[..., D]`.

        `weight` and `bias` are `[D]`, and the result has the shape of x.

        Raises:
            ArgumentTypeError: the arrays aren't floats of one dtype.
            ArgumentError: the shapes disagree, or `eps` is negative or isn't finite.
        """

    def rms_norm(self, x: Array, weight: Array | None = None, eps: float = 1e-6) -> Array:
        """`x / sqrt(mean(x * x) + eps) * weight`, over the last axis of x `[..., D]`.

        `weight` is `[D]`, and the result has the shape of x.

        Raises:
            ArgumentTypeError: the arrays aren't floats of one dtype.
            ArgumentError: the shapes disagree, or `eps` is negative or isn't finite.
        """

    def rope(
        self,
        x: Array,
        positions: Any,
        *,
        base: float = 10000.0,
        interleaved: bool = False,
        rotary_dim: int | None = None,
        inv_freq: Array | None = None,
    ) -> Array:
        """Apply rotary position embeddings to x `[B, H, L, D]`. The result has the same shape.

        Pair i of a token's entries turns by the angle `position * inv_freq[i]`.

        Args:
            positions: `[L]`, `[1, L]` or `[B, L]`, as Python, NumPy or device integers.
            base: without `inv_freq`, frequency i is `base ** (-2i / rotary_dim)`.
            interleaved: pair i is entries `(2i, 2i + 1)`, instead of `(i, i + rotary_dim / 2)`.
            rotary_dim: how many of the first entries are rotated. The default is D.
            inv_freq: `[rotary_dim / 2]`, in any float dtype.

        Raises:
            ArgumentTypeError: x or `inv_freq` isn't a float array, or the positions aren't
                integers.
            ArgumentError: a shape is wrong, `rotary_dim` is odd or over D, a position doesn't fit
                an int32, or `base` is so small that an angle would pass 2**31 radians.
        """
