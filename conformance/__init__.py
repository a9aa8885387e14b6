"""The conformance kit: cases that prove a backend against float64.

`anyattn conformance` runs them all. In a pytest suite:

    @pytest.mark.parametrize("case", cases(), ids=str)
    def test_conformance(case):
        check(my_backend, case)
"""

from .catalogue import cases
from .runner import check

__all__ = ["cases", "check"]
