"""Loads the SIMD extension, whose source is in `../simd/`."""

import importlib
import os
from typing import Any

from ....backend_api import BackendUnavailableError, Kernel
from . import attention, layers

MAX_THREADS = 1024


def load(threads: int) -> tuple[list[Kernel], str]:
    """The SIMD kernels if there are any, and what `anyattn info` should say of them."""
    try:
        extension = importlib.import_module(".._simd", __package__)
    except ImportError as error:
        return [], (
            f"BLAS only, as the SIMD extension is missing ({error}); "
            "install a C++17 compiler, then reinstall anyattn"
        )
    builds = extension.builds().split()
    if not builds:
        return [], "BLAS only, as this processor has neither AVX2 nor NEON"
    build = os.environ.get("ANYATTN_SIMD") or builds[0]
    if build not in builds:
        raise BackendUnavailableError(
            f"ANYATTN_SIMD is {build!r}; this processor can run {', '.join(builds)}"
        )
    return kernels(extension, builds.index(build), threads), f"SIMD ({build})"


def kernels(extension: Any, build: int, threads: int) -> list[Kernel]:
    modules = attention, layers
    return [kernel for module in modules for kernel in module.kernels(extension, build, threads)]


def thread_count() -> int:
    setting = os.environ.get("ANYATTN_NUM_THREADS")
    if not setting:
        # torchrun and job schedulers set OpenMP's variable to share the cores between processes.
        shared = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min((shared.isdecimal() and int(shared)) or cores or 1, MAX_THREADS)
    if not setting.strip().isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
        raise BackendUnavailableError(
            f"ANYATTN_NUM_THREADS is {setting!r}; it must be a whole number from 1 to {MAX_THREADS}"
        )
    return int(setting)
