"""Every case, in the order that puts a root cause first."""

import functools

from .case import Case
from .suites import (
    activations,
    attention,
    attention_helpers,
    cache,
    derivatives,
    errors,
    fp8_attention,
    full_cache,
    hard_attention,
    invariants,
    limits,
    modules,
    primitives,
    ring,
    signatures,
    tensors,
)

_SUITES = (
    signatures,
    primitives,
    tensors,
    activations,
    modules,
    hard_attention,
    attention,
    attention_helpers,
    fp8_attention,
    ring,
    derivatives,
    cache,
    full_cache,
    invariants,
    limits,
    errors,
)


@functools.cache
def _every_case() -> tuple[Case, ...]:
    return tuple(case for suite in _SUITES for case in suite.cases())


def cases(*, full: bool = False, large: bool = False) -> list[Case]:
    """The quick tier. `full` adds slower cases, and `large` those that need 10 GiB of memory."""
    wanted = {"quick": True, "full": full, "large": large}
    return [case for case in _every_case() if wanted[case.tier]]
