"""The tensor ops that are more than one primitive."""

from collections.abc import Iterator
from math import inf, nan

import numpy as np

from ..case import Case, call, require, ruled
from ..inputs import LAYOUTS, RUN_DTYPE, Given, Mask, Normal, Session
from .primitives import NUMBERS


def _layout_is_told_truly(s: Session) -> None:
    be = s.be
    for layout in LAYOUTS:
        x = s(Normal((2, 3, 4), layout=layout))
        is_row_major = be.strides(x) == (12, 4, 1)
        require(be.is_contiguous(x) == is_row_major, f"is_contiguous and strides differ ({layout})")
        packed = be.contiguous(x)
        require(be.strides(packed) == (12, 4, 1), f"contiguous gave strides {be.strides(packed)}")


@ruled("A tensor op gives NumPy's result, to within rounding, whatever the layout of its inputs.")
def cases() -> Iterator[Case]:
    x = Normal((3, 4, 5), 9)
    for op in ("shape", "numel", "dtype_of", "to_numpy"):
        yield call(op, "plain", x)
    for op in ("strides", "is_contiguous"):
        yield Case(op, "layouts", _layout_is_told_truly, asserts=True)
    for layout in LAYOUTS:
        yield call("contiguous", layout, Normal((2, 3, 4), layout=layout))
    yield call("asarray", "with-dtype", np.linspace(-3, 3, 7), RUN_DTYPE)
    yield call("asarray", "int64", np.array([-(2**31), 2**31 - 1])).but(dtypes=("int32",))
    yield call("arange", "down", 9, -4, -3).but(dtypes=("int32",))
    yield call("reshape", "inferred", x, (-1, np.int64(6)))
    yield call("transpose", "default", x)
    yield call("transpose", "negative-axes", x, 0, -1)
    yield call("expand", "kept-sizes", Normal((3, 1)), (2, -1, 4))
    yield call("slice", "python-bounds", x, -1, -3, 99)
    yield call("take", "matrix-of-uint8", x, np.array([[1, 3], [0, 0]], np.uint8), 1)
    yield call("take", "device-indices", x, Given([2, 1], dtype="int32"), -1)

    yield call("full", "whole-float", 3, 1.0, RUN_DTYPE).but(dtypes=("int32", "bool", "uint8"))
    yield call("mul", "tiny-number", Normal((40,), 1000), 1e-8).but(relative=True)
    yield call("sub", "number-first", 3, x).but(dtypes=NUMBERS)
    yield call("where", "number", Mask((4, 5)), x, -inf)
    yield call("mask_fill", "broadcast", x, Mask((4, 1), 0.5), -inf)
    yield call("clamp", "both", x, -2, 5).but(dtypes=NUMBERS)
    yield call("clamp", "special", Given([nan, -inf, inf, 0]), max=1.5)
    yield call("clamp", "crossed-bounds", x, 2, -2)

    for op in ("sum", "mean", "max"):
        yield call(op, "everything", Normal((6, 7), 1, 3))
        yield call(op, "two-axes", Normal((3, 40, 5), 1, 3), (0, -1), keepdims=True)
        yield call(op, "transposed", Normal((30, 40), layout="transposed"), 1)
    yield call("sum", "4096-ones", Given(np.ones(4096))).gives(4096)
    yield call("sum", "4096-ones-down-columns", Given(np.ones((4096, 3))), 0).gives(4096)
    yield call("sum", "bools", Mask((700,))).but(dtypes=("bool",))
    yield call("mean", "sum-overflows-float16", Given(np.full(4096, 100))).gives(100)

    awkward = Given([[1, 3, 3, 0], [-inf] * 4, [1, nan, inf, nan], [-inf, 2, -inf, 2]])
    for axis in (None, 0, -1):
        yield call("argmax", f"axis-{axis}", x, axis).but(dtypes=NUMBERS)
    yield call("argmax", "ties-and-nan", awkward, 1, keepdims=True)
    for k, axis in ((0, -1), (2, 0), (5, -1)):
        yield call("topk", f"{k}-on-axis-{axis}", x, k, axis).but(dtypes=NUMBERS)
    yield call("topk", "ties-and-nan", awkward, 4)
    rising = np.arange(3000) // 7 % 200
    long = Given(
        [rising, -rising, np.where(rising == 150, nan, rising), rising * -0.0 * (rising - 9)]
    )
    yield call("argmax", "long-rows", long, 1)
    for k in (3, 70):
        yield call("topk", f"{k}-of-long-rows", long, k)
        yield call("topk", f"{k}-of-a-vocabulary", Normal((2, 49152)), k)

    yield call("matmul", "vector-first", Normal((7,)), Normal((3, 7, 9)))
    yield call("matmul", "vector-second", Normal((3, 9, 7)), Normal((7,)))
    yield call("matmul", "unequal-ranks", Normal((2, 3, 4, 7)), Normal((7, 5)))
    for batch in (3, 0):
        yield call("bmm", f"batch-{batch}", Normal((batch, 5, 7)), Normal((batch, 7, 9)))
        yield call("bmm_nt", f"batch-{batch}", Normal((batch, 5, 7)), Normal((batch, 9, 7)))
        yield call("bmm_tn", f"batch-{batch}", Normal((batch, 7, 5)), Normal((batch, 7, 9)))
