"""Runs a case through each kernel that could serve it, in each dtype."""

import traceback
import unittest
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..backend_api import AnyAttnError, Backend, KernelDeclinedError
from ..backend_api.kernels import FALLBACK
from ..backend_api.ops import KERNEL_OPS
from ..backend_api.protocols import OPS
from .case import FLOAT_DTYPES, Case, require
from .covering import Row
from .inputs import Session
from .judge import expectations, fault, flattened
from .narrowing import narrowed
from .pinning import CallSizes, Pinned
from .watching import Watched

PASSED, FAILED, DECLINED, UNSUPPORTED = STATUSES = "passed", "failed", "declined", "unsupported"
CHECKS = "checks"
"""Stands for the kernel in cases that end before one is chosen."""
_UNPINNED_OPS = "compile", "invariant"
INPUTS_RULE = "No op changes its inputs."
_USING_RULE = "using() takes the name of any kernel that the backend lists, and 'fallback'."


class Profile(NamedTuple):
    """What a backend says of itself."""

    name: str
    device: str
    emulated: bool
    dtypes: tuple[str, ...]
    kernels: Mapping[str, tuple[str, ...]]
    unusable: tuple[str, ...] = ()
    """Each `op/kernel` that the backend says this device can't run at all."""

    @classmethod
    def of(cls, be: Backend[Any]) -> "Profile":
        kernels = {op: tuple(be.kernels(op)) if hasattr(be, op) else () for op in OPS}
        unusable = tuple(getattr(be, "details", {}).get("unusable kernels", "").split())
        return cls(be.name, be.device, be.emulated, tuple(sorted(be.dtypes)), kernels, unusable)

    def owns_kernel(self, op: str, kernel: str) -> bool:
        """False where an op only borrows the kernels of `attention`."""
        return op in KERNEL_OPS and kernel in self.kernels[op]


class Run(NamedTuple):
    case: Case
    dtype: str
    kernel: str

    def __str__(self) -> str:
        return f"{self.case}[{self.dtype}-{self.kernel}]"


class Outcome(NamedTuple):
    status: str
    message: str = ""


class Trial(NamedTuple):
    """An outcome and, after a pass, whether the kernel took a call and at which sizes."""

    status: str
    message: str = ""
    taken: bool = False
    sizes: frozenset[CallSizes] = frozenset()
    dtype: str | None = None
    """Set where a generated case was narrowed, which may have changed the run's dtype."""


Listener = Callable[[str], None]
"""Is told of each call of the op under test, before it is made."""


def dtypes_of(case: Case, available: Collection[str]) -> tuple[str, ...]:
    """A generated case moves to another dtype if it must, or its other levels would never meet."""
    if case.origin is None or case.dtypes[0] in available:
        return case.dtypes
    return tuple(dtype for dtype in FLOAT_DTYPES if dtype in available)[:1]


def runs(profile: Profile, case: Case) -> Iterator[Run]:
    kernels = [*profile.kernels.get(case.op, ()), FALLBACK]
    if case.op in ("cache_attention", "flash_attention_fp8"):  # Their fallbacks run on these.
        kernels[-1:-1] = profile.kernels["attention"]
    if case.stage in ("signatures", "errors") or case.op in _UNPINNED_OPS:
        kernels = [CHECKS]
    for dtype in dtypes_of(case, profile.dtypes):
        # A dtype that the backend lacks is listed once.
        for kernel in dict.fromkeys(kernels if dtype in profile.dtypes else kernels[-1:]):
            yield Run(case, dtype, kernel)


def failure(fault: str, rule: str, calls: Sequence[str] = ()) -> Trial:
    return Trial(FAILED, "\n".join([fault, *calls, f"rule: {rule}"]))


def trial(be: Backend[Any], run: Run, listener: Listener | None = None) -> Trial:
    """If the kernel declines a generated case, it is judged on the nearest one that it takes."""
    result = _as_it_stands(be, run, listener)
    case = run.case
    if result.status != DECLINED or case.origin is None or run.kernel not in be.kernels(case.op):
        return result
    family, row = case.origin[0], case.origin[1] | {"dtype": run.dtype}

    def run_of(other: Row) -> Run:
        return Run(case.but(program=partial(family.run, other)), other["dtype"], run.kernel)

    nearest = narrowed(family, row, lambda other: _is_taken(be, run_of(other), listener))
    if nearest is None:
        return result
    result = _as_it_stands(be, run_of(nearest), listener)._replace(dtype=nearest["dtype"])
    if result.status != PASSED:
        return result
    changes = ", ".join(f"{name}={x}" for name, x in nearest.items() if x != row[name])
    return result._replace(message="; ".join(filter(None, [f"ran with {changes}", result.message])))


def _is_taken(be: Backend[Any], run: Run, listener: Listener | None) -> bool:
    """A kernel that raises anything but a decline has taken the call, and will fail on it."""
    if run.dtype not in be.dtypes:
        return False
    pinned = Pinned(be, run.case.op, run.kernel, may_fall_back=False)
    with suppress(Exception):
        run.case.program(Session(Watched(pinned, run.case.op, listener), run.dtype, str(run.case)))
    return pinned.taken or pinned.raised


def _as_it_stands(be: Backend[Any], run: Run, listener: Listener | None) -> Trial:
    if run.dtype not in be.dtypes:
        return Trial(UNSUPPORTED, f"the backend has no {run.dtype}")
    if run.kernel == CHECKS:
        return _judged(run, be, listener)
    try:
        pinned = Pinned(be, run.case.op, run.kernel, may_fall_back=run.case.origin is None)
    except Exception as error:
        return failure(f"using() raised {error!r}", _USING_RULE)
    result = _judged(run, pinned, listener)
    if pinned.decline is not None and not (pinned.taken or pinned.raised):
        return Trial(DECLINED, pinned.decline)  # Whatever happened, it was the fallback's doing.
    if result.status != PASSED:
        return result
    notes = ["the kernel ran without lse"] if pinned.taken_without_lse else []
    if pinned.decline is not None:
        notes.append(f"some calls ran on the fallback, since {pinned.decline}")
    return Trial(PASSED, "; ".join(notes), pinned.taken, frozenset(pinned.sizes))


def outcome(be: Backend[Any], run: Run) -> Outcome:
    result = trial(be, run)
    return Outcome(result.status, result.message)


def _judged(run: Run, be: Any, listener: Listener | None) -> Trial:
    watched = Watched(be, run.case.op, listener)
    s, rule = Session(watched, run.dtype, str(run.case)), run.case.promise
    watched.layouts = s.layouts
    try:
        _verify(run.case, s)
        for index, (array, before) in enumerate(s.made):
            if be.to_numpy(array).tobytes() != before.tobytes():
                return failure(f"input {index} was changed", INPUTS_RULE, watched.calls_text())
    except KernelDeclinedError as error:
        return Trial(DECLINED, str(error))
    except AssertionError as error:
        problem = str(error) or traceback.format_exc(-3).strip()
    except AnyAttnError as error:
        problem = f"raised {error!r}"
    except Exception:
        problem = traceback.format_exc(-3).strip()
    else:
        return Trial(PASSED)
    return failure(problem, rule, watched.calls_text())


def _verify(case: Case, s: Session) -> None:
    if case.raises:
        _verify_refusal(case, s, *case.raises)
    elif case.asserts:
        case.program(s)
    else:
        results, wanted = flattened(case.program(s)), expectations(case, s.dtype)
        require(len(results) == len(wanted), f"gave {len(results)} results, not {len(wanted)}")
        for index, (result, expectation) in enumerate(zip(results, wanted, strict=True)):
            host = s.be.to_numpy(result) if s.be.owns(result) else np.asarray(result)
            problem = fault(host, expectation)
            require(problem is None, f"result {index} {problem}")


def _verify_refusal(case: Case, s: Session, kind: type[Exception], word: str) -> None:
    try:
        case.program(s)
    except kind as error:
        require(isinstance(error, AnyAttnError), f"raised {error!r}, which is no AnyAttnError")
        require(word in str(error), f"raised {error!r}, which doesn't name {word}")
    else:
        raise AssertionError(f"raised nothing, but must raise {kind.__name__}")


def check(backend: Backend[Any], case: Case) -> None:
    """Run one case in every dtype, through every kernel that accepts it and the fallback.

    Raises AssertionError if any run fails, and `unittest.SkipTest` if none could be made.
    """
    outcomes = {run: outcome(backend, run) for run in runs(Profile.of(backend), case)}
    failures = [f"{run}: {text}" for run, (status, text) in outcomes.items() if status == FAILED]
    require(not failures, "\n".join(failures))
    if all(status != PASSED for status, _ in outcomes.values()):
        raise unittest.SkipTest("; ".join(text for _, text in outcomes.values()))
