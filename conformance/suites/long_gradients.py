"""Half-precision gradients that are sums over thousands of queries or keys."""

from collections.abc import Iterator
from functools import partial

from ...backend_api.dtypes import HALVES
from ..case import Case, ruled
from ..inputs import Normal
from .attention import Sizes
from .derivatives import vjp_program


@ruled("A gradient is summed in float32 and rounded once, however many tokens it comes from.")
def cases() -> Iterator[Case]:
    for sizes, tier in (
        (Sizes(4096, 48, 1, 1, 64, 64, batch=1), "quick"),
        (Sizes(16, 4096, 1, 1, 64, 64, batch=1), "full"),
        (Sizes(2048, 130, 8, 2, 128, 128, batch=1), "full"),
    ):
        # The terms of dv share a sign, so a sum in half precision soon grows too coarse for them.
        d_out = Normal((*sizes.scores[:3], sizes.value_dim), mean=1)
        yield Case(
            "attention_vjp",
            f"long-sums-{sizes.queries}x{sizes.keys}",
            partial(vjp_program, sizes.inputs(), {}, d_out=d_out),
            tier=tier,
            dtypes=tuple(sorted(HALVES)),
        )
