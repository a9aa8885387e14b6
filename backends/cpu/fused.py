"""Hands attention calls to the SIMD extension, whose source is in `simd/`."""

import importlib
import os
import threading
from typing import Any

import numpy as np

from ...backend_api import BackendUnavailableError, Kernel
from ...backend_api.calls import AttentionCall
from .blas_attention import FEATURES, saturated
from .primitives import Array, name_of

MAX_THREADS = 1024

# `Dtype` in problem.h.
_CODES = {"float32": 0, "float16": 1, "bfloat16": 2, "float64": 3, "int8": 5, "fp8": 6}


def load(threads: int) -> tuple[list[Kernel], str]:
    """The SIMD kernels if there are any, and what `anyattn info` should say of them."""
    try:
        extension = importlib.import_module("._simd", __package__)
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
    return kernels(extension.attention, builds.index(build), threads), f"SIMD ({build})"


def kernels(extension_call: Any, build: int, threads: int) -> list[Kernel]:
    run = _Attention(extension_call, build, threads).run
    return [
        Kernel(name="simd", op=op, run=run, features=FEATURES, check=_declines)
        for op in ("attention", "cache_attention")
    ]


def thread_count() -> int:
    setting = os.environ.get("ANYATTN_NUM_THREADS")
    if not setting:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, MAX_THREADS)
    if not setting.strip().isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
        raise BackendUnavailableError(
            f"ANYATTN_NUM_THREADS is {setting!r}; it must be a whole number from 1 to {MAX_THREADS}"
        )
    return int(setting)


def _declines(call: AttentionCall) -> str | None:
    if call.q.itemsize == 8 or call.k.itemsize == 8:
        return "computes in float32, so float64 would lose precision"
    return None


class _Attention:
    def __init__(self, extension_call: Any, build: int, threads: int) -> None:
        self._call, self._build, self._threads = extension_call, build, threads

    def run(self, call: AttentionCall) -> tuple[Array, Array | None]:
        q, bias, extra_bias = call.q, call.bias, call.extra_bias
        pages, codes = call.pages, call.codes
        batch, heads, _, queries, keys, _, value_dim = call.sizes
        out = np.empty((batch, heads, queries, value_dim), q.dtype)
        lse = np.empty((batch, heads, queries), np.float32) if call.return_lse else None
        left, right = call.window or (None, None)
        is_long = batch * heads * queries * keys > 2**12
        self._call(
            self._build,
            self._threads,
            is_long and threading.current_thread() is threading.main_thread(),  # It hears Ctrl-C.
            q,
            call.k,
            call.v,
            out,
            lse,
            _CODES[call.dtype],
            _CODES[codes.codec if codes else pages.dtype if pages else call.dtype],
            call.scale,
            call.softcap or 0.0,
            -1 if left is None else left,
            0 if call.causal else -1 if right is None else right,
            call.mask,
            bias,
            0 if bias is None else _CODES[name_of(bias.dtype)],
            extra_bias,
            0 if extra_bias is None else _CODES[name_of(extra_bias.dtype)],
            None if call.alibi_slopes is None else saturated(call.alibi_slopes, np.float32),
            None if call.sinks is None else saturated(call.sinks, np.float32)[None],
            call.q_offset,
            call.q_lengths,
            call.kv_lengths,
            pages and pages.table,
            pages and pages.starts,
            pages.size if pages else 0,
            keys,
            *(codes.scales if codes else (None, None)),
            call.key_positions,
        )
        return out, lse
