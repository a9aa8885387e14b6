"""Every case, in the order that puts a root cause first."""

import functools

from .case import Case
from .suites import SUITES, combinations

_STAGES = "signatures", "primitives", "ops", "errors"


@functools.cache
def _listed() -> tuple[Case, ...]:
    return tuple(case for suite in SUITES for case in suite.cases())


@functools.cache
def _triples() -> tuple[Case, ...]:
    return tuple(combinations.triples())


def cases(*, full: bool = False, large: bool = False) -> list[Case]:
    """The quick tier. `full` adds slower cases, and `large` those that need 10 GiB of memory."""
    wanted = {"quick": True, "full": full, "large": large}
    chosen = (case for case in (*_listed(), *(_triples() if full else ())) if wanted[case.tier])
    return sorted(chosen, key=lambda case: _STAGES.index(case.stage))


@functools.cache
def by_name(tier: str) -> dict[str, Case]:
    """The cases of this tier, and the quick ones."""
    return {str(case): case for case in cases(full=tier == "full", large=tier == "large")}
