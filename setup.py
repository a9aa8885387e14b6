"""Declares the SIMD extension; everything else is in pyproject.toml."""

import subprocess
import sys
import sysconfig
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
    extra_link_args=["-pthread"],
    py_limited_api=True,
    optional=True,  # Without a compiler the cpu backend runs on BLAS alone.
)


class BuildWithZig(build_ext):
    """For Windows, where MSVC lacks the vector types and MinGW's GCC misaligns them on the stack.

    Zig's package is a whole Clang, which pip installs for the build.
    """

    def build_extension(self, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        processor = "aarch64" if sysconfig.get_platform() == "win-arm64" else "x86_64"
        command = [sys.executable, "-m", "ziglang", "c++", "-shared", "-s", "-o", str(target)]
        command += ["-target", f"{processor}-windows-gnu", *extension.extra_compile_args]
        command += [f"-D{name}={value}" for name, value in extension.define_macros]
        command += [f"-I{sysconfig.get_path('include')}", *extension.sources]
        if subprocess.call([*command, str(Path(sys.base_prefix, "libs", "python3.lib"))]):
            raise CompileError("zig could not compile the extension")


setup(
    ext_modules=[simd],
    cmdclass={"build_ext": BuildWithZig} if sys.platform == "win32" else {},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
