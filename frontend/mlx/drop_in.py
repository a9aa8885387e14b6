"""A stand-in for `mx.fast.scaled_dot_product_attention`."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ..backend_api import ArgumentError
from ..backend_api.checks import values
from . import tracing
from .functional import attention, backend_named

_MLX_ATTENTION = mx.fast.scaled_dot_product_attention
_FLOATS = mx.float32, mx.float16, mx.bfloat16
_FEW_QUERIES = 8
_thread = threading.local()


def options_for(mask: str | mx.array | None, dtype: mx.Dtype) -> dict[str, Any]:
    """One of MLX's masks, as our options."""
    if isinstance(mask, mx.array):
        if mask.dtype == mx.bool_:
            return {"mask": mask}
        return {"bias": mask if mask.dtype in _FLOATS else mask.astype(dtype)}
    if mask is not None and (not isinstance(mask, str) or mask != "causal"):
        raise ArgumentError(f"mask is {values.describe(mask)}; give 'causal', an MLX array or None")
    return {"causal": mask is not None}


def scaled_dot_product_attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    window_size: int = -1,
    mask: str | mx.array | None = None,
    sinks: mx.array | None = None,
    force_fused: bool = False,
    stream: Any = None,
    backend: str | None = None,
) -> mx.array:
    """MLX's function, on our kernels and derivatives. It may be assigned over MLX's own.

    Without a `backend`, calls on Apple's GPU run on "metal", and all others go to MLX. In ours, a
    query that sees no key gives 0, and nothing in a hidden key's K or V reaches the output.
    """

    def by_mlx(k: mx.array = k, v: mx.array = v) -> mx.array:
        return _MLX_ATTENTION(
            q, k, v, scale=scale, window_size=window_size, mask=mask, sinks=sinks,
            force_fused=force_fused, stream=stream,
        )  # fmt: skip

    arrays = [x for x in (q, k, v) if isinstance(x, mx.array)]
    # If this function has replaced MLX's, the backend's `sdpa` kernel calls it again.
    if getattr(_thread, "is_attending", False) or len(arrays) < 3:
        return by_mlx()
    with mx.stream(mx.default_device() if stream is None else stream):
        if backend is None and mx.default_device() == mx.gpu and mx.metal.is_available():
            backend = "metal"
        dtype = mx.result_type(*arrays)
        if backend is None or dtype not in _FLOATS:
            return by_mlx()
        options = options_for(mask, dtype)
        if (size := values.integer("window_size", window_size, -1)) == 0:
            raise ArgumentError("window_size is 0; it must be at least 1, or -1 for no window")
        if size > 0:
            options["window"] = size - 1, size - 1
        arrays = [x.astype(dtype) for x in arrays]
        extras = [x for x in (mask, sinks) if isinstance(x, mx.array)]
        try:
            _thread.is_attending = True
            if extras and _suits_mlx(backend, arrays, extras):
                if mx.default_device() == mx.gpu and q.shape[2] <= _FEW_QUERIES:
                    return by_mlx()  # Its vector kernel reads no hidden key.
                if "bias" not in options and size < 0:
                    return _without_hidden_keys(by_mlx, arrays, options)
            out: mx.array = attention(*arrays, scale=scale, sinks=sinks, backend=backend, **options)
            return out
        finally:
            _thread.is_attending = False


def _suits_mlx(backend: str, arrays: list[mx.array], extras: list[mx.array]) -> bool:
    """The backend gives MLX's kernel no mask and no sinks. MLX's users keep that kernel wherever
    no derivative can be asked for.
    """
    has_kernel = _has_mlx_kernel(backend, arrays[0].dtype, *(x.shape for x in arrays))
    return has_kernel and not tracing.are_traced([*arrays, *extras])


@functools.lru_cache(maxsize=64)
def _has_mlx_kernel(backend: str, dtype: mx.Dtype, *shapes: tuple[int, ...]) -> bool:
    """`explain` checks and binds anew each time, and all of a model's layers ask the same."""
    arrays = (mx.zeros(shape, dtype) for shape in shapes)
    return backend_named(backend).explain("attention", *arrays).kernel == "sdpa"


def _without_hidden_keys(
    attend: Callable[[mx.array, mx.array], mx.array],
    arrays: list[mx.array],
    options: dict[str, Any],
) -> mx.array:
    """MLX's matrix kernel multiplies a hidden key's V by 0, but it replaces that key's score.

    So inf or NaN in V becomes 0, and K gets a NaN that only the queries which see it show.
    """
    q, k, v = arrays
    is_finite = mx.abs(v) < math.inf
    out = attend(mx.where(is_finite, k, math.nan), mx.where(is_finite, v, 0))
    # For a query that sees no key, MLX gives the mean of V.
    if (mask := options.get("mask")) is not None:
        return mx.where(mx.any(mask, -1, keepdims=True) if mask.ndim else mask, out, 0)
    if options["causal"] and q.shape[2] > k.shape[2]:
        return mx.where(mx.arange(q.shape[2])[:, None] >= q.shape[2] - k.shape[2], out, 0)
    return out
