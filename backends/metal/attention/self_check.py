"""Tries each build of an attention kernel against the fallback, before its first real call.

Apple's compiler first sees our kernels on a user's machine. MLX would report its refusal only when
a result is read, and nothing would report a wrong answer.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from ....backend_api.calls import AttentionCall
from ....fallback.attention.forward import attention
from ....fallback.defaults import completed
from ....runtime.dispatch import Dispatcher
from ....runtime.self_check import Verdicts
from ..lazy import refuse_forked_child
from ..primitives import CpuPrimitives, on_host

Run = Callable[[AttentionCall], tuple[Any, Any]]
Bind = Callable[[AttentionCall], Run]
Probes = Callable[[AttentionCall], Iterable[AttentionCall]]

# Of a result's largest entry. This looks for faults, and leaves rounding to the conformance kit.
_TOLERANCES = {"float32": 2e-4, "float16": 4e-3, "bfloat16": 2e-2}


class SelfCheck:
    def __init__(self, reference: CpuPrimitives, machine: str) -> None:
        self._reference = Dispatcher("self-check", completed(reference), {})
        self._verdicts = Verdicts(machine)

    def failure(
        self, kernel: str, variant: Hashable, bind: Bind, probes: Probes, call: AttentionCall
    ) -> str | None:
        """Why `kernel` must decline, if it must. `variant` names the build that `call` needs."""
        refuse_forked_child()  # Another thread may have held the lock at the fork.
        return self._verdicts.of(kernel, variant, lambda: self._fault(bind, probes(call)))

    def _fault(self, bind: Bind, probes: Iterable[AttentionCall]) -> str | None:
        for probe in probes:
            count = 2 if probe.return_lse else 1
            wanted = [on_host(x) for x in attention(self._reference, probe)[:count]]
            try:
                results = [on_host(x) for x in bind(probe)(probe)[:count]]
            except (RuntimeError, ValueError) as error:  # As MLX reports what Metal refuses.
                return f"it can't be run ({error})"
            for name, got, right in zip(("output", "lse"), results, wanted, strict=False):
                tolerance = _TOLERANCES[right.dtype.name]
                got, right = got.astype(np.float64), right.astype(np.float64)
                allowed = tolerance * np.abs(right[np.isfinite(right)]).max(initial=1)
                if not np.allclose(got, right, rtol=0, atol=allowed, equal_nan=True):
                    return f"its {name} disagrees with the fallback's"
        return None
