"""Hands attention calls to our kernels, whose source is in `../msl/`.

Options are arguments at run time, so a kernel is compiled only for each dtype and head size.
"""

import math
from collections.abc import Mapping
from functools import partial

import mlx.core as mx

from ....backend_api import Kernel
from ....backend_api.calls import AttentionCall
from ....backend_api.plan import AttentionPlan, plan_of
from ....backend_api.primitives import Shape
from ..primitives import MlxPrimitives
from ..programs import Launch, Launcher
from . import probes, schedule
from .inputs import inputs_of, unread
from .schedule import DECODE, MOST_DECODE_ROWS, PREFILL, Program
from .self_check import SelfCheck

FEATURES = frozenset({
    "causal", "window", "mask", "bias", "extra_bias", "alibi_slopes", "softcap", "sinks",
    "q_offset", "q_lengths", "kv_lengths", "pages", "return_lse", "codes", "key_positions",
    "cu_seqlens_q", "cu_seqlens_k", "block_table",
})  # fmt: skip

_MOST_INDICES = 2**30  # Kernels count rows, keys and columns in 32 bits, with room to spare.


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


class FusedAttention:
    def __init__(self, p: MlxPrimitives, launch: Launcher, self_check: SelfCheck) -> None:
        self._p, self._launch, self._self_check = p, launch, self_check

    def declines(self, program: Program, call: AttentionCall) -> str | None:
        if program is DECODE and _most_rows(call) > MOST_DECODE_ROWS:
            return f"is for at most {MOST_DECODE_ROWS} queries of each KV head's group"
        if max(math.prod(call.q.shape[:3]), *call.sizes) > _MOST_INDICES:
            return "counts in 32 bits, so takes no more than 2**30 rows, keys or columns"
        return self._failure(self._programs(program, call), call)

    def run(self, program: Program, call: AttentionCall) -> tuple[mx.array, mx.array]:
        return self._attend(self._programs(program, call), call)

    def _programs(self, program: Program, call: AttentionCall) -> tuple[Program, ...]:
        """PREFILL leaves a call's short sequences to DECODE, if that passes its self-check."""
        if program is DECODE or (call.cu_seqlens_q is None and call.q_lengths is None):
            return (program,)
        is_mixed = plan_of(call).derived("metal is mixed", schedule.is_mixed)
        if is_mixed and self._failure((DECODE,), call) is None:
            return DECODE, PREFILL
        return (program,)

    def _failure(self, programs: tuple[Program, ...], call: AttentionCall) -> str | None:
        """Checks each build once, and once more for each layout of sequences that it meets."""
        name, last = _kernel_name(programs[-1]), programs[-1:]
        widths = [program.width(call.sizes) for program in programs]
        build = call.dtype, _storage(call), widths[-1]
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
        p, sizes, dtype = self._p, call.sizes, call.q.dtype
        rows = sizes.batch, sizes.q_heads, sizes.queries
        out_shape = *rows, sizes.value_dim
        p.expect_room(out_shape, dtype)
        if 0 in rows:
            return p.full(out_shape, 0, call.dtype), p.full(rows, 0, "float32")

        plan = plan_of(call)
        inputs = inputs_of(p, call, plan)
        *early, last = plan.derived(programs, partial(schedule.stages, programs=programs))
        partials = [self._partials(stage, call, inputs) for stage in early]
        if len(partials) > 1:  # Keys are split only where there are few rows, so these are small.
            partials = [p.concat(partials, 0)]
        earlier = partials[0] if partials else unread(mx.float32)

        # Metal binds no empty buffer.
        outputs = {"out": ((*rows, sizes.value_dim or 1), dtype), "lse": (rows, mx.float32)}
        if last.program is None:
            merged = {"plan": last.table, "earlier": earlier}
            grid = last.threadgroups, schedule.MERGE_THREADS
            out, lse = self._launch(Launch("merge", (("T", dtype),), merged, outputs, *grid))
        else:
            out, lse, _ = self._launch(_launch_of(last, call, inputs, earlier, outputs))
        return out if sizes.value_dim else p.full(out_shape, 0, call.dtype), lse

    def _partials(
        self, stage: schedule.Stage, call: AttentionCall, inputs: dict[str, mx.array]
    ) -> mx.array:
        """`[lines, Dv + 2]`: for each split of each row, its sums, its maximum and its total."""
        shape = stage.partials, call.sizes.value_dim + 2
        self._p.expect_room(shape, mx.float32)
        outputs = {"partials": (shape, mx.float32)}
        return self._launch(_launch_of(stage, call, inputs, unread(mx.float32), outputs))[2]


def _launch_of(
    stage: schedule.Stage,
    call: AttentionCall,
    inputs: dict[str, mx.array],
    earlier: mx.array,
    written: Mapping[str, tuple[Shape, mx.Dtype]],
) -> Launch:
    program, dtype = stage.program, call.q.dtype
    assert program is not None
    template = ("T", dtype), ("KV", inputs["k"].dtype), ("WIDTH", program.width(call.sizes))
    # A kernel has all three outputs, whichever it writes.
    unwritten = {"out": ((1,), dtype), "lse": ((1,), mx.float32), "partials": ((1,), mx.float32)}
    inputs = {**inputs, "plan": stage.table, "earlier": earlier}
    outputs = {**unwritten, **written}
    return Launch(program.name, template, inputs, outputs, stage.threadgroups, program.threads)


def _kernel_name(program: Program) -> str:
    return f"msl-{program.name}"


def _most_rows(call: AttentionCall) -> int:
    """Of any one sequence and KV head."""
    sizes, queries = call.sizes, call.sizes.queries
    if call.cu_seqlens_q is not None:
        queries = plan_of(call).derived("most queries", _most_queries)
    return sizes.q_heads // sizes.kv_heads * queries


def _most_queries(plan: AttentionPlan) -> int:
    return int(plan.queries.max(initial=0))


def _storage(call: AttentionCall) -> str:
    return call.codes.codec if call.codes else call.pages.dtype if call.pages else call.dtype
