"""Declares the SIMD extension; everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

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

setup(ext_modules=[simd], options={"bdist_wheel": {"py_limited_api": "cp311"}})
