"""Loads the SIMD extension, whose source is in `../simd/`."""

import importlib
import os
import sys
import warnings
from typing import SupportsIndex

import numpy as np

from ....backend_api import BackendUnavailableError, Kernel
from ....runtime.threads import cores_before_pinning
from ..primitives import NumpyPrimitives
from . import activations, attention, cache_write, images, layers, recurrent, reductions
from .calls import Simd
from .primitives import SimdPrimitives

_ADVICE = {
    "darwin": "run `xcode-select --install`",
    "win32": "run `pip install ziglang`, as MSVC can't build it",
}
_REINSTALL = "reinstall anyattn with pip's `--force-reinstall --no-cache-dir -v`"


def load(threads: SupportsIndex) -> tuple[NumpyPrimitives, list[Kernel], str]:
    """The primitives, any SIMD kernels, and what `anyattn info` should say of them."""
    try:
        extension = importlib.import_module(".._simd", __package__)
    except ImportError as error:
        advice = _ADVICE.get(sys.platform, "install GCC or Clang")
        return _blas_only(f"the SIMD extension is missing ({error}); {advice}, then {_REINSTALL}")
    builds = extension.builds().split()
    lost = ", ".join(name for name in extension.processor_sets().split() if name not in builds)
    if not builds:
        return _blas_only(
            f"{lost} failed to compile; set CXX to another compiler, then {_REINSTALL}"
            if lost
            else "this processor has neither AVX2 nor NEON; in a virtual machine, enable them"
        )
    note = f"; {lost} failed to compile" if lost else ""
    build = os.environ.get("ANYATTN_SIMD") or builds[0]
    if build not in builds:
        raise BackendUnavailableError(
            f"ANYATTN_SIMD is {build!r}; this processor can run {', '.join(builds)}{note}"
        )
    extension.set_worker_cores(cores=np.array(sorted(cores_before_pinning()), np.int32))
    simd = Simd(extension, builds.index(build), threads)
    return SimdPrimitives(simd), kernels(simd), f"SIMD ({build}){note}"


def _blas_only(reason: str) -> tuple[NumpyPrimitives, list[Kernel], str]:
    message = f"anyattn's cpu backend runs on BLAS only, which is much slower, as {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return NumpyPrimitives(), [], f"BLAS only, as {reason}"


def kernels(simd: Simd) -> list[Kernel]:
    modules = attention, cache_write, layers, activations, reductions, images, recurrent
    return [kernel for module in modules for kernel in module.kernels(simd)]
