"""Runs the CUDA C++ kernels as host code."""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

_lock = threading.Lock()
"""The build keeps its fibers in globals."""


@functools.cache
def compiler() -> str | None:
    return shutil.which(os.environ.get("CXX") or "c++")


@functools.cache
def _library() -> ctypes.CDLL:
    source = Path(__file__).with_name("host.cpp")
    # A fortified longjmp refuses to change stacks.
    flags = "-std=c++17", "-O1", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing"
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/kernels.so"
        command = [str(compiler()), *flags, str(source), "-o", built]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")
        return ctypes.CDLL(built)


def run(kernel: str, blocks: int, threads: int, words: Sequence[int]) -> None:
    with _lock:
        launch = getattr(_library(), f"launch_{kernel}")
        launch.restype = ctypes.c_char_p
        if fault := launch(blocks, threads, (ctypes.c_int64 * len(words))(*words), len(words)):
            raise RuntimeError(f"{kernel} can't run: {fault.decode()}")
