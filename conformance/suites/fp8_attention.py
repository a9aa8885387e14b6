"""FP8 attention. Its rounding depends on a backend's own rotation, so only its size is judged."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..case import Case, call, require, ruled
from ..inputs import Given, Session
from ..oracle import Oracle
from .attention import Sizes, option_values

MULTIPLE = 2


def _errs_as_fp8_does(inputs: Any, options: dict[str, Any], s: Session) -> None:
    def run(session: Session, op: str) -> Any:
        out = call(op, "", *inputs, **options).program(session)
        return session.be.to_numpy(out).astype(np.float64)

    truth = run(s.beside(Oracle()), "attention")
    own, plain = (
        float(np.sqrt(np.mean((run(session, "flash_attention_fp8") - truth) ** 2)))
        for session in (s, s.beside(Oracle(exact=False)))
    )
    comparison = f"the RMS error is {own:.3g}, and that of plain FP8 rounding {plain:.3g}"
    require(own <= plain * MULTIPLE, comparison)
    require(own >= plain / MULTIPLE, f"{comparison}: the inputs can't all have been rounded")


def fp8_case(label: str, inputs: Any, **options: Any) -> Case:
    return Case(
        "flash_attention_fp8", label, partial(_errs_as_fp8_does, inputs, options), asserts=True
    )


@ruled(
    "FP8 attention has attention's meaning, and about the error of plainly rounding rotated q "
    "and k, and v, to FP8."
)
def cases() -> Iterator[Case]:
    sizes = Sizes(40, 70)
    for dim in (7, 64, 80):
        yield fp8_case(f"head-{dim}", sizes._replace(head_dim=dim).inputs("swapped"))
    for name, values in option_values(sizes).items():
        if name != "return_lse":
            case = fp8_case(name, sizes.inputs(), **{"causal": name == "q_offset", name: values[0]})
            yield case.but(dtypes=("float32",))

    # A channel that is large in every key errs quite differently if the rotation is left out.
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 2, 70, 64))
    k[..., 0], q[..., 0] = 30, 0
    yield fp8_case("outlier-channel", (Given(q), Given(k), Given(v)))
    zeros = Given(np.zeros((1, 1, 3, 8)))
    yield call("flash_attention_fp8", "zeros", zeros, zeros, zeros, return_lse=True).gives(
        0, np.log(3)
    )
    yield call("flash_attention_fp8", "no-keys", *Sizes(3, 0).inputs()).gives(0)
