"""Runs a case through each kernel that could serve it, in each dtype."""

import traceback
import unittest
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..backend_api import AnyAttnError, Backend, KernelDeclinedError
from ..backend_api.kernels import FALLBACK
from ..backend_api.ops import KERNEL_OPS
from ..backend_api.protocols import OPS
from .case import Case, require
from .inputs import Session
from .judge import expectations, fault, flattened
from .pinning import CallSizes, Pinned

PASSED, FAILED, DECLINED, UNSUPPORTED = STATUSES = "passed", "failed", "declined", "unsupported"
CHECKS = "checks"
"""Stands for the kernel in cases that end before one is chosen."""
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


def runs(profile: Profile, case: Case) -> Iterator[Run]:
    kernels = [*profile.kernels.get(case.op, ()), FALLBACK]
    if case.op in ("cache_attention", "flash_attention_fp8"):  # Their fallbacks run on these.
        kernels[-1:-1] = profile.kernels["attention"]
    if case.stage in ("signatures", "errors"):
        kernels = [CHECKS]
    for dtype in case.dtypes:
        # A dtype that the backend lacks is listed once.
        for kernel in dict.fromkeys(kernels if dtype in profile.dtypes else kernels[-1:]):
            yield Run(case, dtype, kernel)


def failure(fault: str, rule: str) -> Trial:
    return Trial(FAILED, f"{fault}\nrule: {rule}")


def trial(be: Backend[Any], run: Run) -> Trial:
    if run.dtype not in be.dtypes:
        return Trial(UNSUPPORTED, f"the backend has no {run.dtype}")
    if run.kernel == CHECKS:
        return _judged(run, be)
    try:
        pinned = Pinned(be, run.case.op, run.kernel)
    except Exception as error:
        return failure(f"using() raised {error!r}", _USING_RULE)
    result = _judged(run, pinned)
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


def _judged(run: Run, be: Any) -> Trial:
    s, rule = Session(be, run.dtype, str(run.case)), run.case.promise
    try:
        _verify(run.case, s)
        for index, (array, before) in enumerate(s.made):
            if be.to_numpy(array).tobytes() != before.tobytes():
                return failure(f"input {index} was changed", INPUTS_RULE)
    except KernelDeclinedError as error:
        return Trial(DECLINED, str(error))
    except AssertionError as error:
        return failure(str(error) or traceback.format_exc(-3).strip(), rule)
    except AnyAttnError as error:
        return failure(f"raised {error!r}", rule)
    except Exception:
        return failure(traceback.format_exc(-3).strip(), rule)
    return Trial(PASSED)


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
