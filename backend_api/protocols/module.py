from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from ..primitives import Array

IntOrPair = int | Sequence[int]


@runtime_checkable
class ModuleOps(Protocol[Array]):
    """The layers around attention, with the meanings of `torch.nn.functional`."""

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
        """x `[N, C, H, W]`, weight `[O, C / groups, kH, kW]`, bias `[O]`."""

    def max_pool2d(
        self,
        x: Array,
        kernel_size: IntOrPair,
        stride: IntOrPair | None = None,
        padding: IntOrPair = 0,
    ) -> Array:
        """x `[N, C, H, W]`. Padding never wins."""

    def avg_pool2d(
        self,
        x: Array,
        kernel_size: IntOrPair,
        stride: IntOrPair | None = None,
        padding: IntOrPair = 0,
        *,
        count_include_pad: bool = True,
    ) -> Array:
        """x `[N, C, H, W]`."""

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
        """x `[N, C, ...]`, the rest `[C]`. With `return_stats`: `(y, new_mean, new_var)`."""

    def dropout(self, x: Array, prob: float, training: bool, *, seed: int | None = None) -> Array:
        """Zero each entry with probability `prob`, and divide the rest by `1 - prob`."""

    def linear(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        """x `[..., in]`, weight `[out, in]`, bias `[out]`."""

    def embedding(self, indices: Any, weight: Array) -> Array:
        """Rows of weight `[V, E]`, as `[*indices.shape, E]`."""

    def layer_norm(
        self, x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
    ) -> Array:
        """Over the last axis."""

    def rms_norm(self, x: Array, weight: Array | None = None, eps: float = 1e-6) -> Array:
        """Over the last axis."""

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
        """Rotate the first `rotary_dim` entries of x `[B, H, L, D]`; positions `[L]` or `[B, L]`.

        Pair i is entries `(i, i + rotary_dim / 2)`, or `(2i, 2i + 1)` if `interleaved`. It turns by
        `position * inv_freq[i]`, where `inv_freq[i]` defaults to `base ** (-2i / rotary_dim)`.
        """
