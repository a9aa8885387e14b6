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
_FEW_QUERIES = 8
"""Up to here, MLX uses its vector kernel on a GPU, and that reads no hidden key."""
_ROWS_WORTH_A_COPY = 64
_MOST_CPU_SCORES = 2**24


def kernel(p: MlxPrimitives, self_check: SelfCheck, has_tf32: bool) -> Kernel:
    """It takes no mask, lengths or offset: a row that sees no key would get the mean of V."""
    is_fused = p.device == mx.Device(mx.gpu)
    defused = p.fused(_defused)

    def must_defuse(call: AttentionCall) -> bool:
        queries = call.sizes.queries
        hides_keys = _window_size(call) > 0 or (plan_of(call).right == 0 and queries > 1)
        return hides_keys and not (is_fused and queries <= _FEW_QUERIES)

    def run(call: AttentionCall) -> tuple[mx.array, None]:
        k, v, sizes, window_size = call.k, call.v, call.sizes, _window_size(call)
        if must_defuse(call):
            first = max(0, sizes.keys - sizes.queries - window_size + 1) if window_size > 0 else 0
            with mx.stream(p.device):
                k, v = defused(k[:, :, first:], v[:, :, first:])
        out = mx.fast.scaled_dot_product_attention(
            call.q,
            k,
            v,
            scale=call.scale,
            mask="causal" if plan_of(call).right == 0 else None,
            window_size=window_size,
            # Under mx.grad, MLX would rather hold all the scores.
            force_fused=is_fused and sizes.queries > _FEW_QUERIES,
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
        if is_fused and must_defuse(call) and _rows(sizes) < _ROWS_WORTH_A_COPY:
            return "to keep hidden keys out it would copy K and V, which so few queries don't repay"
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


def _defused(k: mx.array, v: mx.array) -> tuple[mx.array, mx.array]:
    """MLX multiplies a hidden key's V by 0, which spreads inf and NaN, but it replaces the score.

    So such an entry of V becomes 0, and K gets a NaN that only the queries which see it show. A
    lazy graph can't first ask whether there is one.
    """
    is_finite = mx.abs(v) < math.inf
    return mx.where(is_finite, k, math.nan), mx.where(is_finite, v, 0)


def _window_size(call: AttentionCall) -> int:
    """As MLX counts it, with -1 for none."""
    left = plan_of(call).left
    return -1 if left is None or left >= call.sizes.keys else left + 1


def _rows(sizes: AttentionSizes) -> int:
    return sizes.q_heads // sizes.kv_heads * sizes.queries


def _has_fused_kernel(sizes: AttentionSizes) -> bool:
    if sizes.head_dim != sizes.value_dim:
        return False
    if sizes.queries > _FEW_QUERIES:
        return sizes.head_dim in (64, 80, 128)
    return (
        sizes.head_dim in (64, 96, 128, 256) and sizes.queries <= sizes.keys and _rows(sizes) <= 32
    )
