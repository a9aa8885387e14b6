"""Dtypes go by name, so that they mean the same in every framework."""

import functools
from typing import Any

import numpy as np

from .errors import ArgumentTypeError

HALVES = frozenset({"float16", "bfloat16"})
FLOATS = HALVES | {"float32", "float64"}
INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMBERS = FLOATS | INTEGERS
REQUIRED = frozenset({"float32", "int32", "bool", "uint8"})
DTYPES = NUMBERS | {"bool"}
FLOAT32_MAX = float(np.finfo(np.float32).max)


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # It can take seconds to import, so only those who use bfloat16 wait.

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def dtype_name(dtype: object) -> str:
    """Name a dtype given as a string, a NumPy dtype or scalar type, or a framework's own object."""
    if isinstance(dtype, np.dtype | type):
        name = np.dtype(dtype).name
    else:
        name = str(dtype).rpartition(".")[2]  # As in "torch.float16" and "mlx.core.float16".
    if name not in DTYPES:
        raise ArgumentTypeError(f"dtype is {dtype!r}; use one of {', '.join(sorted(DTYPES))}")
    return name


def working_dtype(*dtypes: str) -> str:
    """The dtype in which sums and scores over inputs of these dtypes are computed."""
    return "float64" if "float64" in dtypes else "float32"
