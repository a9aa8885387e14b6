"""The extension, rebuilt: under sanitizers, for other processors, and for other systems."""

import ctypes
import functools
import shutil
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, compress
from pathlib import Path

import numpy as np
import pytest
from helpers import IS_THOROUGH, ROOT, asan_environment, need, part, python

import anyattn
from anyattn.backends.cpu import _simd, extension
from anyattn.conformance import cases
from anyattn.conformance.runner import DECLINED, PASSED, Profile, outcome, runs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses GCC's tools for Linux")
SOURCES = sorted((ROOT / "backends/cpu/simd").rglob("*.cpp"))
EMULATION = ROOT / "tests/backends/cpu/emulation"


def compiled(command, folder, sources=SOURCES):
    objects = [folder / f"{source.stem}.o" for source in sources]
    pairs = zip(sources, objects, strict=True)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(subprocess.check_call, ([*command, "-c", s, "-o", o] for s, o in pairs)))
    return objects


def importing(folder, script, **environment):
    """Environment variables under which every Python process imports another build.

    setup.py makes it, with this shell script for a compiler.
    """
    compiler = folder / "compiler"
    compiler.write_text(f"#!/bin/sh\n{script}\n")
    compiler.chmod(0o755)
    folders = "--build-lib", folder, "--build-temp", folder / "objects"
    made = python("setup.py", "build_ext", *folders, cwd=ROOT, CC=compiler, CXX=compiler)
    library = folder / "_simd.abi3.so"
    built = folder / "anyattn/backends/cpu" / library.name
    assert built.exists(), made.stderr[-5000:]
    built.rename(library)
    shutil.rmtree(folder / "anyattn")
    (folder / "sitecustomize.py").write_text(
        "import sys, _simd\nsys.modules['anyattn.backends.cpu._simd'] = _simd"
    )
    environment["PYTHONPATH"] = folder
    where = python(
        "-c", "from anyattn.backends.cpu import _simd; print(_simd.__file__)", **environment
    )
    assert where.stdout.strip() == str(library)
    return environment


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """Its compiler fails on the instruction sets that this processor lacks."""
    others = {"avx2", "avx512", "avx512_bf16", "neon", "neon_bf16"} - {*_simd.builds().split()}
    script = f"""case "$*" in
        {"|".join(f"*_{name}.cpp*" for name in others)}) exit 1;;
        *) g++ "$@" -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all;;
    esac"""
    return importing(tmp_path_factory.mktemp("sanitized"), script, **asan_environment())


def test_no_build_that_this_processor_can_run_was_left_out():
    assert _simd.builds() == _simd.processor_sets()


@pytest.mark.parametrize("name", _simd.builds().split())
def test_the_kit_under_sanitizers(sanitized, name):
    # A processor's builds share most of their code, so they share the dtypes too.
    runs = "bfloat16-simd]" if name.endswith("bf16") else "-simd]"
    if "avx512" in _simd.builds():
        runs = {"avx512": "float32-simd]", "avx2": "[float16-simd]"}.get(name, runs)
    args = "-m", "anyattn", "conformance", "cpu", "--jobs", 1, "-k", runs, *part(2)
    python(*args, ANYATTN_SIMD=name, ANYATTN_NUM_THREADS=3, **sanitized)


def test_bad_arguments_under_sanitizers(sanitized):
    python(
        "-m",
        "pytest",
        "-q",
        "-s",
        "tests/backends/cpu/test_extension_arguments.py",
        "tests/backends/cpu/test_mod_arguments.py",
        cwd=ROOT,
        **sanitized,
    )


@pytest.mark.skipif("avx2" not in _simd.builds(), reason="the stand-ins are made of AVX2")
@pytest.mark.skipif("avx512_bf16" in _simd.builds(), reason="the kit runs on the real ones")
def test_the_avx512_bf16_build_on_instructions_in_software(tmp_path):
    simd, stand_in = ROOT / "backends/cpu/simd", ROOT / "tests/backends/cpu/avx512_stand_in.h"
    script = f"""case "$*" in
        *_avx2.cpp*) exit 1;;
        *processor.cpp*) g++ "$@" -Dprocessor_sets=unused;;
        *) g++ "$@" -O1 -Wno-psabi -mavx2 -mfma -mf16c -I{simd} -include {stand_in};;
    esac"""
    environment = importing(tmp_path, script)
    assert "SIMD (avx512_bf16)" in python("-m", "anyattn", "info", **environment).stdout
    python("-m", "anyattn", "conformance", "cpu", "-k", "bfloat16-simd]", **environment)


@pytest.mark.parametrize(
    ("target", "level"),
    [("x86_64-windows-gnu", "-O3"), ("aarch64-macos", "-O3"), ("x86_64-macos", "-O0")],
)
def test_a_new_clang_compiles_it_for_other_systems(tmp_path, target, level):
    """.ci/installs does so with an old Clang."""
    command = sys.executable, "-m", "ziglang", "c++", "-std=c++17", level, "-g0", "-target", target
    # The kernels themselves know only the processor, so each is compiled for one system.
    is_new = [target != "x86_64-macos" or "_avx" not in source.name for source in SOURCES]
    objects = compiled([*command, f"-I{EMULATION}"], tmp_path, [*compress(SOURCES, is_new)])
    assert all(map(Path.exists, objects))


class Emulated:
    """Calls the extension in another process, in the format that emulation/Python.h reads."""

    def __init__(self, process):
        self.process, self.lock = process, threading.Lock()

    def __getattr__(self, name):
        return functools.partial(self.call, name)

    def call(self, method, dictionary=(), /, **arguments):
        arguments.update(dictionary)
        with self.lock:
            self.process.stdin.write(self.encode(method) + struct.pack("<q", len(arguments)))
            self.process.stdin.write(b"".join(map(self.encode, chain(*arguments.items()))))
            self.process.stdin.flush()
            for array in arguments.values():
                if self.process.stdout.read(1) == b"\1":  # It was written to.
                    low, high = np.lib.array_utils.byte_bounds(array) if array.size else (0, 0)
                    ctypes.memmove(low, self.process.stdout.read(high - low), high - low)

    @staticmethod
    def encode(x):
        if x is None:
            return b"n"
        if isinstance(x, str):
            return b"s" + struct.pack("<q", len(x)) + x.encode()
        if not isinstance(x, np.ndarray):
            return (
                struct.pack("<cd", b"f", x) if isinstance(x, float) else struct.pack("<cq", b"i", x)
            )
        low, high = np.lib.array_utils.byte_bounds(x) if x.size else [x.ctypes.data] * 2
        header = x.ndim, *x.shape, *x.strides, x.itemsize, x.nbytes, x.ctypes.data - low, high - low
        return struct.pack(f"<c{len(header)}q", b"a", *header) + ctypes.string_at(low, high - low)


def passed_runs(*command, only=""):
    """Run the quick tier's SIMD cases whose names have `only` on the program, and count them."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        simd = extension.Simd(Emulated(process), build=0, threads=2)
        primitives, kernels = extension.SimdPrimitives(simd), extension.kernels(simd)
        be = anyattn.GenericBackend(primitives, name="emulated", kernels=kernels)
        profile = Profile.of(be)
        chosen = [run for case in cases() for run in runs(profile, case) if run.kernel == "simd"]
        chosen += [
            run for case in cases() if case.stage == "primitives" for run in runs(profile, case)
        ]
        chosen = [run for run in chosen if only in str(run)][:: 1 if IS_THOROUGH else 2]
        outcomes = {str(run): outcome(be, run) for run in chosen}
    assert not {name: x for name, x in outcomes.items() if x.status not in (PASSED, DECLINED)}
    assert process.returncode == 0
    return sum(x.status == PASSED for x in outcomes.values())


def test_the_neon_builds_under_qemu(tmp_path):
    need("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu")
    need("qemu-aarch64", "qemu-user")
    usual_on_graviton = "-O2", "-D_FORTIFY_SOURCE=2", "-mcpu=neoverse-n1"
    command = "aarch64-linux-gnu-g++", "-std=c++17", "-pthread", *usual_on_graviton
    objects, program = compiled([*command, f"-I{EMULATION}"], tmp_path), tmp_path / "neon"
    subprocess.check_call([*command, "-static", *objects, "-o", program])
    assert passed_runs("qemu-aarch64", "-cpu", "neoverse-n1", program) > 1000
    assert passed_runs("qemu-aarch64", "-cpu", "max", program, only="bfloat16-simd") > 150
