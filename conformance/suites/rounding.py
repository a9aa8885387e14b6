"""Rounding to half precision has no bias.

Cutting bits off errs by under one step, which the tolerance allows. But it always errs the same
way, so a model's activations shrink layer by layer.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ...backend_api.dtypes import HALVES
from ..case import Case, require
from ..inputs import Normal, Session
from ..judge import bias_fault, flattened
from ..oracle import Oracle
from .attention import Sizes
from .typical_calls import Typical, attention_calls, layer_calls, typical

_RULE = "Results are rounded to the nearest value of their dtype, so their errors have no bias."


def _has_no_bias(call: Typical, s: Session) -> None:
    def results(session: Session, be: Any) -> list[Any]:
        arrays = flattened(call.run(be, *map(session, call.inputs)))
        return [be.to_numpy(x) for x in arrays]

    oracle = Oracle()
    for index, pair in enumerate(
        zip(results(s, s.be), results(s.beside(oracle), oracle), strict=True)
    ):
        if pair[0].dtype.name in HALVES:
            problem = bias_fault(*pair)
            require(problem is None, f"result {index} {problem}")


def _narrowed(s: Session) -> None:
    def by_cast(be: Any, x: Any) -> Any:
        return be.cast(x, s.dtype)

    _has_no_bias(Typical("cast", "", (Normal((4096,), dtype="float32"),), by_cast), s)


def _stored(s: Session) -> None:
    def by_cache(be: Any, x: Any) -> Any:
        cache = be.create_cache(1, 1, 64, 64, dtype=s.dtype)
        be.update_cache(cache, x, x)
        return be.get_cache(cache)

    _has_no_bias(
        Typical("update_cache", "", (Normal((1, 1, 64, 64), dtype="float32"),), by_cache), s
    )


def cases() -> Iterator[Case]:
    case = partial(Case, dtypes=tuple(sorted(HALVES)), asserts=True, rule=_RULE)
    x = Normal((4096,))
    arithmetic = [typical(op, "plain", x, x) for op in ("add", "mul", "div")]
    attention = attention_calls(decode=Sizes(1, 70, 16, 2, 128, 128, batch=1))
    for call in (*arithmetic, *attention, *layer_calls()):
        yield case(call.op, f"unbiased-{call.label}", partial(_has_no_bias, call))
    yield case("cast", "unbiased", _narrowed)
    yield case("update_cache", "unbiased", _stored)
