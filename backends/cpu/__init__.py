"""The `cpu` backend: NumPy arrays, fused SIMD attention, and BLAS for the rest."""

from typing import Any

from numpy.typing import NDArray

from ...backend_api import ArgumentError, Backend
from ...runtime.backend import GenericBackend
from ...runtime.threads import thread_count
from . import blas_attention, extension, numpy_kernels


def create(device: str | None = None) -> Backend[NDArray[Any]]:
    if device not in (None, "cpu", "0"):
        raise ArgumentError(f"device is {device!r}; the cpu backend has only one, so leave it out")
    threads = thread_count()
    primitives, simd_kernels, path = extension.load(threads)
    details = {"attention": path, "threads": str(int(threads))}
    if simd_kernels:
        details["batch-invariant attention"] = "simd"
    return GenericBackend(
        primitives,
        name="cpu",
        kernels=[*simd_kernels, *blas_attention.KERNELS, *numpy_kernels.KERNELS],
        details=details,
        invariant_primitives=True,
    )
