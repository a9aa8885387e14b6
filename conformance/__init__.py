"""The conformance kit: cases that prove a backend against float64.

`anyattn conformance` runs them all. In a pytest suite:

    @pytest.mark.parametrize("case", cases(), ids=str)
    def test_conformance(case):
        check(my_backend, case)

`check_attention` judges one attention function, with no backend around it.
"""

from .catalogue import cases
from .one_function import check_attention
from .runner import check

__all__ = ["cases", "check", "check_attention"]
