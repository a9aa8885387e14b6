"""What a backend is written against: protocols, call records, the kernel record and errors."""

from . import calls
from .errors import (
    AnyAttnError,
    ArgumentError,
    ArgumentTypeError,
    BackendUnavailableError,
    KernelDeclinedError,
    OutOfMemoryError,
    OutOfRangeError,
)
from .kernels import Explanation, Kernel
from .primitives import OptionalPrimitives, Primitives
from .protocols import (
    ActivationOps,
    AttentionOps,
    Backend,
    KVCache,
    KVCacheOps,
    ModuleOps,
    TensorOps,
)

__all__ = [
    "ActivationOps",
    "AnyAttnError",
    "ArgumentError",
    "ArgumentTypeError",
    "AttentionOps",
    "Backend",
    "BackendUnavailableError",
    "Explanation",
    "KVCache",
    "KVCacheOps",
    "Kernel",
    "KernelDeclinedError",
    "ModuleOps",
    "OptionalPrimitives",
    "OutOfMemoryError",
    "OutOfRangeError",
    "Primitives",
    "TensorOps",
    "calls",
]
