"""Every case, in the order that puts a root cause first."""

import functools

from .case import Case
from .suites import SUITES

_STAGES = "signatures", "primitives", "ops", "errors"


@functools.cache
def _every_case() -> tuple[Case, ...]:
    every = (case for suite in SUITES for case in suite.cases())
    return tuple(sorted(every, key=lambda case: _STAGES.index(case.stage)))


def cases(*, full: bool = False, large: bool = False) -> list[Case]:
    """The quick tier. `full` adds slower cases, and `large` those that need 10 GiB of memory."""
    wanted = {"quick": True, "full": full, "large": large}
    return [case for case in _every_case() if wanted[case.tier]]
