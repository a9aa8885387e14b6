"""The cpu backend passes a sample of the cases that only `--full` has. `make full` runs all."""

import pytest

from anyattn.conformance import cases, check

pytestmark = pytest.mark.slow
FULL_ONLY = [case for case in cases(full=True) if case.tier == "full"]


@pytest.mark.parametrize("case", FULL_ONLY[::5], ids=str)
def test_cpu_passes_the_full_tier(cpu, case):
    check(cpu, case)
