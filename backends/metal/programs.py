"""Our MSL files as MLX kernels, and how one is launched on Metal."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from ...backend_api.primitives import Shape

SOURCES = Path(__file__).parent / "msl"
DEVICE_ELEMENTS = 8
"""MLX declares a smaller input `constant`, and our kernels take only `device` pointers."""
_BODY_MARK = "// The kernel's body\n"
_MODS = "the mods' own functions"
_SCORING = "dropout", "common", "mod_ops", _MODS, "scores"
_PARTS = {
    "merge": ((), ()),
    "decode": ((*_SCORING, "centers"), ("arrays",)),
    "prefill": ((*_SCORING, "centers", "matrices"), ("arrays",)),
    **dict.fromkeys(("vjp_rows", "vjp_keys"), ((*_SCORING, "matrices", "vjp"), ("vjp_arrays",))),
}
"""For each kernel, the files that go before its functions, and before its body."""


class Launch(NamedTuple):
    """How a kernel is run, on whichever arrays."""

    program: str  # a file of SOURCES, without its suffix
    template: tuple[tuple[str, Any], ...]
    inputs: tuple[str, ...]
    outputs: dict[str, tuple[Shape, mx.Dtype]]
    threadgroups: tuple[int, int, int]
    threads: int  # in each
    clears: bool = False  # whether the outputs start as zeros
    mods: str = ""  # the source that attention/mods.py has written


Run = Callable[[list[mx.array]], list[mx.array]]
"""From the inputs to the outputs. Each input has at least `DEVICE_ELEMENTS` elements."""
Launcher = Callable[[Launch], Run]
"""Prepares a launch, which may then be run for each of a model's layers."""


def launch_on_gpu(launch: Launch) -> Run:
    kernel: Callable[..., list[mx.array]]
    kernel = _kernel(SOURCES, launch.program, launch.inputs, tuple(launch.outputs), launch.mods)
    (x, y, z), template = launch.threadgroups, list(launch.template)
    grid, threadgroup = (x * launch.threads, y, z), (launch.threads, 1, 1)
    shapes, dtypes = zip(*launch.outputs.values(), strict=True)
    return lambda inputs: kernel(
        inputs=inputs,
        template=template,
        grid=grid,
        threadgroup=threadgroup,
        output_shapes=shapes,
        output_dtypes=dtypes,
        init_value=0 if launch.clears else None,
        stream=mx.gpu,
    )


@functools.lru_cache(maxsize=1024)
def _kernel(
    folder: Path, program: str, inputs: tuple[str, ...], outputs: tuple[str, ...], mods: str
) -> Any:
    """MLX writes the kernel's signature itself, between a file's functions and its body."""

    def text(name: str) -> str:
        return mods if name == _MODS else (folder / f"{name}.metal").read_text("utf-8")

    functions, body = text(program).split(_BODY_MARK)
    headers, first_statements = _PARTS[program]
    return mx.fast.metal_kernel(
        name=f"anyattn_{program}_{hashlib.sha256(mods.encode()).hexdigest()[:16]}",
        input_names=inputs,
        output_names=outputs,
        header="".join(map(text, ("plan", "spans", *headers))) + functions,
        source="".join(map(text, first_statements)) + body,
        ensure_row_contiguous=False,
        compile_options={"math_mode": "safe"},  # The kernels rely on infinities and NaN.
    )
