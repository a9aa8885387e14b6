"""`ModuleOps`. Dropout is random, so its cases test its properties instead."""

from typing import Any

import numpy as np


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if np.ndim(value) == 0 else tuple(value)


def _patches(x: Any, kernel: Any, stride: Any, padding: Any, fill: float, dilation: Any = 1) -> Any:
    """`[N, C, out_h, out_w, kH, kW]`."""
    x = np.pad(x, [(0, 0), (0, 0), *((n, n) for n in _pair(padding))], constant_values=fill)
    rows, columns = (
        np.arange(0, size - gap * (taps - 1), step)[:, None] + gap * np.arange(taps)
        for size, taps, step, gap in zip(
            x.shape[2:], _pair(kernel), _pair(stride), _pair(dilation), strict=True
        )
    )
    return x[:, :, rows[:, None, :, None], columns[None, :, None, :]]


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    patches = _patches(x, weight.shape[2:], stride, padding, 0, dilation)
    pairs = zip(np.split(patches, groups, 1), np.split(weight, groups), strict=True)
    y = np.concatenate([np.einsum("nchwij,ocij->nohw", *pair) for pair in pairs], 1)
    return y if bias is None else y + bias[:, None, None]


def max_pool2d(x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0) -> Any:
    return _patches(x, kernel_size, stride or kernel_size, padding, -np.inf).max((4, 5))


def avg_pool2d(
    x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, count_include_pad: bool = True
) -> Any:
    geometry = kernel_size, stride or kernel_size, padding
    counts = _patches(np.ones_like(x), *geometry, int(count_include_pad)).sum((4, 5))
    return _patches(x, *geometry, 0).sum((4, 5)) / counts


def _affine(y: Any, weight: Any, bias: Any) -> Any:
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


def _normalised(x: Any, axis: int, eps: float, centre: bool) -> Any:
    """Entries are divided by the largest first, so that no square overflows or vanishes."""
    exponent = np.frexp(np.abs(x).max(axis, keepdims=True, initial=0))[1]
    x, count = np.ldexp(x, -exponent), x.shape[axis]
    if centre:
        for _ in range(2):  # The second pass takes out the rounding of the first mean.
            x = x - x.sum(axis, keepdims=True) / count
    rms = np.sqrt((x * x).sum(axis, keepdims=True) / count)
    # The root of eps is scaled in float64, where it stays in range beside any narrower entry.
    return (x / np.hypot(rms, np.ldexp(np.sqrt(float(eps)), -exponent))).astype(x.dtype)


def batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    return_stats: bool = False,
) -> Any:
    x = np.moveaxis(x, 1, -1)
    if training:
        samples = x.reshape(-1, x.shape[-1])
        y = _normalised(samples, 0, eps, centre=True).reshape(x.shape)
        if running_mean is not None:
            running_mean = (1 - momentum) * running_mean + momentum * samples.mean(0)
            running_var = (1 - momentum) * running_var + momentum * samples.var(0, ddof=1)
    else:
        y = (x - running_mean) / np.sqrt(running_var + eps)
    y = np.moveaxis(_affine(y, weight, bias), -1, 1)
    return (y, running_mean, running_var) if return_stats else y


def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    return _affine(x @ weight.T, None, bias)


def embedding(indices: Any, weight: Any) -> Any:
    return weight[np.asarray(indices, np.int64)]


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6) -> Any:
    return _affine(_normalised(x, -1, eps, centre=False), weight, None)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return _affine(_normalised(x, -1, eps, centre=True), weight, bias)


def rope(
    x: Any,
    positions: Any,
    base: float = 10000.0,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    inv_freq: Any = None,
    wide_angles: bool = True,
) -> Any:
    """Angles are in float64 unless told otherwise, or float32's would excuse any far result."""
    dim = x.shape[-1] if rotary_dim is None else rotary_dim
    positions = np.atleast_2d(positions).astype(np.float64 if wide_angles else x.dtype)[:, None, :]
    y = x.copy()
    for i in range(dim // 2):
        angle = positions * (base ** (-2 * i / dim) if inv_freq is None else inv_freq[i])
        cos, sin = np.cos(angle).astype(x.dtype), np.sin(angle).astype(x.dtype)
        a, b = (2 * i, 2 * i + 1) if interleaved else (i, i + dim // 2)
        y[..., a] = x[..., a] * cos - x[..., b] * sin
        y[..., b] = x[..., a] * sin + x[..., b] * cos
    return y
