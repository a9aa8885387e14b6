"""The smoke tier: few enough shapes for a backend that compiles each one that it meets.

On such a backend one new shape of attention costs seconds, and a script of cache steps many
times that. So the ops that are built from many primitives get one chosen case each.
"""

from .case import Case
from .catalogue import cases

_OPS = """
    relu/middle silu/middle softmax/axis--1 linear/33
    rms_norm/width-7 layer_norm/width-7 rope/pairwise-0
    attention/usual-causal-40
    attention_vjp/empty-row attention_jvp/empty-row
    cache_attention/plain-for-1
"""


def smoke_cases() -> list[Case]:
    """The signatures, the first case of each primitive and a few ops, each in one dtype."""
    chosen = {f"ops/{name}" for name in _OPS.split()}
    primitives = {case.op: case for case in reversed(cases()) if case.stage == "primitives"}
    chosen.update(map(str, primitives.values()))
    return [
        case.but(dtypes=case.dtypes[:1])
        for case in cases()
        if case.stage == "signatures" or str(case) in chosen
    ]
