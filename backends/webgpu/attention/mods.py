"""Writes a mods' program as WGSL functions, and packs what they read."""

import functools
from typing import cast

import numpy as np
from numpy.typing import NDArray

from ....backend_api.calls import AttentionCall
from ....backend_api.mods.program import Kind, Mods, Program
from ....backend_api.mods.source import OPERATORS, Dialect, name_of, statements
from ....backend_api.mods.tracing import packed_size
from ....backend_api.plan import AttentionPlan
from ....fallback.attention.mod_arrays import HEADER, packed_floats, packed_integers, table_of
from ....fallback.defaults import completed
from ..device.array import Array, Owner
from ..device.device import Device
from ..dispatch.layout import packed
from ..primitives import WebGpuPrimitives

LAYOUTS = {"mod_words": packed((1,), "int32")}
"""It is bound from its buffer's start, so that no program follows its size."""


def _constant(value: float, kind: Kind) -> str:
    if kind == "float":
        return f"from_bits({np.float32(value).view(np.uint32)}u)"
    return f"i32({int(value)})" if kind == "int" else str(bool(value)).lower()


_WGSL = Dialect(
    "    let {name} = {value};\n",
    OPERATORS
    | {op: f"{op}_of({{0}})" for op in ("exp", "log", "sqrt", "tanh", "erf")}
    | {op: f"{op}({{0}})" for op in ("abs", "floor")}
    | {op: f"{op}({{0}}, {{1}})" for op in ("min", "max", "outside")}
    | dict(zip("bhij", ("pair.x", "pair.y", "pair.z", "pair.w"), strict=True))
    | {
        "int number": f"mod_words[{HEADER} + {{0}}]",
        "float number": f"bitcast<f32>(mod_words[{HEADER} + {{0}}])",
        "int load": "mod_words[mod_words[MOD_INTEGERS_AT] + {0}]",
        "float load": "bitcast<f32>(mod_words[mod_words[MOD_FLOATS_AT] + {0}])",
        "int div": "floor_divided({0}, {1})",
        "bool xor": "{0} != {1}",
        "shl": "{0} << u32({1})",
        "shr": "{0} >> u32({1})",
        "to_int": "i32({0})",
        "to_float": "f32({0})",
        "where": "select({2}, {1}, {0})",
        "offset": "offset_of({0}, {1})",
    },
    _constant,
)


@functools.lru_cache(maxsize=256)
def source_of(program: Program) -> str:
    def function(signature: str, output: int | None) -> str:
        body = "".join(statements(program, _WGSL, output))
        result = "true" if output is None else name_of(output)
        return f"fn {signature} {{\n{body}    return {result};\n}}\n"

    return (
        function("mod_shows(pair: vec4<i32>) -> bool", program.shown)
        + function("mod_score(pair: vec4<i32>, score: f32) -> f32", program.checked_score)
        + function("mod_slope(pair: vec4<i32>, score: f32) -> f32", program.slope)
    )


def declines(call: AttentionCall, storage_buffers: int) -> str | None:
    """`storage_buffers` is how many the shader binds without mods."""
    if call.mods is None:
        return None
    device, needed = call.q.device, storage_buffers + 1
    if device.storage_buffers < needed:
        return f"mods need {needed} storage buffers here, not {device.storage_buffers}"
    words = sum(packed_size(x.shape) for x in call.mods.arrays) + len(call.mods.numbers)
    words += 3 * len(AttentionPlan(call).keys) + HEADER + 2
    return None if device.limits.binds(4 * words) else "the mods' arrays don't fit one binding"


def lines_of(plan: AttentionPlan) -> NDArray[np.int32]:
    """The shaders count positions from the least that any key has."""
    lines = plan.mod_lines.copy()
    if plan.key_positions is not None and plan.key_positions.size:
        lines[:, 2] += plan.key_positions.min()
    return lines


def words_of(device: Owner, mods: Mods, lines: NDArray[np.int32]) -> Array:
    p = completed(WebGpuPrimitives(cast(Device, device)))
    floats = packed_floats(p, mods.arrays, "float32")
    table = device.upload(table_of(mods, lines, floats.layout.size), "int32")
    bits = floats.view(floats.layout._replace(dtype="int32"))
    words: Array = p.concat([table, bits, packed_integers(p, mods.arrays)], 0)
    return words
