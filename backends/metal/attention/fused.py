"""Hands attention calls to our kernels, whose source is in `../msl/`.

Options are arguments at run time, so a kernel is compiled only for each dtype and head size.
"""

import math
from collections.abc import Callable
from functools import partial

import mlx.core as mx

from ....backend_api import Kernel
from ....backend_api.calls import AttentionCall
from ....backend_api.plan import AttentionPlan, plan_of
from ..primitives import MLX_DTYPES, MlxPrimitives
from ..programs import Launcher
from . import probes, schedule
from .launches import Launches, storage_of
from .schedule import DECODE, MOST_DECODE_ROWS, PREFILL, Program
from .self_check import SelfCheck

FEATURES = frozenset({
    "causal", "window", "mask", "bias", "extra_bias", "alibi_slopes", "softcap", "sinks",
    "q_offset", "q_lengths", "kv_lengths", "pages", "return_lse", "codes", "key_positions",
    "cu_seqlens_q", "cu_seqlens_k", "block_table", "key_range", "block_mask", "block_size",
    "dropout_p", "seed", "key_centers",
})  # fmt: skip

_MOST_INDICES = 2**30  # Kernels count rows, keys and columns in 32 bits, with room to spare.

Attend = Callable[[AttentionCall], tuple[mx.array, mx.array]]


def kernels(p: MlxPrimitives, launch: Launcher, self_check: SelfCheck) -> list[Kernel]:
    fused = FusedAttention(p, launch, self_check)
    return [
        Kernel(
            name=_kernel_name(program),
            op=op,
            run=partial(fused.run, program),
            features=FEATURES,
            check=partial(fused.declines, program),
        )
        for op in ("attention", "cache_attention")
        for program in (DECODE, PREFILL)
    ]


class _Verdict:
    """On all the calls that share a plan, a dtype and a storage."""

    def __init__(self, refusal: str | None, programs: tuple[Program, ...] = ()) -> None:
        self.refusal, self.programs = refusal, programs
        self.attend: Attend | None = None
        """Prepared by the first call that runs."""


class FusedAttention:
    def __init__(self, p: MlxPrimitives, launch: Launcher, self_check: SelfCheck) -> None:
        self._p, self._launch, self._self_check = p, launch, self_check

    def declines(self, program: Program, call: AttentionCall) -> str | None:
        return self._verdict(program, call).refusal

    def run(self, program: Program, call: AttentionCall) -> tuple[mx.array, mx.array]:
        verdict = self._verdict(program, call)
        if verdict.attend is None:
            verdict.attend = self._prepared(verdict.programs, call)
        return verdict.attend(call)

    def _verdict(self, program: Program, call: AttentionCall) -> _Verdict:
        key = self, program.name, call.dtype, storage_of(call), len(self._self_check.failures)
        return plan_of(call).derived(key, lambda plan: self._judged(program, call, plan))

    def _judged(self, program: Program, call: AttentionCall, plan: AttentionPlan) -> _Verdict:
        sizes = call.sizes
        queries = int(plan.queries.max(initial=0)) if plan.is_packed else sizes.queries
        if program is DECODE and sizes.q_heads // sizes.kv_heads * queries > MOST_DECODE_ROWS:
            return _Verdict(f"is for at most {MOST_DECODE_ROWS} queries of each KV head's group")
        if max(math.prod(call.q.shape[:3]), *sizes) > _MOST_INDICES:
            return _Verdict("counts in 32 bits, so takes no more than 2**30 rows, keys or columns")
        # PREFILL leaves a call's short sequences to DECODE, if that passes its self-check.
        programs: tuple[Program, ...] = (program,)
        is_mixed = program is PREFILL and not plan.is_uniform and schedule.is_mixed(plan)
        if is_mixed and self._failure((DECODE,), call) is None:
            programs = DECODE, PREFILL
        return _Verdict(self._failure(programs, call), programs)

    def _failure(self, programs: tuple[Program, ...], call: AttentionCall) -> str | None:
        """Checks each build once, and once more for each layout of sequences that it meets."""
        name, last = _kernel_name(programs[-1]), programs[-1:]
        widths = [program.width(call.sizes) for program in programs]
        build = call.dtype, storage_of(call), widths[-1]
        check = self._self_check.failure
        failure = check(name, build, partial(self._attend, last), probes.for_msl, call)
        layout = [x for x in ("cu_seqlens_q", "block_table") if getattr(call, x) is not None]
        if failure or not (layout or len(programs) > 1):
            return failure
        variant = *build, *layout, *widths[:-1]
        return check(name, variant, partial(self._attend, programs), probes.for_layout, call)

    def _attend(
        self, programs: tuple[Program, ...], call: AttentionCall
    ) -> tuple[mx.array, mx.array]:
        return self._prepared(programs, call)(call)

    def _prepared(self, programs: tuple[Program, ...], like: AttentionCall) -> Attend:
        p, sizes, dtype = self._p, like.sizes, like.dtype
        rows = sizes.batch, sizes.q_heads, sizes.queries
        out_shape = *rows, sizes.value_dim
        p.expect_room(out_shape, MLX_DTYPES[dtype])
        if 0 in rows:
            return lambda call: (p.full(out_shape, 0, dtype), p.full(rows, 0, "float32"))
        launches = Launches(p, self._launch, programs, plan_of(like), dtype, storage_of(like))
        if sizes.value_dim == 0:
            return lambda call: (p.full(out_shape, 0, dtype), launches(call)[1])
        return launches


def _kernel_name(program: Program) -> str:
    return f"msl-{program.name}"
