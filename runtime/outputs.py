"""Lets a framework's bridge choose where in memory the `cpu` backend writes attention's output."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

Allocator = Callable[[tuple[int, int, int, int], Any], NDArray[Any]]

output_allocator: ContextVar[Allocator] = ContextVar("output_allocator", default=np.empty)
"""Gives a new array `[B, Hq, L, Dv]` of some dtype, with any strides but along its last axis.

A kernel needn't use it. The bridge then copies the output into the layout that it wants.
"""
