"""FP8 attention at real head sizes, and on long rows whose V has a mean.

Around a mean of 0, weight that is lost to underflow or to short sums hardly shows.
"""

from collections.abc import Iterator

from ..case import Case
from ..inputs import Normal
from .attention import Sizes
from .fp8_attention import fp8_case
from .model_sizes import HEADS, KERNEL_DTYPES

_RULE = "FP8 attention errs about as much as exact attention on Q, K and V rounded to FP8."


def cases() -> Iterator[Case]:
    for label, spread, keys, tier in (
        ("flat", 1, 4096, "quick"),
        ("peaked", 2, 4099, "quick"),
        ("peaked", 2, 32_768, "full"),
    ):
        kv = 1, 1, keys, 64
        inputs = Normal((1, 2, 8, 64), spread), Normal(kv), Normal(kv, mean=4)
        case = fp8_case(f"{label}-row-of-{keys}-with-a-mean", inputs)
        yield case.but(dtypes=("float32",), tier=tier, rule=_RULE)
    for index, head in enumerate(HEADS):
        inputs = Sizes(35, 150, 2, 1, *head, batch=1).inputs("swapped")
        case = fp8_case("model-head-{}-{}".format(*head), inputs, causal=True)
        yield case.but(dtypes=(KERNEL_DTYPES[index % 3],), rule=_RULE)
