"""Launches MSL kernels on the CPU, compiled as C++ against the headers in `shim/`.

The source is the very text that MLX would hand to Metal, with the signature that MLX generates.
"""

import ctypes
import hashlib
import os
import platform
import re
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ...backend_api import AnyAttnError
from ...backend_api.dtypes import dtype_name, numpy_dtype
from .primitives import from_host, on_host
from .programs import Launch, Run, launch_on_gpu

SHIM = Path(__file__).parent / "shim"
_FLAGS = "-std=c++14", "-fPIC", "-shared", "-fno-exceptions", "-fvisibility=hidden"

_PARAMETER = re.compile(r"^  (.+) (\w+) \[\[(buffer\(\d+\)|\w+)\]\]", re.MULTILINE)
_INSTANCE = re.compile(r"^template \[\[host_name.*decltype\((.+)\) .*$", re.MULTILINE)
_THREADGROUP_ARRAY = re.compile(r"^threadgroup (\w+) (\w+)\[(.+)\];", re.MULTILINE)

_running = threading.Lock()  # The shim's state is static.


class EmulationError(AnyAttnError, RuntimeError):
    """A kernel doesn't compile, or does what Metal forbids."""


class Translation(NamedTuple):
    source: str
    buffers: list[str]  # the kernel's parameters, in order


def metal_source(launch: Launch, inputs: Sequence[mx.array]) -> str:
    """While it exports a function, MLX generates a kernel's source even where there is no Metal."""

    def traced(*inputs: mx.array) -> list[mx.array]:
        return launch_on_gpu(launch)(list(inputs))

    records: list[dict[str, Any]] = []
    stand_ins = [mx.zeros(x.shape, x.dtype, stream=mx.cpu) for x in inputs]
    mx.export_function(records.append, traced, *stand_ins)
    return str(next(x["arguments"][1] for x in records if x.get("name") == "CustomKernel"))


def translated(source: str) -> Translation:
    """Drops the attributes, makes threadgroup arrays static, and adds a call of the kernel."""
    arguments, buffers = [], list[str]()
    for kind, name, attribute in _PARAMETER.findall(source):
        if attribute.startswith("buffer"):
            arguments.append(f"({kind})buffers[{len(buffers)}]")
            buffers.append(name)
        else:
            arguments.append(f"{attribute}()")
    call = rf"void shim::run_kernel() {{ \1({', '.join(arguments)}); }}"
    source = _PARAMETER.sub(r"  \1 \2", _INSTANCE.sub(call, source))
    source = source.replace("[[kernel]]", "static")  # Or ASan would not fence its arrays.
    source = _THREADGROUP_ARRAY.sub(r"THREADGROUP_ARRAY(\1, \2, \3);", source)
    return Translation(f'#include "metal.h"\n{source}', buffers)


def _refuse_derivative(*_: object) -> NoReturn:
    raise EmulationError("MLX can't differentiate an MSL kernel; use anyattn.mlx.attention")


class Emulator:
    """A `Launcher`. `compiler` is a command, and `backward` reverses the order of threads."""

    def __init__(
        self, compiler: Sequence[str], flags: Sequence[str] = ("-O1",), *, backward: bool = False
    ) -> None:
        self.backward = backward
        self._command = *compiler, *_FLAGS, *flags
        self._loaded: dict[object, tuple[Any, list[str]]] = {}

    def __call__(self, launch: Launch) -> Run:
        # Results made on the host would pass for constants, whose derivative is 0. Metal refuses.
        run: Any = mx.custom_function(lambda *inputs: self._run(launch, inputs))
        run.vjp(_refuse_derivative)
        run.jvp(_refuse_derivative)
        return lambda inputs: list(run(*inputs))

    def _run(self, launch: Launch, inputs: Sequence[mx.array]) -> list[mx.array]:
        buffers = {}
        for name, x in zip(launch.inputs, inputs, strict=True):
            host = buffers[name] = self.buffer_of(x)
            buffers[f"{name}_shape"] = np.array(host.shape, np.int32)
            buffers[f"{name}_strides"] = np.array(host.strides, np.int64) // host.itemsize
        for name, (shape, dtype) in launch.outputs.items():
            # NaN, so that an element which the kernel leaves out shows.
            filler = 0 if launch.clears else np.nan
            buffers[name] = np.full(shape, filler, numpy_dtype(dtype_name(dtype)))
        with _running:
            run_grid, names = self._load(launch, inputs)
            pointers = (ctypes.c_void_p * len(names))(*(buffers[x].ctypes.data for x in names))
            fault = run_grid(pointers, *launch.threadgroups, launch.threads, self.backward)
        if fault:
            raise EmulationError(f"in {launch.program}.metal, {fault.decode()}")
        return [from_host(buffers[name]) for name in launch.outputs]

    def buffer_of(self, x: mx.array) -> NDArray[Any]:
        return on_host(x)

    def _load(self, launch: Launch, inputs: Sequence[mx.array]) -> tuple[Any, list[str]]:
        key = launch.program, str(launch.template), launch.mods
        if key not in self._loaded:
            source, buffers = translated(metal_source(launch, inputs))
            run_grid = ctypes.CDLL(str(self._library(source))).run_grid
            run_grid.restype = ctypes.c_char_p
            self._loaded[key] = run_grid, buffers
        return self._loaded[key]

    def _library(self, source: str) -> Path:
        headers = [path.read_text("utf-8") for path in sorted(SHIM.glob("*.h"))]
        recipe = repr((platform.system(), platform.machine(), self._command, headers, source))
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "anyattn/metal")
        library = folder / f"{hashlib.sha256(recipe.encode()).hexdigest()[:32]}.so"
        if not library.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:  # Processes may race here.
                draft = Path(scratch, library.name)
                command = [*self._command, f"-I{SHIM}", "-x", "c++", "-", "-o", str(draft)]
                done = subprocess.run(command, input=source, capture_output=True, text=True)
                if done.returncode:
                    raise EmulationError(f"{command[0]} refused the kernel:\n{done.stderr}")
                draft.replace(library)
        return library
