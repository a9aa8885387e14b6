"""Copies that the tape keeps, so that a caller's later writes can't change a gradient."""

import copy
from typing import Any

import numpy as np

from .rule import Be


def copied_array(be: Be, x: Any) -> Any:
    """A backend's or NumPy's array in new memory. An axis that is broadcast stays so."""
    if isinstance(x, np.ndarray):
        core = x[(*(slice(None if stride else 1) for stride in x.strides), ...)].copy("K")
        return core if core.shape == x.shape else np.broadcast_to(core, x.shape)
    shape = be.shape(x)
    for axis, stride in enumerate(be.strides(x)):
        if stride == 0:
            x = be.slice(x, axis, 0, 1)
    core = be.where(be.full((), True, "bool"), x, x)
    return core if be.shape(core) == shape else be.expand(core, shape)


def copied_option(be: Be, x: Any) -> Any:
    """An argument that an op has accepted, such as a list of lengths or a pair of arrays."""
    if isinstance(x, list | tuple):
        items = [copied_option(be, item) for item in x]
        return items if isinstance(x, list) else tuple(items)
    return copied_array(be, x) if isinstance(x, np.ndarray) or be.owns(x) else copy.deepcopy(x)
