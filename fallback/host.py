"""Brings host data of any kind onto a backend."""

import functools
import operator
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend_api.checks.values import describe
from ..backend_api.dtypes import INTEGERS, numpy_dtype
from ..backend_api.errors import ArgumentError, ArgumentTypeError
from ..backend_api.primitives import AllPrimitives

_name_of = functools.cache(operator.attrgetter("name"))  # NumPy builds the name anew each time.


def as_numpy(x: Any) -> NDArray[Any]:
    """A view of `x` where its memory is on the host, or a new array of Python values."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor) and x.dtype == torch.bfloat16:
        # NumPy's DLPack reader has no bfloat16, so the bits travel as integers.
        return as_numpy(x.view(torch.int16)).view(numpy_dtype("bfloat16"))
    if isinstance(x, np.ndarray) and hasattr(x, "mask") and np.any(x.mask):
        raise ArgumentTypeError("x is a masked array; call its filled() so that no mask is lost")
    try:
        is_foreign = hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray)
        host = np.from_dlpack(x) if is_foreign else np.asarray(x)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentTypeError(f"x is {describe(x)}, which NumPy can't read: {error}") from error
    if host.dtype.kind not in "biuf" and _name_of(host.dtype) != "bfloat16":
        raise ArgumentTypeError(
            f"x is {describe(x)}, read as dtype {host.dtype}; it must hold real numbers or bools. "
            "For an array of another backend, call that backend's to_numpy first"
        )
    return host if host.dtype.isnative else host.astype(host.dtype.newbyteorder())


def upload(p: AllPrimitives, x: Any, dtype: str | None) -> Any:
    host = as_numpy(x)
    own = _name_of(host.dtype)
    if dtype is None:
        dtype = "float32" if own == "float64" and _is_python_floats(x) else own
    if dtype not in p.dtypes:
        if dtype not in INTEGERS:
            raise ArgumentTypeError(
                f"x has dtype {own}, which this backend lacks; "
                f"pass dtype= one of {', '.join(sorted(p.dtypes))}"
            )
        dtype = "int32"
    if dtype in INTEGERS and dtype != own and host.size:
        limits = np.iinfo(dtype)
        for extreme in (host.min().item(), host.max().item()):
            if not limits.min - 1 < extreme < limits.max + 1:
                raise ArgumentError(f"x holds {extreme}, which {dtype} can't; no value may change")
    with np.errstate(all="ignore"):
        return p.from_numpy(host.astype(numpy_dtype(dtype), copy=False))


def _is_python_floats(x: Any) -> bool:
    """Python's floats have no dtype of their own, unlike NumPy values in a list."""
    while isinstance(x, list | tuple) and x:
        x = x[0]
    return type(x) in (float, int, bool, list, tuple)
