"""Copies NumPy arrays into a framework and back, bit for bit."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backend_api import ArgumentError, BackendUnavailableError
from ..backend_api.dtypes import dtype_name, numpy_dtype


class Framework(NamedTuple):
    from_numpy: Callable[[NDArray[Any]], Any]
    to_numpy: Callable[[Any], NDArray[Any]]
    on_device: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Within this, the framework's ops run on the device."""


def _numpy(np: Any, device: Any) -> Framework:
    if device not in (None, "cpu"):
        raise ValueError("NumPy has only the cpu")
    return Framework(np.asarray, np.asarray)


def _torch(torch: Any, device: Any) -> Framework:
    def from_numpy(x: NDArray[Any]) -> Any:
        # The copy keeps the order of the axes in memory, so transposed inputs stay transposed.
        bits = torch.from_numpy(np.array(x, order="K").view(f"i{x.itemsize}"))
        return bits.view(getattr(torch, x.dtype.name)).to(device or "cpu")

    def to_numpy(x: Any) -> Any:
        bits = x.detach().view(getattr(torch, f"int{8 * x.itemsize}"))
        return bits.numpy(force=True).view(numpy_dtype(dtype_name(x.dtype)))

    return Framework(from_numpy, to_numpy)


def _mlx(mx: Any, device: Any) -> Framework:
    chosen = mx.default_device() if device is None else device
    on_device = partial(mx.stream, getattr(mx, chosen) if chosen in ("cpu", "gpu") else chosen)

    def from_numpy(x: NDArray[Any]) -> Any:
        if x.dtype.name == "bfloat16":
            return mx.array(x.astype(np.float32)).astype(mx.bfloat16)
        return mx.array(np.ascontiguousarray(x), getattr(mx, x.dtype.name.replace("bool", "bool_")))

    def to_numpy(x: Any) -> Any:
        if x.dtype == mx.bfloat16:
            return np.array(x.astype(mx.float32)).astype(numpy_dtype("bfloat16"))
        return np.array(x)

    return Framework(from_numpy, to_numpy, on_device)


def _jax(jax: Any, device: Any) -> Framework:
    chosen = jax.devices(device)[0] if isinstance(device, str) else device
    return Framework(lambda x: jax.device_put(np.array(x), chosen), np.asarray)


_FRAMEWORKS: dict[str, tuple[str, Callable[[Any, Any], Framework]]] = {
    "numpy": ("numpy", _numpy),
    "torch": ("torch", _torch),
    "mlx": ("mlx.core", _mlx),
    "jax": ("jax", _jax),
}


def framework(arrays: str, device: Any, dtypes: tuple[str, ...]) -> Framework:
    """One that has been seen to hold each of `dtypes` on the device."""
    if not isinstance(arrays, str) or arrays not in _FRAMEWORKS:
        raise ArgumentError(f"arrays is {arrays!r}; it must be one of {', '.join(_FRAMEWORKS)}")
    module, adapt = _FRAMEWORKS[arrays]
    try:
        imported = import_module(module)
    except ImportError as error:
        raise BackendUnavailableError(f"arrays is {arrays!r}, but {error}") from error
    try:
        chosen = adapt(imported, device)
        with chosen.on_device():
            probes = [
                chosen.to_numpy(chosen.from_numpy(np.ones(1, numpy_dtype(x)))) for x in dtypes
            ]
    except Exception as error:  # Each framework has its own errors, and torch's is an assertion.
        problem = f"{arrays} can't hold {', '.join(dtypes)} there: {error}"
        raise ArgumentError(f"device is {device!r}, but {problem}") from error
    for dtype, probe in zip(dtypes, probes, strict=True):
        if probe.dtype.name != dtype:
            raise ArgumentError(f"dtypes has {dtype}, which {arrays} turns into {probe.dtype}")
    return chosen
