"""Attention's vjp, in two launches: one by rows for dq, and one by keys for dk and dv."""

import mlx.core as mx

from ....backend_api.calls import AttentionGradients, AttentionVjpCall
from ....backend_api.plan import AttentionPlan
from ....fallback.defaults import completed
from ....fallback.expr import Expr, concat
from ..primitives import MLX_DTYPES, MlxPrimitives
from ..programs import Launch, Launcher, Run
from . import inputs, schedule
from .launches import Outputs

_SHARED = [x for x in inputs.NAMES if x not in ("k_scales", "v_scales", "centers")]
_INPUTS = *_SHARED, "d_out", "totals", "plan"


class Vjp:
    """For calls that differ from `like` only in their arrays, and have no empty axis."""

    def __init__(self, p: MlxPrimitives, launcher: Launcher, like: AttentionVjpCall) -> None:
        forward, plan = like.forward, AttentionPlan(like.forward)
        self._own, self._p, self._inputs = p, completed(p), inputs.Inputs(p, plan, forward)
        dtype = MLX_DTYPES[forward.dtype]
        template = ("T", dtype), ("WIDTH", schedule.VJP.width(forward.sizes))
        by_rows, by_keys = schedule.vjp_stages(plan)

        def launch(name: str, stage: schedule.Stage, outputs: Outputs) -> Run:
            for shape, kind in outputs.values():
                p.expect_room(shape, kind)
            if not stage.threadgroups[1]:
                return lambda _: [mx.zeros(*x, stream=p.device) for x in outputs.values()]
            grid = stage.threadgroups, schedule.THREADS
            mods = self._inputs.mod_source
            run = launcher(Launch(name, template, _INPUTS, outputs, *grid, clears=True, mods=mods))
            return lambda arrays: run([*arrays, stage.table])

        totals = (*like.lse.shape, 4), mx.float32
        outputs: Outputs = {"dq": (forward.q.shape, dtype), "true_totals": totals}
        self._by_rows = launch("vjp_rows", by_rows, outputs)
        outputs = {"dk": (forward.k.shape, dtype), "dv": (forward.v.shape, dtype)}
        self._by_keys = launch("vjp_keys", by_keys, outputs)

    def __call__(self, call: AttentionVjpCall) -> AttentionGradients:
        named = dict(zip(inputs.NAMES, self._inputs.of(call.forward), strict=True))
        shared = [*(named[name] for name in _SHARED), inputs.bindable(self._own, call.d_out)]
        dq, totals = self._by_rows([*shared, inputs.bindable(self._own, self._totals(call))])
        dk, dv = self._by_keys([*shared, inputs.bindable(self._own, totals)])
        dsinks, sinks = None, call.forward.sinks
        if sinks is not None:
            by_head = Expr(self._p, totals).slice(3, range(3, 4)).sum(2).sum(0)
            dsinks = by_head.reshape(*sinks.shape).cast(self._p.dtype_of(sinks)).data
        return AttentionGradients(dq, dk, dv, None, dsinks)

    def _totals(self, call: AttentionVjpCall) -> mx.array:
        """As in vjp.metal. A d_out that isn't finite makes the sum, and the weights, NaN."""
        lse, d_out = Expr(self._p, call.lse), Expr(self._p, call.d_out).widened()
        lse, delta = lse.reshape(*lse.shape, 1), (d_out * Expr(self._p, call.out).widened()).sum(-1)
        if call.d_lse is not None:
            delta = delta - lse.wrap(call.d_lse).reshape(*lse.shape)
        totals: mx.array = concat([lse, (d_out * 0).sum(-1) + 1, delta], 3).data
        return totals
