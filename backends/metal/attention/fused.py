"""Hands attention calls to our kernels, whose source is in `../msl/`.

Options are arguments at run time, so a kernel is compiled only for each dtype and head size.
"""

import math
from functools import partial

from ....backend_api import Kernel
from ....backend_api.calls import AttentionCall, AttentionVjpCall
from ....backend_api.codes import EVERY_CODEC
from ....backend_api.plan import AttentionPlan
from ..primitives import MLX_DTYPES, MlxPrimitives
from ..programs import Launcher
from . import inputs, probes, schedule
from .launches import Launches, storage_of
from .schedule import DECODE, PREFILL, VJP, Program
from .self_check import Run, SelfCheck
from .vjp import Vjp

FEATURES = frozenset({
    "causal", "window", "mask", "bias", "extra_bias", "alibi_slopes", "softcap", "sinks",
    "q_offset", "q_lengths", "kv_lengths", "pages", "return_lse", "codes", "key_positions",
    "cu_seqlens_q", "cu_seqlens_k", "block_table", "key_range", "block_mask", "block_size",
    "dropout_p", "seed", "key_centers", "mods", "mod_origins", "return_max",
})  # fmt: skip

_CHECKED_APART = "cu_seqlens_q", "block_table", "key_indices"
_MOST_INDICES = 2**30  # Kernels count rows, keys and columns in 32 bits, with room to spare.


def kernels(p: MlxPrimitives, launch: Launcher, self_check: SelfCheck) -> list[Kernel]:
    fused = FusedAttention(p, launch, self_check)
    of_caches = {"pages", "codes", "key_positions", "key_centers", "block_table"}
    vjp = Kernel(
        name=_kernel_name(VJP),
        op="attention_vjp",
        bind=fused.bind_vjp,
        features=FEATURES - of_caches | {"d_lse"},
        trusted=True,
    )
    forward = [
        Kernel(
            name=_kernel_name(program),
            op=op,
            bind=partial(fused.bind, program),
            features=FEATURES | {"key_indices", "invariant"} if program is DECODE else FEATURES,
            codecs=EVERY_CODEC,
            trusted=True,
        )
        for op in ("attention", "cache_attention")
        for program in (DECODE, PREFILL)
    ]
    return [*forward, vjp]


class FusedAttention:
    def __init__(self, p: MlxPrimitives, launch: Launcher, self_check: SelfCheck) -> None:
        self._p, self._launch, self._self_check = p, launch, self_check

    def bind(self, program: Program, call: AttentionCall) -> Run | str:
        sizes, plan = call.sizes, AttentionPlan(call)
        queries = int(plan.queries.max(initial=0)) if plan.is_packed else sizes.queries
        rows = sizes.q_heads // sizes.kv_heads * queries
        most_rows, listed = schedule.most_decode_rows(sizes), inputs.listed_keys(call)
        if listed is not None:
            if inputs.has_wide_bias(call):
                return "beside key_indices, takes only one bias, in q's dtype"
        elif program is DECODE and not call.invariant and rows > most_rows:
            return f"is for at most {most_rows} queries of each KV head's group"
        if call.return_max and call.sinks is not None:
            return "does not handle return_max beside sinks"
        if reason := _too_large(call):
            return reason
        # PREFILL leaves a call's short sequences to DECODE, if that passes its self-check.
        programs: tuple[Program, ...] = (program,)
        is_mixed = program is PREFILL and not plan.is_uniform and schedule.is_mixed(plan)
        if is_mixed and self._failure((DECODE,), call) is None:
            programs = DECODE, PREFILL
        return self._failure(programs, call) or self._bound(programs, call, plan)

    def bind_vjp(self, call: AttentionVjpCall) -> Run | str:
        forward, bound = call.forward, partial(Vjp, self._p, self._launch)
        if 0 in forward.sizes:
            return "takes no empty array"
        build = forward.dtype, VJP.width(forward.sizes), forward.cu_seqlens_q is not None
        check = partial(self._self_check.failure, _kernel_name(VJP), build, bound, probes.for_vjp)
        return _too_large(forward) or check(call) or bound(call)

    def _failure(self, programs: tuple[Program, ...], call: AttentionCall) -> str | None:
        """Checks each build once, and once more for each layout of sequences that it meets."""
        name, last = _kernel_name(programs[-1]), programs[-1:]
        widths = [program.width(call.sizes) for program in programs]
        build = call.dtype, storage_of(call), widths[-1]
        check = self._self_check.failure
        failure = check(name, build, partial(self._bound, last), probes.for_msl, call)
        if call.mods is not None and not failure:
            failure = check(name, "mods", partial(self._bound, last), probes.for_mods, call)
        layout = [x for x in _CHECKED_APART if getattr(call, x) is not None]
        if failure or not (layout or len(programs) > 1):
            return failure
        variant = *build, *layout, *widths[:-1]
        return check(name, variant, partial(self._bound, programs), probes.for_layout, call)

    def _bound(
        self, programs: tuple[Program, ...], like: AttentionCall, plan: AttentionPlan | None = None
    ) -> Run:
        p, sizes, dtype = self._p, like.sizes, like.dtype
        rows = sizes.batch, sizes.q_heads, sizes.queries
        out_shape, lse_shape = (*rows, sizes.value_dim), like.lse_shape
        p.expect_room(out_shape, MLX_DTYPES[dtype])
        if 0 in rows:
            return lambda call: (p.full(out_shape, 0, dtype), p.full(lse_shape, 0, "float32"))
        launches = Launches(p, self._launch, programs, plan or AttentionPlan(like), like)
        if sizes.value_dim == 0:
            return lambda call: (p.full(out_shape, 0, dtype), launches(call)[1])
        return launches


def _too_large(call: AttentionCall) -> str | None:
    if max(math.prod(call.q.shape[:3]), *call.sizes, inputs.listed_keys(call) or 0) > _MOST_INDICES:
        return "counts in 32 bits, so takes no more than 2**30 rows, keys or columns"
    return None


def _kernel_name(program: Program) -> str:
    return f"msl-{program.name}"
