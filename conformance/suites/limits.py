"""Sizes past the limits of GPU grids, buffer bindings and 32-bit offsets."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ..case import Case, call, ruled
from ..inputs import Normal, Session
from ..oracle import Oracle


def _ends_of_relu(count: int, s: Session) -> Any:
    x = s.be.concat([s.be.full((count - 9,), 2, s.dtype), s(Normal((9,), 1, 1))], 0)
    y = s.be.relu(x)
    return s.be.slice(y, 0, 0, None, 65_537), s.be.slice(y, 0, -99)


def _last_row(s: Session) -> Any:
    """Rows of 2**22 elements, of which only the last isn't zero. The oracle gets it alone."""
    batch = 1 if isinstance(s.be, Oracle) else 513
    be, q, last = s.be, s.normal(1, 4, 1, 128), s.normal(1, 4, 8192, 128)
    k = be.concat([be.full((batch - 1, 4, 8192, 128), 0, s.dtype), last], 0)
    return be.slice(be.attention(be.expand(q, (batch, -1, -1, -1)), k, k), 0, -1)


@ruled("An op is right at sizes past a GPU's grid, its largest binding and 32-bit offsets.")
def cases() -> Iterator[Case]:
    big = {"dtypes": ("float32",), "tier": "full"}
    for label, count in (("past-the-grid", 65_535 * 256 + 1), ("past-a-binding", 2**25 + 1)):
        yield Case("relu", label, partial(_ends_of_relu, count)).but(**big)
    yield call("bmm", "batch-65536", Normal((65_536, 2, 3)), Normal((65_536, 3, 2))).but(**big)
    yield Case(
        "attention",
        "past-32-bit-offsets",
        _last_row,
        tier="large",
        dtypes=("float16",),
    )
