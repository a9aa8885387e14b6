"""The primitives, each through the public op that only checks its arguments and calls it."""

from collections.abc import Iterator
from math import inf, nan
from typing import Any

import numpy as np

from ...backend_api.dtypes import numpy_dtype
from ..case import FLOAT_DTYPES, Case, call, require
from ..inputs import LAYOUTS, RUN_DTYPE, Given, Normal, Session, Uniform

NUMBERS = (*FLOAT_DTYPES, "int32")
STORED = (*NUMBERS, "bool", "uint8")
SPECIAL = [0.0, 1.0, -1.0, inf, -inf, nan]
_BOTH_SIGNS = np.concatenate([np.geomspace(1e-12, 10, 60), -np.geomspace(1e-12, 10, 60)])


def _items(*shape: int, layout: str = "packed") -> Uniform:
    """Values that differ in every dtype but bool."""
    return Uniform(shape, 0, 200, layout=layout)


def _round_trip(s: Session) -> None:
    host = s.rng.integers(0, 3, (3, 5, 2)).astype(numpy_dtype(s.dtype))
    for given in (host, host.T, host[::-1, ::2], host[:0], host[0, 0, :1].reshape(())):
        x = s.be.from_numpy(given)
        s.be.synchronize(x)
        back = s.be.to_numpy(x)
        require(s.be.shape(x) == given.shape, f"shape gives {s.be.shape(x)}, not {given.shape}")
        require(s.be.dtype_of(x) == s.dtype, f"dtype_of gives {s.be.dtype_of(x)}, not {s.dtype}")
        same = back.dtype == given.dtype and np.array_equal(back, given)
        require(same, f"to_numpy gives {back!r}, not {given!r}")


def _put(s: Session) -> Any:
    """`put` is no public op. The first write into a cache is little more."""
    cache = s.be.create_cache(2, 2, 8, 3, dtype=s.dtype)
    s.be.update_cache(cache, s.normal(2, 2, 5, 3), s.normal(2, 2, 5, 3))
    return s.be.get_cache(cache)


def _creation() -> Iterator[Case]:
    yield Case("from_numpy", "round-trip", _round_trip, dtypes=STORED, asserts=True)
    for shape in ((2, 3), (), (0, 3)):
        label = "x".join(map(str, shape)) or "0d"
        yield call("full", label, shape, 1, RUN_DTYPE).but(dtypes=STORED)
    yield call("full", "infinite", (3,), -inf, RUN_DTYPE)
    for source in ("float32", "int32", "bool"):
        x = Uniform((4, 9), -100, 100, dtype=source)
        yield call("cast", f"from-{source}", x, RUN_DTYPE).but(dtypes=NUMBERS)
    for target in ("float32", "int32"):
        yield call("cast", f"to-{target}", Uniform((4, 9), -100, 100), target).but(
            dtypes=FLOAT_DTYPES[:3]
        )
    every_byte = np.arange(256)
    yield call("cast", "from-uint8", Given(every_byte, dtype="uint8"), "int32").but(
        dtypes=("uint8",)
    )
    yield call("cast", "to-uint8", Given(every_byte, dtype="float32"), "uint8").but(
        dtypes=("uint8",)
    )
    for dtype, step in (("float16", 2), ("bfloat16", 16)):
        ties = Given(2048 + step * np.array([0.5, 0.75, 1.5]), dtype="float32")

        def rounded(s: Session, x: Given = ties) -> Any:
            return s.be.cast(s.be.cast(s(x), s.dtype), "int32")

        yield Case("cast", f"{dtype}-ties-to-even", rounded, dtypes=(dtype,))


def _movement() -> Iterator[Case]:
    yield call("reshape", "packed", _items(2, 3, 4), (4, 6))
    yield call("reshape", "0d", _items(1, 1), ())
    yield call("reshape", "empty", _items(2, 0), (0, 5))
    yield call("permute", "rotate", _items(2, 3, 4, 5), (1, 2, 3, 0))
    for axis in range(3):
        yield call("slice", f"axis-{axis}", _items(5, 6, 7), axis, 1, 4)
        yield call("slice", f"step-axis-{axis}", _items(5, 6, 7), axis, 1, None, 3)
        parts = [_items(*(n if i == axis else 3 for i in range(3))) for n in (2, 0, 5)]
        yield call("concat", f"axis-{axis}", parts, axis)
        yield call("take", f"axis-{axis}", _items(5, 6, 7), [4, 0, 0, 2], axis)
    yield call("slice", "empty", _items(5, 6), 1, 6, 6)
    yield call("take", "nothing", _items(5, 6), [], 1)
    yield call("expand", "new-and-unit-axes", _items(3, 1), (2, 3, 4))
    for layout in LAYOUTS[1:]:
        yield call("reshape", layout, _items(2, 3, 4, layout=layout), (4, 6))
        yield call("take", layout, _items(4, 3, 4, layout=layout), [2, 0], 1)


def _arithmetic() -> Iterator[Case]:
    pairs = {
        "same": ((4, 9), (4, 9)),
        "broadcast": ((3, 1, 5), (4, 1)),
        "0d": ((), (7,)),
        "both-0d": ((), ()),
        "empty": ((0, 3), (3,)),
    }
    for op in ("add", "sub", "mul", "div", "maximum", "less", "equal"):
        dtypes = FLOAT_DTYPES if op == "div" else NUMBERS
        for label, (a, b) in pairs.items():
            yield call(op, label, Normal(a, 3), Normal(b, 3)).but(dtypes=dtypes, relative=True)
        yield call(op, "special", Given(np.array(SPECIAL)[:, None]), Given(SPECIAL))
    large = {  # A backend may have another path for these.
        "large": (Normal((3, 5, 2203)), Normal((3, 5, 2203))),
        "large-by-channel": (Normal((5, 1, 1)), Normal((3, 5, 67, 67), layout="swapped")),
    }
    for op in ("sub", "div", "maximum"):
        yield from (call(op, label, *pair).but(relative=True) for label, pair in large.items())
    condition = Given([[True], [False]], dtype="bool")
    yield call("where", "broadcast", condition, _items(3, 1, 4), _items(4)).but(dtypes=STORED)
    yield call("where", "special", condition, Given(SPECIAL), Given(SPECIAL[::-1]))


def _functions() -> Iterator[Case]:
    domains = {
        "exp": np.linspace(-80, 80, 161),
        "log": np.geomspace(1e-30, 1e30, 100),
        "sqrt": np.geomspace(1e-30, 1e30, 100),
        "tanh": _BOTH_SIGNS,
        "expm1": _BOTH_SIGNS,
        "log1p": _BOTH_SIGNS[_BOTH_SIGNS > -1],
        "erfc": np.linspace(-5, 9, 141),
    }
    for op, domain in domains.items():
        yield call(op, "range", Given(domain)).but(relative=True)
        yield call(op, "special", Given(SPECIAL))
    yield call("tanh", "no-overflow", Given([44, 45, 1000, -1000])).gives([1, 1, 1, -1])
    for op in ("sin", "cos"):
        yield call(op, "near-zero", Uniform((99,), -7, 7))
        yield call(op, "far-out", Uniform((99,), -60000, 60000))


def _reductions() -> Iterator[Case]:
    for op in ("sum", "max"):
        for axis in range(3):
            yield call(op, f"axis-{axis}", Normal((9, 33, 17), 9, -20), axis, True).but(
                dtypes=NUMBERS
            )
        yield call(op, "special", Given([[1, nan, 2], [nan, 1, 2], [-inf] * 3, [1, inf, 2]]), 1)
        yield call(op, "no-rows", Normal((0, 3)), 1)
    yield call("sum", "empty-axis", Normal((3, 0)), 1).gives(0)
    shapes = {
        "matrices": ((17, 33), (33, 9)),
        "one-row": ((1, 300), (300, 40)),
        "batched": ((2, 3, 9, 7), (2, 3, 7, 5)),
        "unit-batches": ((2, 1, 9, 7), (1, 3, 7, 5)),
        "long-sum": ((8, 4099), (4099, 8)),
        "empty-sum": ((3, 0), (0, 4)),
        "no-rows": ((0, 3), (3, 4)),
    }
    for label, (a, b) in shapes.items():
        yield call("matmul", label, Normal(a), Normal(b))
    for layout in LAYOUTS[1:]:
        yield call(
            "matmul", layout, Normal((3, 9, 7), layout=layout), Normal((3, 7, 5), layout=layout)
        )


def cases() -> Iterator[Case]:
    movement = [case.but(dtypes=STORED) for case in _movement()]
    # Public `arange` scales its primitive, so it comes after arithmetic.
    aranges = [call("arange", str(n), n).but(dtypes=("int32",)) for n in (0, 1, 300)]
    for group in (_creation(), movement, _arithmetic(), aranges, _functions(), _reductions()):
        for case in group:
            yield case.but(stage="primitives")
    yield Case("put", "through-a-cache", _put, stage="primitives")
