"""Derives each result's tolerance, and compares a backend's results with the truth.

A result passes if its worst element is within a small multiple of the error that a plain
computation in the same precision makes against float64, on the same rounded inputs. No case has a
tolerance of its own.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .case import Case, Program
from .inputs import Session, float_info
from .oracle import Oracle, is_float

MULTIPLE = {"float16": 4, "bfloat16": 4, "float32": 8, "float64": 8}
"""In half precision the error is mostly one last rounding; otherwise the order of sums matters."""

_FLOAT64_GAIN = 2.0**-29
"""Nothing portable is finer than float64, so its plain error is float32's, 29 bits down."""

_LEAST_UNIT = 2.0**-103
"""Near float32's denormals, which devices may flush, there is no relative accuracy to ask for."""
_LEAST_FLOAT16_UNIT = 2.0**-14

MOST_BIAS = 1 / 8
"""In steps of the dtype. Rounding to nearest has none, and cutting bits off has 1/2."""
_STANDARD_ERRORS = 4


class Expectation(NamedTuple):
    truth: NDArray[Any]
    dtype: np.dtype[Any]
    unit: Any = None
    """What errors are measured against: the largest element, or each one. None means exact."""
    plain_error: float = 0

    @property
    def allowed(self) -> float:
        """In units. A plain computation that was lucky still counts as rounding once."""
        rounding = float(float_info(self.dtype.name).eps) / 2
        return MULTIPLE[self.dtype.name] * max(self.plain_error, rounding)


def flattened(result: Any) -> list[Any]:
    if isinstance(result, tuple | list):
        return [leaf for part in result for leaf in flattened(part)]
    return [] if result is None else [result]


def _oracle_results(case: Case, program: Program, dtype: str, exact: bool) -> list[NDArray[Any]]:
    return [
        np.asarray(x) for x in flattened(program(Session(Oracle(exact=exact), dtype, str(case))))
    ]


@functools.lru_cache(maxsize=8)
@np.errstate(all="ignore")
def expectations(case: Case, dtype: str) -> list[Expectation]:
    plain = _oracle_results(case, case.program, dtype, exact=False)
    truths = case.expected or _oracle_results(
        case, case.reference or case.program, dtype, exact=True
    )
    results = []
    for index, (truth, rounded) in enumerate(zip(truths, plain, strict=True)):
        if case.expected:
            truth = np.broadcast_to(truth, rounded.shape)
        if not is_float(rounded):
            results.append(Expectation(truth, rounded.dtype))
            continue
        truth = truth.astype(np.float64)
        overflowed = truth.astype(rounded.dtype).astype(np.float64)
        truth = np.where(np.isinf(overflowed), overflowed, truth)
        sizes = np.where(np.isfinite(truth), np.abs(truth), 0)
        least = _LEAST_FLOAT16_UNIT if rounded.dtype == np.float16 else _LEAST_UNIT
        unit = np.maximum(sizes if case.relative else sizes.max(initial=0), least)
        if rounded.dtype == np.float64 and dtype == "float64":
            error = expectations(case, "float32")[index].plain_error * _FLOAT64_GAIN
        else:
            errors = np.abs(rounded.astype(np.float64) - truth) / unit
            error = float(np.max(errors, where=np.isfinite(errors), initial=0))
        results.append(Expectation(truth, rounded.dtype, unit, error))
    return results


@np.errstate(all="ignore")
def fault(got: NDArray[Any], wanted: Expectation) -> str | None:
    """What is wrong with one result, if anything is."""
    truth = wanted.truth
    if got.shape != truth.shape:
        return f"has shape {got.shape}, but {truth.shape} is right"
    # Integers may be narrower than NumPy's, since a backend need not have int64.
    if got.dtype != wanted.dtype and not (got.dtype == np.int32 and wanted.dtype == np.int64):
        return f"has dtype {got.dtype}, but {wanted.dtype} is right"
    if wanted.unit is None:
        errors, allowed = np.asarray(got != truth), 0.0
    else:
        got = got.astype(np.float64)
        same = (got == truth) | (np.isnan(got) & np.isnan(truth))
        errors = np.where(same, 0, np.abs(got - truth) / wanted.unit)
        errors, allowed = np.where(np.isnan(errors), np.inf, errors), wanted.allowed
    if not (errors > allowed).any():
        return None
    worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    bound = (
        ""
        if wanted.unit is None
        else f" within {allowed * np.broadcast_to(wanted.unit, got.shape)[worst]:.3g}"
    )
    return (
        f"at index {worst} is {got[worst].item()!r}, but {truth[worst].item()!r} is right{bound}; "
        f"{int((errors > allowed).sum())} of {errors.size} elements are wrong"
    )


def bias_fault(got: NDArray[Any], truth: NDArray[Any]) -> str | None:
    """Which way the errors of a finite result lean, if they do by more than chance allows."""
    if got.shape != truth.shape:
        return f"has shape {got.shape}, but {truth.shape} is right"
    info, nearest = float_info(got.dtype.name), truth.astype(got.dtype).astype(np.float64)
    errors = got.astype(np.float64) - nearest
    # Errors are summed before they are divided, since one near 0 may be many of its tiny steps.
    sizes = np.maximum(np.abs(nearest), float(info.smallest_normal))
    step = float(np.ldexp(float(info.eps), np.frexp(sizes)[1] - 1).mean())
    allowed = MOST_BIAS + _STANDARD_ERRORS * errors.std() / np.sqrt(errors.size) / step
    for ways, signs in ((("toward 0", "away from 0"), np.sign(nearest)), (("down", "up"), 1)):
        bias = float((errors * signs).mean()) / step
        if not abs(bias) <= allowed:
            return (
                f"errs {ways[bias > 0]} by {abs(bias):.2f} steps of {got.dtype} on average, "
                f"but at most {allowed:.2f} is right"
            )
    return None
