"""Defaults for the optional primitives, built on the required ones."""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from ..backend_api import dropout
from ..backend_api.codes import code_values
from ..backend_api.dtypes import DTYPES, FLOATS, REQUIRED
from ..backend_api.errors import ArgumentError, ArgumentTypeError
from ..backend_api.primitives import AllPrimitives, OptionalPrimitives, Primitives, Shape
from .expr import Expr

# Chebyshev fits, highest power first, of (1 + 2z) exp(z^2) erfc(z) in t = (z - 3) / (z + 3) for all
# z >= 0. Their errors are 8e-8 and 1e-16.
_ERFC_FITS = {
    "float32": (
        -9.351062915e-05, -5.131594360e-04, 1.877494648e-03, 2.284952149e-03, -2.376569217e-02,
        6.841075952e-02, -1.192745186e-01, 1.296271749e-01, -4.756225171e-02, -1.356202139e-01,
        1.253008058,
    ),
    "float64": (
        9.948820947537195e-10, -3.169592039553522e-09, -1.3361953304404018e-08,
        2.7779061599708634e-08, 1.0195717375790894e-07, -1.2038713923616526e-07,
        -6.167709493550964e-07, 3.3649033965298255e-07, 3.472520280065519e-06,
        -7.186149396303622e-07, -2.0100627664406107e-05, 4.944031214882928e-06,
        0.00012509937435915822, -0.00010515828085467254, -0.0007798322772742547,
        0.0018886900908332905, 0.002529391816799663, -0.023770514890662273, 0.06830802734392144,
        -0.11927366341681594, 0.12964515870276264, -0.04756229435341897, -0.1356211061245812,
        1.2530080582697296,
    ),
}  # fmt: skip


def owns(p: AllPrimitives, x: object) -> bool:
    return isinstance(x, p.array_type)


def array_signature(p: AllPrimitives, x: Any) -> object:
    return (p.shape(x), p.dtype_of(x)) if p.owns(x) else type(x)


def strides(p: AllPrimitives, x: Any) -> Shape:
    shape = p.shape(x)
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def contiguous(p: AllPrimitives, x: Any) -> Any:
    return x


def expand(p: AllPrimitives, x: Any, shape: Shape) -> Any:
    return p.where(p.full(shape, True, "bool"), x, x)


def equal(p: AllPrimitives, a: Any, b: Any) -> Any:
    no, yes = p.full((), False, "bool"), p.full((), True, "bool")
    neither_less = p.where(p.less(a, b), no, p.where(p.less(b, a), no, yes))
    if p.dtype_of(a) not in FLOATS:
        return neither_less
    # NaN is less than nothing too. It alone, after a maximum with 0, is not above -1.
    top = Expr(p, a).maximum(Expr(p, b))
    return p.where((top.maximum(0) > -1).data, neither_less, no)


def erfc(p: AllPrimitives, data: Any) -> Any:
    x = Expr(p, data).widened()
    z = abs(x)
    z = z.fill(z > 30, 30)  # Already 0 there, and inf would make t NaN.
    t = (z - 3) / (z + 3)
    first, *rest = _ERFC_FITS[x.dtype]
    fit = t.full((), first)
    for coefficient in rest:
        fit = fit * t + coefficient
    # Rounding z * z would cost the tail its accuracy, and a multiple of 1/64 squares exactly.
    coarse = (z * 64).cast("int32").cast(x.dtype) / 64
    tail = fit / (z * 2 + 1) * ((coarse - z) * (coarse + z)).exp() * (-coarse * coarse).exp()
    return tail.fill(x < 0, 2 - tail).cast(p.dtype_of(data)).data


def expm1(p: AllPrimitives, data: Any) -> Any:
    x = Expr(p, data).widened()
    # The series, not a trick with log(exp(x)), since GPUs' log has no relative accuracy near 1.
    series = x.full((), 1)
    for order in range(9 if x.dtype == "float32" else 16, 1, -1):
        series = series * x / order + 1
    return (series * x).where(abs(x) < 0.5, x.exp() - 1).cast(p.dtype_of(data)).data


def log1p(p: AllPrimitives, data: Any) -> Any:
    x = Expr(p, data).widened()
    s = x / (x + 2)  # log(1 + x) = 2 atanh(s)
    square, series = s * s, s.full((), 0)
    for order in range(15 if x.dtype == "float32" else 35, 0, -2):
        series = series * square + 2 / order
    return (series * s).where(abs(s) < 1 / 3, (x + 1).log()).cast(p.dtype_of(data)).data


def with_number(p: AllPrimitives, op: str, x: Any, number: float, number_first: bool) -> Any:
    wide, scalar = p.cast(x, "float32"), p.full((), number, "float32")
    operands = (scalar, wide) if number_first else (wide, scalar)
    return p.cast(getattr(p, op)(*operands), p.dtype_of(x))


def _nearest_integer(x: Expr) -> Expr:
    """Ties go to even. At this size, float32 has no bits left for a fraction."""
    return x + 1.5 * 2**23 - 1.5 * 2**23


def encode_fp8(p: AllPrimitives, data: Any) -> Any:
    x = Expr(p, data)
    size = abs(x)
    # Counted in the format's finest step. Halving it into 8 to 16 finds the exponent.
    steps, code = size.fill(size > 448, 448) * 512, x.full((), 0)
    for halvings in (8, 4, 2, 1):
        fits = steps < 8 * 2**halvings
        steps, code = (
            steps.where(fits, steps * 2.0**-halvings),
            code.where(fits, code + 8 * halvings),
        )
    code = code + _nearest_integer(steps)
    return code.fill(x < 0, code + 128).where(x.equals(x), 127).cast("uint8").data


def encode_int8(p: AllPrimitives, data: Any) -> Any:
    x = Expr(p, data)
    whole = _nearest_integer(x.fill(x > 127, 127).maximum(-127))
    return whole.fill(whole < 0, whole + 256).cast("uint8").data


def _looked_up(p: AllPrimitives, codes: Any, codec: str) -> Any:
    shape = p.shape(codes)
    indices = p.reshape(p.cast(codes, "int32"), (math.prod(shape),))
    return p.reshape(p.take(p.from_numpy(code_values(codec)), indices, 0), shape)


def decode_fp8(p: AllPrimitives, codes: Any) -> Any:
    return _looked_up(p, codes, "fp8")


def decode_int8(p: AllPrimitives, codes: Any) -> Any:
    return _looked_up(p, codes, "int8")


def rotate(p: AllPrimitives, x: Any, matrix: Any) -> Any:
    shape = p.shape(x)
    rows = p.reshape(x, (math.prod(shape[:-1]), shape[-1]))
    return p.reshape(p.matmul(rows, p.permute(matrix, (1, 0))), shape)


def uniform(p: AllPrimitives, shape: Shape, seed: int | None) -> Any:
    return p.from_numpy(np.random.default_rng(seed).random(shape, np.float32))


def dropout_mask(p: AllPrimitives, row_words: Any, key_words: Any, threshold: int) -> Any:
    rows, keys = (p.to_numpy(x).view(np.uint32) for x in (row_words, key_words))
    return p.from_numpy(dropout.mix(rows + keys) >> 8 >= threshold)


def total_memory(p: AllPrimitives) -> int | None:
    return host_memory() if p.array_type is np.ndarray else None


def host_memory() -> int:
    import psutil  # Slow to import.

    return int(psutil.virtual_memory().total + psutil.swap_memory().total)


def replaying(p: AllPrimitives) -> AbstractContextManager[object]:
    return nullcontext()


def schedule(p: AllPrimitives, planes: Any, readers: Any) -> None:
    """An eager framework has started already."""


_DEFAULTS = (
    owns, array_signature, strides, contiguous, expand, equal, erfc, expm1, log1p, with_number,
    encode_fp8, decode_fp8, encode_int8, decode_int8, rotate, uniform, dropout_mask,
    total_memory, replaying, schedule,
)  # fmt: skip


def _written(given: object, protocol: type, name: str) -> bool:
    """A subclass of a protocol inherits its empty methods, which don't count."""
    return hasattr(given, name) and getattr(type(given), name, None) is not vars(protocol)[name]


def completed(given: Primitives[Any]) -> AllPrimitives:
    """`given`, checked, with a default for each optional primitive that it leaves out."""
    required = [name for name in vars(Primitives) if not name.startswith("_")]
    if missing := [name for name in required if not _written(given, Primitives, name)]:
        raise ArgumentTypeError(
            f"primitives lacks {', '.join(missing)}; a backend must write these"
        )
    if not REQUIRED <= set(given.dtypes) <= set(DTYPES):
        raise ArgumentError(
            f"primitives.dtypes is {sorted(given.dtypes)}; it must include {sorted(REQUIRED)} "
            f"and lie within {sorted(DTYPES)}"
        )
    members = SimpleNamespace(**{name: getattr(given, name) for name in required})
    for default in _DEFAULTS:
        name = default.__name__
        is_written = _written(given, OptionalPrimitives, name)
        setattr(members, name, getattr(given, name) if is_written else partial(default, members))
    return cast(AllPrimitives, members)
