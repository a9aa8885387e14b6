"""Declares the SIMD extension; everything else is in pyproject.toml."""

import copy
import os
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

simd = Extension(
    "anyattn.backends.cpu._simd",
    sources=sorted(glob("backends/cpu/simd/**/*.cpp", recursive=True)),
    depends=sorted(glob("backends/cpu/simd/**/*.h", recursive=True)),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    # -fno-wrapv undoes a flag of Python's own that keeps compilers from simplifying index maths.
    extra_compile_args=["-std=c++17", "-O3", "-g0", "-fno-wrapv", "-fvisibility=hidden"],
    language="c++",
    extra_link_args=["-pthread"],
    py_limited_api=True,
    optional=True,  # Without a compiler the cpu backend runs on BLAS alone.
)


class Build(build_ext):
    """Compiles the files side by side, and leaves out an instruction set that fails to compile."""

    def build_extension(self, extension: Extension) -> None:
        def object_of(source: str) -> str | None:
            try:
                return self.compile(extension, source)
            except CompileError as error:
                if not re.search(r"_(avx|neon)\w*\.cpp$", source):
                    raise
                self.warn(f"leaving out {source}, and its instruction set with it: {error}")
                return None

        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            objects = [x for x in pool.map(object_of, extension.sources) if x]
        self.link(extension, objects)

    def compile(self, extension: Extension, source: str) -> str:
        macros, flags = extension.define_macros, extension.extra_compile_args
        return self.compiler.compile([source], self.build_temp, macros, extra_postargs=flags)[0]

    def link(self, extension: Extension, objects: list[str]) -> None:
        compiled = copy.copy(extension)
        compiled.sources, compiled.extra_objects, compiled.depends = [], objects, objects
        super().build_extension(compiled)


class BuildWithZig(Build):
    """For Windows, where MSVC lacks the vector types and MinGW's GCC misaligns them on the stack.

    Zig's package is a whole Clang, which pip installs for the build.
    """

    def compile(self, extension: Extension, source: str) -> str:
        target = str(Path(self.build_temp, Path(source).stem + ".obj"))
        macros = [f"-D{name}={value}" for name, value in extension.define_macros]
        flags = *extension.extra_compile_args, *macros, f"-I{sysconfig.get_path('include')}"
        self.zig(*flags, "-c", source, "-o", target)
        return target

    def link(self, extension: Extension, objects: list[str]) -> None:
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        python = Path(sys.base_prefix, "libs", "python3.lib")
        self.zig("-shared", "-s", "-O3", "-o", str(target), *objects, str(python))

    def zig(self, *arguments: str) -> None:
        processor = "aarch64" if sysconfig.get_platform() == "win-arm64" else "x86_64"
        command = [sys.executable, "-m", "ziglang", "c++", "-target", f"{processor}-windows-gnu"]
        if subprocess.call([*command, *arguments]):
            raise CompileError("zig could not compile the extension")


setup(
    ext_modules=[simd],
    cmdclass={"build_ext": BuildWithZig if sys.platform == "win32" else Build},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
