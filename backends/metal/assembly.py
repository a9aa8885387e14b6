"""Puts the two backends together. They differ only in MLX's device and in what launches MSL."""

import os
import re
from importlib.metadata import version

import mlx.core as mx

from ...backend_api import Backend, BackendUnavailableError
from . import mlx_kernels
from .attention import fused, sdpa
from .attention.self_check import SelfCheck
from .primitives import CpuPrimitives, MlxPrimitives
from .programs import Launcher, launch_on_gpu
from .transforms import MlxBackend


def on_gpu() -> Backend[mx.array]:
    if not mx.metal.is_available():
        raise BackendUnavailableError("MLX finds no Metal device")
    info = mx.device_info(mx.gpu)
    primitives = MlxPrimitives(mx.gpu, int(info["max_buffer_length"]))
    has_tf32 = _has_tf32(str(info["architecture"]))
    return _assembled("metal", str(info["device_name"]), primitives, launch_on_gpu, has_tf32)


def emulated(launch: Launcher) -> Backend[mx.array]:
    return _assembled("metal-emulated", "cpu", cpu_primitives(), launch)


def _has_tf32(architecture: str) -> bool:
    """From the M5 ("applegpu_g17g") on, MLX's float32 matrix products keep 10 bits by default."""
    generation = re.search(r"_g(\d+)", architecture)
    return bool(generation and int(generation[1]) >= 17 and mx.config.get("MLX_ENABLE_TF32", 1))


def cpu_primitives() -> CpuPrimitives:
    return CpuPrimitives(mx.cpu, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


def _assembled(
    name: str, device: str, primitives: MlxPrimitives, launch: Launcher, has_tf32: bool = False
) -> Backend[mx.array]:
    details = {"mlx": version("mlx")}
    if has_tf32:
        details["matmul"] = "float32 is rounded to TF32; set MLX_ENABLE_TF32=0 to prevent that"
    self_check = SelfCheck(cpu_primitives(), f"{name} on {device}, MLX {details['mlx']}")
    kernels = [
        sdpa.kernel(primitives, self_check, has_tf32),
        *fused.kernels(primitives, launch, self_check),
        *mlx_kernels.kernels(primitives),
    ]
    return MlxBackend(
        primitives,
        name=name,
        device=device,
        kernels=kernels,
        emulated=name != "metal",
        details=details,
        invariant_primitives=True,
    )
