"""Measures the cuda backend's host time for a layer of a decode step, on Linux with no GPU.

Triton compiles for sm_90, and its real launcher calls a stub driver. Tensors lie on the CPU.
`torch.cuda` and CuPy are stand-ins that do nothing, so their own time isn't counted.
With a GPU, run `anyattn bench --backend cuda step` instead.
"""

import argparse
import ctypes
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton

import anyattn
from anyattn.backends.cuda import assembly, gpu
from anyattn.backends.cuda.attention import self_check
from anyattn.benches.gpu import host_time
from anyattn.benches.suites import Bench


def load_stub(folder: Path) -> Any:
    headers = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
    source, library = Path(__file__).with_name("stub_libcuda.c"), folder / "libcuda.so.1"
    flags = "-shared", "-fPIC", "-O2", "-Wl,-soname,libcuda.so.1", f"-I{headers}"
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    triton.knobs.nvidia.libcuda_path = str(folder)
    return ctypes.CDLL(str(library))


@contextmanager
def rig(_: object) -> Iterator[host_time.Rig]:
    from triton.backends.nvidia.driver import CudaDriver

    nothing = nullcontext()
    card = SimpleNamespace(
        name="a stub", major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=0
    )
    cuda: dict[str, Any] = {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "get_device_properties": lambda index: card,
        "get_device_capability": lambda index: (9, 0),
        "device": lambda index: nothing,
        "set_device": lambda index: None,
        "is_current_stream_capturing": lambda: False,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch.version, "cuda", "13.0"),
        # These builtins give 0, and like torch's own functions they add no Python frame.
        mock.patch.multiple(
            torch._C, _cuda_getCurrentRawStream=abs, _cuda_getDevice=int, create=True
        ),
        mock.patch.multiple(
            gpu,
            _pinned_like=torch.empty_like,
            _lacks_cupy=lambda index: None,
            _cupy_stream=lambda index, stream: nothing,
            _cupy_kernel=lambda name: lambda grid, block, args: None,
        ),
        mock.patch.object(self_check, "PROVEN", {90}),  # Kernels that don't run would fail it.
    ):
        triton.runtime.driver.set_active(CudaDriver())
        device = gpu.Gpu(None)
        device.where = torch.device("cpu")
        yield host_time.Rig(assembly.assembled("cuda", device).as_strict())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    bench = Bench(anyattn.get_backend("cuda-emulated"), 1, parser.parse_args().rounds)
    suite = host_time.suite(rig, "on a stub driver")
    with tempfile.TemporaryDirectory() as folder:
        launches = ctypes.c_long.in_dll(load_stub(Path(folder)), "launches")
        print(suite.title)
        for work in suite.workloads:
            seconds = suite.measure(bench, work).seconds
            eager, replayed = (seconds[name] * 1e6 for name in ("a layer", "a layer, replayed"))
            print(f"batch {work.batch}: {eager:.1f} µs a layer, and {replayed:.1f} replayed")
        print(f"The driver was given {launches.value} launches.")


if __name__ == "__main__":
    main()
