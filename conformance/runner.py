"""Runs a case through each kernel that could serve it, in each dtype."""

import traceback
import unittest
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..backend_api import AnyAttnError, Backend, KernelDeclinedError
from ..backend_api.kernels import FALLBACK
from ..backend_api.protocols import OPS
from .case import Case, require
from .inputs import Session
from .judge import expectations, fault, flattened

PASSED, FAILED, DECLINED, UNSUPPORTED = STATUSES = "passed", "failed", "declined", "unsupported"
CHECKS = "checks"
"""Stands for the kernel in cases that end before one is chosen."""


class Profile(NamedTuple):
    """What a backend says of itself."""

    name: str
    device: str
    emulated: bool
    dtypes: tuple[str, ...]
    kernels: Mapping[str, tuple[str, ...]]

    @classmethod
    def of(cls, be: Backend[Any]) -> "Profile":
        kernels = {op: tuple(be.kernels(op)) for op in OPS}
        return cls(be.name, be.device, be.emulated, tuple(sorted(be.dtypes)), kernels)


class Run(NamedTuple):
    case: Case
    dtype: str
    kernel: str

    def __str__(self) -> str:
        return f"{self.case}[{self.dtype}-{self.kernel}]"


class Outcome(NamedTuple):
    status: str
    message: str = ""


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


def outcome(be: Backend[Any], run: Run) -> Outcome:
    if run.dtype not in be.dtypes:
        return Outcome(UNSUPPORTED, f"the backend has no {run.dtype}")
    try:
        view = be if run.kernel == CHECKS else be.using(run.kernel)
        _verify(run.case, Session(view, run.dtype, str(run.case)))
    except KernelDeclinedError as error:
        return Outcome(DECLINED, str(error))
    except AnyAttnError as error:
        return Outcome(FAILED, f"raised {error!r}")
    except AssertionError as error:
        return Outcome(FAILED, str(error) or traceback.format_exc(-3).strip())
    except Exception:
        return Outcome(FAILED, traceback.format_exc(-3).strip())
    return Outcome(PASSED)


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
    for index, (array, before) in enumerate(s.made):
        require(s.be.to_numpy(array).tobytes() == before.tobytes(), f"input {index} was changed")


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
