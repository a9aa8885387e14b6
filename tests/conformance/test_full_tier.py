"""The cpu backend passes the cases that only `--full` has. No other test runs them all."""

import pytest
from helpers import IS_THOROUGH

from anyattn.conformance import cases, check

pytestmark = pytest.mark.slow
FULL_ONLY = [case for case in cases(full=True) if case.tier == "full"]


@pytest.mark.parametrize("case", FULL_ONLY[:: 1 if IS_THOROUGH else 11], ids=str)
def test_cpu_passes_the_full_tier(cpu, case):
    check(cpu, case)
