"""Attention, KV caches and the tensor ops around them, with one meaning on every backend."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from . import mods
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
from .backend_api.alibi import alibi_slopes
from .backend_api.layers import ConvLayer, DeltaLayer, KVLayer, LatentLayer, TokenLayer
from .runtime.registry import backend_of, get_backend, list_backends, register_backend
from .runtime.threads import get_num_threads, set_num_threads

if TYPE_CHECKING:
    from .runtime.backend import GenericBackend
    from .tape import Tape
else:  # They would be two thirds of the time that the import takes.
    _LAZY = {"GenericBackend": ".runtime.backend", "Tape": ".tape"}

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'anyattn' has no attribute {name!r}")
        return getattr(_import_module(_LAZY[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})


__all__ = [
    "ActivationOps",
    "AnyAttnError",
    "ArgumentError",
    "ArgumentTypeError",
    "AttentionOps",
    "Backend",
    "BackendUnavailableError",
    "ConvLayer",
    "DeltaLayer",
    "GenericBackend",
    "KVCache",
    "KVCacheOps",
    "KVLayer",
    "Kernel",
    "KernelDeclinedError",
    "LatentLayer",
    "ModuleOps",
    "OutOfMemoryError",
    "OutOfRangeError",
    "Primitives",
    "Tape",
    "TensorOps",
    "TokenLayer",
    "alibi_slopes",
    "backend_of",
    "get_backend",
    "get_num_threads",
    "list_backends",
    "mods",
    "register_backend",
    "set_num_threads",
]
