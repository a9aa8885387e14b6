"""Attention, KV caches and the tensor ops around them, with one meaning on every backend."""

from .alibi import alibi_slopes
from .backend_api import (
    ActivationOps,
    AnyAttnError,
    ArgumentError,
    ArgumentTypeError,
    AttentionOps,
    Backend,
    BackendUnavailableError,
    Kernel,
    KernelDeclinedError,
    KVCache,
    KVCacheOps,
    ModuleOps,
    OutOfMemoryError,
    OutOfRangeError,
    Primitives,
    TensorOps,
)
from .fallback import GenericBackend
from .registry import backend_of, get_backend, list_backends, register_backend

__all__ = [
    "ActivationOps",
    "AnyAttnError",
    "ArgumentError",
    "ArgumentTypeError",
    "AttentionOps",
    "Backend",
    "BackendUnavailableError",
    "GenericBackend",
    "KVCache",
    "KVCacheOps",
    "Kernel",
    "KernelDeclinedError",
    "ModuleOps",
    "OutOfMemoryError",
    "OutOfRangeError",
    "Primitives",
    "TensorOps",
    "alibi_slopes",
    "backend_of",
    "get_backend",
    "list_backends",
    "register_backend",
]
