"""MLX's own attention, for the calls on which it keeps the contract."""

import math
from typing import Any

import mlx.core as mx

from ....backend_api import Kernel
from ....backend_api.calls import AttentionCall, AttentionSizes
from ..primitives import MlxPrimitives
from . import probes
from .self_check import Run, SelfCheck

NAME = "sdpa"
_FEW_QUERIES = 8
"""Up to here, MLX uses its vector kernel on a GPU, and that reads no hidden key."""
_ROWS_WORTH_A_COPY = 64
_MOST_CPU_SCORES = 2**24


def kernel(p: MlxPrimitives, self_check: SelfCheck, has_tf32: bool) -> Kernel:
    """It takes no mask, lengths or offset: a row that sees no key would get the mean of V."""
    bind = _Sdpa(p, self_check, has_tf32).bind
    return Kernel(name=NAME, op="attention", bind=bind, features={"causal", "window"}, trusted=True)


class _Sdpa:
    def __init__(self, p: MlxPrimitives, self_check: SelfCheck, has_tf32: bool) -> None:
        self._p, self._self_check, self._has_tf32 = p, self_check, has_tf32
        self._is_fused = p.device == mx.Device(mx.gpu)
        self._defused = p.fused(_defused)

    def bind(self, like: AttentionCall) -> Run | str:
        variant = like.dtype, like.sizes.head_dim, like.sizes.queries <= _FEW_QUERIES
        return (
            self._refusal(like)
            or self._self_check.failure(NAME, variant, self._bound, probes.for_sdpa, like)
            or self._bound(like)
        )

    def _refusal(self, call: AttentionCall) -> str | None:
        sizes, (left, right), is_fused = call.sizes, _band(call), self._is_fused
        if 0 in sizes or not _has_fused_kernel(sizes):
            return "MLX has no fused kernel for these sizes"
        if right not in (0, left):
            return "takes a window only if it is causal or symmetric"
        if right is not None and sizes.queries > sizes.keys:
            return "a query that sees no key would get the mean of V"
        if is_fused and self._must_defuse(call) and _rows(sizes) < _ROWS_WORTH_A_COPY:
            return "to keep hidden keys out it would copy K and V, which so few queries don't repay"
        if self._has_tf32 and call.dtype == "float32" and sizes.queries > _FEW_QUERIES:
            return "on this GPU, MLX rounds float32 to TF32 unless MLX_ENABLE_TF32 is 0"
        if not is_fused and call.dtype != "float32":
            return "on the CPU, MLX computes scores in half precision, where they overflow"
        if not is_fused and math.prod(call.q.shape[:3]) * sizes.keys > _MOST_CPU_SCORES:
            return "on the CPU, MLX holds all the scores at once"
        if not is_fused and sizes.head_dim > 128:
            return "on the CPU, MLX sums a head in order, which loses accuracy beyond 128 terms"
        return None

    def _must_defuse(self, call: AttentionCall) -> bool:
        queries = call.sizes.queries
        hides_keys = _window_size(call) > 0 or (_band(call)[1] == 0 and queries > 1)
        return hides_keys and not (self._is_fused and queries <= _FEW_QUERIES)

    def _bound(self, like: AttentionCall) -> Run:
        p, sizes, window_size = self._p, like.sizes, _window_size(like)
        p.expect_room(like.q.shape, like.q.dtype)
        must_defuse = self._must_defuse(like)
        first_seen = max(0, sizes.keys - sizes.queries - window_size + 1) if window_size > 0 else 0
        options: dict[str, Any] = {
            "scale": like.scale,
            "mask": "causal" if _band(like)[1] == 0 else None,
            "window_size": window_size,
            # Under mx.grad, MLX would rather hold all the scores.
            "force_fused": self._is_fused and sizes.queries > _FEW_QUERIES,
            "stream": p.device,
        }

        def run(call: AttentionCall) -> tuple[mx.array, None]:
            k, v = call.k, call.v
            if must_defuse:
                with mx.stream(p.device):
                    k, v = self._defused(k[:, :, first_seen:], v[:, :, first_seen:])
            return mx.fast.scaled_dot_product_attention(call.q, k, v, **options), None

        return run


def _defused(k: mx.array, v: mx.array) -> tuple[mx.array, mx.array]:
    """MLX multiplies a hidden key's V by 0, which spreads inf and NaN, but it replaces the score.

    So such an entry of V becomes 0, and K gets a NaN that only the queries which see it show. A
    lazy graph can't first ask whether there is one.
    """
    is_finite = mx.abs(v) < math.inf
    return mx.where(is_finite, k, math.nan), mx.where(is_finite, v, 0)


def _band(call: AttentionCall) -> tuple[int | None, int | None]:
    left, right = call.window or (None, None)
    return left, 0 if call.causal else right


def _window_size(call: AttentionCall) -> int:
    """As MLX counts it, with -1 for none."""
    left = _band(call)[0]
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
