"""Attention over a layer that has int4 on either side, as calls that know only of its codes.

q is turned into the axes of the stored keys, and the output back from those of the values. Both
stay in float32 meanwhile, since rounding a turned q would spread its outliers' error.
"""

from collections.abc import Hashable
from typing import Any

from ...backend_api.calls import AttentionCall, MergeCall
from ...backend_api.dtypes import working_dtype
from ...backend_api.errors import ArgumentError
from ...fallback.expr import Expr, concat
from ..dispatch import Dispatcher, Run
from .batch import Batch
from .copies import Copies
from .exact_parts import ExactParts
from .rotation import Rotations, rotate_on

Result = tuple[Any, Any]


class FourBits:
    """Serves the calls of one launch. It keeps none of their arrays, and not the batch."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        op: str,
        batch: Batch,
        call: AttentionCall,
        copies: Copies | None,
    ) -> None:
        if copies and call.seed is not None:
            raise ArgumentError("dropout_p is set, but a cache with int4 keys takes no dropout")
        self._dispatcher, self._op, self._rotate = dispatcher, op, rotate_on(dispatcher)
        self._runs: dict[Hashable, Run] = {}
        self._parts = None
        if copies and op == "cache_attention":  # A mass is taken from the codes alone.
            self._parts = ExactParts(dispatcher.primitives, batch, call, copies)

    def __call__(self, call: AttentionCall, turns: Rotations, copies: Copies | None) -> Any:
        p, parts, dtype = self._dispatcher.primitives, self._parts, working_dtype(call.dtype)
        q = Expr(p, call.q).cast(dtype).data
        wide: dict[str, Any] = {"dtype": dtype, "return_lse": call.return_lse or parts is not None}
        turned = wide | {"q": turns.turned(0, q, rotate=self._rotate)}
        results = [
            self._run(self._op, (number, call.key_centers is None), call._replace(**turned, **own))
            for number, own in enumerate(parts.of_codes if parts else [{}])
        ]
        if self._op != "cache_attention":
            return results[0]
        out, lse = self._merged(call, results)
        results = [(turns.turned(1, out, True, self._rotate), lse)]
        if parts and copies and parts.of_copies:
            k, v, _ = copies.section.keys_and_values(copies.layer, copies.planes)
            exact = wide | {"q": q, "k": k, "v": v} | parts.by_copy(call)
            for number, own in enumerate(parts.of_copies):
                results.append(self._run(self._op, number, call._replace(**own, **exact)))
                p.schedule(copies.planes, results[-1])
        out, lse = self._merged(call, results)
        return Expr(p, out).cast(call.dtype).data, lse

    def _run(self, op: str, key: Hashable, call: Any) -> Any:
        if (run := self._runs.get(key)) is None:
            run = self._runs[key] = self._dispatcher.route(op, call)
        return run(call)

    def _merged(self, call: AttentionCall, results: list[Result]) -> Result:
        merge = self._merged_with_max if call.return_max else self._merged_pair
        whole = results[0]
        for part in results[1:]:
            whole = merge(*whole, *part)
        return whole

    def _merged_pair(self, *operands: Any) -> Result:
        merged: Result = self._run("merge_attention", "merge", MergeCall(*operands))
        return merged

    def _merged_with_max(self, out_a: Any, both_a: Any, out_b: Any, both_b: Any) -> Result:
        a, b = (Expr(self._dispatcher.primitives, x) for x in (both_a, both_b))
        lse_a, lse_b = (x.slice(3, range(1)).reshape(*x.shape[:3]).data for x in (a, b))
        out, lse = self._merged_pair(out_a, lse_a, out_b, lse_b)
        largest = a.maximum(b).slice(3, range(1, 2))
        return out, concat([a.wrap(lse).reshape(*largest.shape), largest], 3).data
