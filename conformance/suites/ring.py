"""`ring_attention`: whatever the chunks, it is attention."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ...backend_api.dtypes import numpy_dtype
from ..case import Case, call, require, ruled
from ..covering import Space, covering
from ..inputs import Given, Normal, Session
from .attention import PREFILL, Sizes, option_values
from .hard_attention import ramp


def _from_the_host(options: dict[str, Any], s: Session) -> Any:
    """K and V are strided, read-only NumPy arrays, on every backend."""
    q = s(PREFILL.inputs()[0])
    k, v = s.rng.normal(size=(2, 2, 70, 2, 16)).astype(numpy_dtype(s.dtype)).swapaxes(2, 3)
    k.flags.writeable = v.flags.writeable = False
    return s.be.ring_attention(
        q, k, v, chunk_size=32, **{name: s(x) for name, x in options.items()}
    )


def _reports_progress(s: Session) -> None:
    reports: list[tuple[int, int]] = []
    inputs = map(s, Sizes(2, 100).inputs())
    s.be.ring_attention(
        *inputs, window=(48, 0), chunk_size=20, progress=lambda *x: reports.append(x)
    )
    require(reports == [(20, 50), (40, 50), (50, 50)], f"progress heard {reports} of 50 seen keys")


@ruled(
    "Ring attention equals attention whatever its chunks, and its progress counts the keys that"
    " can be seen."
)
def cases() -> Iterator[Case]:
    ring = partial(call, "ring_attention")
    for heads in (1, 32):
        lowest = Given([-1], of_max=True, dtype="float32")
        inputs = ramp(1, 4, heads=heads)
        yield ring(f"split-under-a-huge-bias-{heads}", *inputs, bias=lowest, chunk_size=3).gives(
            2.5
        )
    yield ring("one-key-a-chunk", *Sizes(3, 5).inputs(), causal=True, chunk_size=np.int64(1))
    yield ring("one-chunk", *PREFILL.inputs(), causal=True, return_lse=True)
    sinks = Normal((4,))
    yield ring("no-keys", *Sizes(3, 0).inputs(), sinks=sinks, return_lse=True)
    yield ring("no-rows", *Sizes(3, 5, batch=0).inputs(), causal=True, chunk_size=2)
    yield ring("nothing-seen", *PREFILL.inputs(), causal=True, q_offset=-60, return_lse=True)
    every = {name: choices[0] for name, choices in option_values(PREFILL).items()}
    yield ring("every-option", *PREFILL.inputs(), chunk_size=24, **every)
    values = option_values(PREFILL)
    for index, row in enumerate(covering(Space({x: [None, *values[x]] for x in values}))):
        options = {name: x for name, x in row.items() if x is not None}
        case = ring(f"pairwise-{index}", *PREFILL.inputs(), chunk_size=33, **options)
        yield case.but(tier="full" if index % 4 else "quick")
    huge = {"bias": Given([-1], of_max=True, dtype="float32"), "causal": True}
    for label, options in (
        ("host-keys", {"window": (40, 3)}),
        ("host-keys-under-a-huge-bias", huge),
    ):
        yield Case("ring_attention", label, partial(_from_the_host, options))
    yield Case("ring_attention", "progress", _reports_progress, dtypes=("float32",), asserts=True)
