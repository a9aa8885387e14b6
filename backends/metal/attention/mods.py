"""Writes a mods' program as MSL functions, and packs what they read."""

import functools
import math

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ....backend_api.mods.program import Kind, Mods, Program
from ....backend_api.mods.source import OPERATORS, Dialect, name_of, statements
from ....backend_api.plan import AttentionPlan
from ....fallback.attention.mod_arrays import HEADER, packed_floats, packed_integers, table_of
from ....fallback.defaults import completed
from ..primitives import MlxPrimitives, from_host


def _constant(value: float, kind: Kind) -> str:
    if kind != "float":
        return f"{kind}({int(value)})"
    return f"{value!r}f" if math.isfinite(value) else "NAN" if math.isnan(value) else "INFINITY"


_MSL = Dialect(
    "  const {kind} {name} = {value};\n",
    OPERATORS
    | {op: f"metal::precise::{op}({{0}})" for op in ("exp", "log", "sqrt", "tanh")}
    | {
        f"int {op}": "wrapped(" + OPERATORS[op].format("uint({0})", "uint({1})") + ")"
        for op in ("add", "sub", "mul", "shl")
    }
    | {name: f"pair.{name}" for name in "bhij"}
    | {
        "int number": f"pair.words[{HEADER} + {{0}}]",
        "float number": f"as_type<float>(pair.words[{HEADER} + {{0}}])",
        "int load": "pair.words[pair.words[MOD_INTEGERS_AT] + {0}]",
        "float load": "as_type<float>(pair.words[pair.words[MOD_FLOATS_AT] + {0}])",
        "int div": "floor_divided({0}, {1})",
        "int abs": "{0} < 0 ? wrapped(0u - uint({0})) : {0}",
        "float abs": "metal::fabs({0})",
        "min": "metal::min({0}, {1})",
        "max": "metal::max({0}, {1})",
        "floor": "metal::floor({0})",
        "erf": "error_function({0})",
        "to_int": "int({0})",
        "to_float": "float({0})",
        "where": "{0} ? {1} : {2}",
        "offset": "offset({0}, {1})",
        "outside": "outside({0}, {1})",
    },
    _constant,
)


@functools.lru_cache(maxsize=256)
def source_of(program: Program | None) -> str:
    """The functions that `scores.metal` calls. Without mods they change nothing."""

    def function(signature: str, output: int | None, default: str) -> str:
        body = "".join(statements(program, _MSL, output)) if program else ""
        result = default if output is None else name_of(output)
        return f"inline {signature} {{\n{body}  return {result};\n}}\n"

    outputs = (program.shown, program.checked_score, program.slope) if program else (None,) * 3
    flags = int(program is not None), int(outputs[0] is not None)
    return (
        "namespace anyattn {{\nenum {{ HAS_MODS = {}, HAS_MASK_MOD = {} }};\n".format(*flags)
        + function("bool mod_shows(ModPair pair)", outputs[0], "true")
        + function("float mod_score(ModPair pair, float score)", outputs[1], "score")
        + function("float mod_slope(ModPair pair, float score)", outputs[2], "1.0f")
        + "}  // namespace anyattn\n"
    )


def lines_of(plan: AttentionPlan) -> NDArray[np.int32]:
    """The kernels count a sequence's positions from its first key's."""
    lines = plan.mod_lines.copy()
    if plan.key_positions is not None and plan.key_positions.size:
        lines[:, 2] += plan.key_positions[:, 0]
    return lines


def words_of(p: MlxPrimitives, mods: Mods, lines: NDArray[np.int32]) -> list[mx.array]:
    """The parts of their buffer, all as int32."""
    whole = completed(p)
    floats = mx.view(packed_floats(whole, mods.arrays, "float32"), mx.int32, stream=p.device)
    return [
        from_host(table_of(mods, lines, floats.size)),
        floats,
        packed_integers(whole, mods.arrays),
    ]
