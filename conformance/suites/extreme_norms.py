"""The norms, on rows whose squares or whose mean a plain float32 sum gets wrong."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..case import Case, call, ruled
from ..inputs import Given, Input, Normal, Seed, Uniform, float_info

_WIDE_RANGE = "float32", "bfloat16", "float64"


@dataclass(frozen=True)
class _Rows(Input):
    """A row of noise for each of `sizes`. A size of None is the dtype's largest number."""

    sizes: tuple[float | None, ...]
    width: int

    def values(self, seed: Seed, dtype: str) -> Any:
        sizes = [float(float_info(dtype).max) if size is None else size for size in self.sizes]
        noise = Uniform((len(sizes), self.width), -1, 1).values(seed, dtype)
        return noise * np.array(sizes)[:, None]


@dataclass(frozen=True)
class _Columns(Input):
    rows: Input

    def values(self, seed: Seed, dtype: str) -> Any:
        return np.transpose(self.rows.values(seed, dtype))


def _norm(op: str, label: str, rows: Input, **options: Any) -> Case:
    if op == "batch_norm":
        return call(op, f"extreme-{label}", _Columns(rows), None, None, training=True, **options)
    return call(op, f"extreme-{label}", rows, **options)


@ruled(
    "A norm gives the normalised row for entries of any finite size, and one that takes out the "
    "mean gives 0 where all the entries are equal."
)
def cases() -> Iterator[Case]:
    for op in ("rms_norm", "layer_norm", "batch_norm"):
        for width in (7, 1025):
            huge, tiny = _Rows((1e20, 1, 1e30, None), width), _Rows((1e-20, 1, 1e-30), width)
            yield _norm(op, f"huge-{width}", huge).but(dtypes=_WIDE_RANGE)
            yield _norm(op, f"tiny-without-eps-{width}", tiny, eps=0).but(dtypes=_WIDE_RANGE)
        yield _norm(op, "tiny-beside-eps", _Rows((1e-25, 1e-25), 7)).but(dtypes=_WIDE_RANGE)
    for op in ("layer_norm", "batch_norm"):
        for width in (7, 4096):
            equal = Given(np.repeat([[1000.1], [-3.3]], width, 1))
            yield _norm(op, f"equal-{width}", equal).gives(0)
        equal = Given(np.repeat([[0.7], [-1e-9]], 7, 1), of_max=True)
        yield _norm(op, "equal-and-huge", equal).gives(0).but(dtypes=_WIDE_RANGE)
        yield _norm(op, "large-mean", Normal((3, 1025), 1, 1e6)).but(dtypes=("float32",))
