"""MLX's own attention, for the calls on which it keeps the contract."""

import math

import mlx.core as mx

from ....backend_api import Kernel
from ....backend_api.calls import AttentionCall, AttentionSizes
from ....backend_api.plan import plan_of
from ..primitives import MlxPrimitives
from . import probes
from .self_check import SelfCheck

NAME = "sdpa"
_FEW_QUERIES = 8  # Up to here, MLX uses its vector kernel.
_MOST_CPU_SCORES = 2**24


def kernel(p: MlxPrimitives, self_check: SelfCheck, has_tf32: bool) -> Kernel:
    """It takes no mask, lengths or offset: a row that sees no key would get the mean of V."""
    is_fused = p.device == mx.Device(mx.gpu)

    def run(call: AttentionCall) -> tuple[mx.array, None]:
        plan = plan_of(call)
        left, right = plan.left, plan.right
        out = mx.fast.scaled_dot_product_attention(
            call.q,
            call.k,
            call.v,
            scale=call.scale,
            mask="causal" if right == 0 else None,
            window_size=-1 if left is None or left >= call.sizes.keys else left + 1,
            # Under mx.grad, MLX would rather hold all the scores.
            force_fused=is_fused and call.sizes.queries > _FEW_QUERIES,
            stream=p.device,
        )
        return p.fitting(out), None

    def declines(call: AttentionCall) -> str | None:
        sizes, plan = call.sizes, plan_of(call)
        left, right = plan.left, plan.right
        if 0 in sizes or not _has_fused_kernel(sizes):
            return "MLX has no fused kernel for these sizes"
        if right not in (0, left):
            return "takes a window only if it is causal or symmetric"
        if right is not None and sizes.queries > sizes.keys:
            return "a query that sees no key would get the mean of V"
        if has_tf32 and call.dtype == "float32" and sizes.queries > _FEW_QUERIES:
            return "on this GPU, MLX rounds float32 to TF32 unless MLX_ENABLE_TF32 is 0"
        if not is_fused and call.dtype != "float32":
            return "on the CPU, MLX computes scores in half precision, where they overflow"
        if not is_fused and math.prod(call.q.shape[:3]) * sizes.keys > _MOST_CPU_SCORES:
            return "on the CPU, MLX holds all the scores at once"
        if not is_fused and sizes.head_dim > 128:
            return "on the CPU, MLX sums a head in order, which loses accuracy beyond 128 terms"
        variant = call.dtype, sizes.head_dim, sizes.queries <= _FEW_QUERIES
        return self_check.failure(NAME, variant, run, probes.for_sdpa, call)

    return Kernel(name=NAME, op="attention", run=run, features={"causal", "window"}, check=declines)


def _has_fused_kernel(sizes: AttentionSizes) -> bool:
    if sizes.head_dim != sizes.value_dim:
        return False
    if sizes.queries > _FEW_QUERIES:
        return sizes.head_dim in (64, 80, 128)
    rows = sizes.q_heads // sizes.kv_heads * sizes.queries
    return sizes.head_dim in (64, 96, 128, 256) and sizes.queries <= sizes.keys and rows <= 32
