"""Our MSL files as MLX kernels, and how one is launched on Metal."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from ...backend_api.primitives import Shape

SOURCES = Path(__file__).parent / "msl"
DEVICE_ELEMENTS = 8
"""MLX declares a smaller input `constant`, and our kernels take only `device` pointers."""
_BODY_MARK = "// The kernel's body\n"


class Launch(NamedTuple):
    """One run of a kernel. Each input has at least `DEVICE_ELEMENTS` elements."""

    program: str  # a file of SOURCES, without its suffix
    template: tuple[tuple[str, Any], ...]
    inputs: dict[str, mx.array]
    outputs: dict[str, tuple[Shape, mx.Dtype]]
    threadgroups: tuple[int, int, int]
    threads: int  # in each


Launcher = Callable[[Launch], list[mx.array]]


def launch_on_gpu(launch: Launch) -> list[mx.array]:
    kernel = _kernel(SOURCES, launch.program, tuple(launch.inputs), tuple(launch.outputs))
    x, y, z = launch.threadgroups
    outputs: list[mx.array] = kernel(
        inputs=list(launch.inputs.values()),
        template=list(launch.template),
        grid=(x * launch.threads, y, z),
        threadgroup=(launch.threads, 1, 1),
        output_shapes=[shape for shape, _ in launch.outputs.values()],
        output_dtypes=[dtype for _, dtype in launch.outputs.values()],
        stream=mx.gpu,
    )
    return outputs


@functools.cache
def _kernel(folder: Path, program: str, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Any:
    """MLX writes the kernel's signature itself, between a file's functions and its body."""

    def text(name: str) -> str:
        return (folder / f"{name}.metal").read_text("utf-8")

    functions, body = text(program).split(_BODY_MARK)
    if program != "merge":
        functions, body = text("common") + functions, text("arrays") + body
    return mx.fast.metal_kernel(
        name=f"anyattn_{program}",
        input_names=inputs,
        output_names=outputs,
        header=text("plan") + text("spans") + functions,
        source=body,
        ensure_row_contiguous=False,
        compile_options={"math_mode": "safe"},  # The kernels rely on infinities and NaN.
    )
