"""Tries each build of an attention kernel against the fallback, before its first real call.

Apple's compiler first sees our kernels on a user's machine. MLX would report its refusal only when
a result is read, and nothing would report a wrong answer.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from ....backend_api.calls import AttentionCall, AttentionGradients, AttentionVjpCall
from ....fallback.defaults import completed
from ....runtime.dispatch import Dispatcher
from ....runtime.self_check import Verdicts
from ..lazy import refuse_forked_child
from ..primitives import CpuPrimitives, on_host

Call = AttentionCall | AttentionVjpCall
Run = Callable[[Any], Any]
Bind = Callable[[Any], Run]
Probes = Callable[[Any], Iterable[Call]]

# Of a result's largest entry. This looks for faults, and leaves rounding to the conformance kit.
_TOLERANCES = {"float32": 2e-4, "float16": 4e-3, "bfloat16": 2e-2}


class SelfCheck:
    def __init__(self, reference: CpuPrimitives, machine: str) -> None:
        self._reference = Dispatcher("self-check", completed(reference), {})
        self._verdicts = Verdicts(machine)

    def failure(
        self, kernel: str, variant: Hashable, bind: Bind, probes: Probes, call: Call
    ) -> str | None:
        """Why `kernel` must decline, if it must. `variant` names the build that `call` needs."""
        refuse_forked_child()  # Another thread may have held the lock at the fork.
        return self._verdicts.of(kernel, variant, lambda: self._fault(bind, probes(call)))

    def _completed(self, probe: Call) -> Call:
        """A probe of the vjp comes without the forward pass's results."""
        if isinstance(probe, AttentionCall):
            return probe
        out, lse = self._reference.run("attention", probe.forward._replace(return_lse=True))
        return probe._replace(out=out, lse=lse)

    def _fault(self, bind: Bind, probes: Iterable[Call]) -> str | None:
        for probe in map(self._completed, probes):
            op = "attention_vjp"
            names: tuple[str, ...] = AttentionGradients._fields
            if isinstance(probe, AttentionCall):
                op, names = "attention", ("output", "lse")[: 1 + probe.return_lse]
            wanted = _on_host(names, self._reference.run(op, probe))
            try:
                results = _on_host(names, bind(probe)(probe))
            except (RuntimeError, ValueError) as error:  # As MLX reports what Metal refuses.
                return f"it can't be run ({error})"
            for name, right in wanted.items():
                got, tolerance = results[name], _TOLERANCES[right.dtype.name]
                got, right = got.astype(np.float64), right.astype(np.float64)
                allowed = tolerance * np.abs(right[np.isfinite(right)]).max(initial=1)
                if not np.allclose(got, right, rtol=0, atol=allowed, equal_nan=True):
                    return f"its {name} disagrees with the fallback's"
        return None


def _on_host(names: tuple[str, ...], results: Any) -> dict[str, Any]:
    return {name: on_host(x) for name, x in zip(names, results, strict=False) if x is not None}
