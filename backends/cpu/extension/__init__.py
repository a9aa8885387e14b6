"""Loads the SIMD extension, whose source is in `../simd/`."""

import importlib
import os
import sys
from typing import Any, SupportsIndex

from ....backend_api import BackendUnavailableError, Kernel
from ..primitives import NumpyPrimitives
from . import attention, elementwise, images, layers, reductions

_ADVICE = {
    "darwin": "run `xcode-select --install`",
    "win32": "run `pip install ziglang`, as MSVC can't build it",
}


def load(threads: SupportsIndex) -> tuple[NumpyPrimitives, list[Kernel], str]:
    """The primitives, any SIMD kernels, and what `anyattn info` should say of them."""
    try:
        extension = importlib.import_module(".._simd", __package__)
    except ImportError as error:
        return (
            NumpyPrimitives(),
            [],
            (
                f"BLAS only, as the SIMD extension is missing ({error}); "
                f"{_ADVICE.get(sys.platform, 'install GCC or Clang')}, then reinstall anyattn"
            ),
        )
    builds = extension.builds().split()
    if not builds:
        return NumpyPrimitives(), [], "BLAS only, as this processor has neither AVX2 nor NEON"
    build = os.environ.get("ANYATTN_SIMD") or builds[0]
    if build not in builds:
        raise BackendUnavailableError(
            f"ANYATTN_SIMD is {build!r}; this processor can run {', '.join(builds)}"
        )
    how = extension, builds.index(build), threads
    return elementwise.SimdPrimitives(*how), kernels(*how), f"SIMD ({build})"


def kernels(extension: Any, build: int, threads: SupportsIndex) -> list[Kernel]:
    modules = attention, layers, elementwise, reductions, images
    return [kernel for module in modules for kernel in module.kernels(extension, build, threads)]
