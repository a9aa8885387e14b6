"""Writes a mods' program as Triton functions, and uploads what they read."""

import functools
import hashlib
import linecache
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from ....backend_api.calls import AttentionCall
from ....backend_api.mods.program import Kind, Program
from ....backend_api.mods.source import OPERATORS, Dialect, name_of, statements
from ....backend_api.plan import AttentionPlan
from ....fallback.attention.mod_arrays import HEADER, packed_floats, packed_integers, table_of
from ....fallback.defaults import completed
from ..device import Device
from ..kernels import mod_ops, scores
from ..kernels.records import Mods
from ..primitives import TorchPrimitives

_TYPES = {"float": "tl.float32", "int": "tl.int32", "bool": "tl.int1"}
_NUMBER = f"tl.load(mods.table + ({HEADER} + {{0}}))"


def _constant(value: float, kind: Kind) -> str:
    literal = f"float('{float(np.float32(value))}')" if kind == "float" else int(value)
    return f"tl.full([], {literal}, {_TYPES[kind]})"


_TRITON = Dialect(
    "    {name} = {value}\n",
    OPERATORS
    | {op: f"tl.{op}({{0}})" for op in ("abs", "floor", "exp", "log", "erf")}
    | {
        "int number": _NUMBER,
        "float number": f"{_NUMBER}.to(tl.float32, bitcast=True)",
        "int load": "tl.load(mods.integers + {0})",
        "float load": "tl.load(mods.floats + {0})",
        "int div": "floor_divided({0}, {1})",
        "min": "tl.minimum({0}, {1})",
        "max": "tl.maximum({0}, {1})",
        "sqrt": "tl.sqrt_rn({0})",
        "tanh": "tanh({0}, False)",
        "to_int": "{0}.to(tl.int32)",
        "to_float": "{0}.to(tl.float32)",
        "where": "tl.where({0}, {1}, {2})",
        "offset": "offset({0}, {1})",
        "outside": "outside({0}, {1})",
    },
    _constant,
)


@dataclass(frozen=True)
class ModFunctions:
    """Triton keys its caches on a constant's text, which here is the digest of the source."""

    digest: str
    has_mask: bool
    shows: Any = field(repr=False)  # (mods, b, h, i, j), where `has_mask`
    score: Any = field(repr=False)  # (score, mods, b, h, i, j) gives the new one, and its slope
    add_gradients: Any = field(repr=False)  # (d_scores, visible, score, mods, b, h, i, j)


def _source(program: Program, digest: str) -> str:
    def function(name: str, first: str, outputs: tuple[int | None, ...], *last: str) -> str:
        body = "".join([*statements(program, _TRITON, *outputs), *(f"    {x}\n" for x in last)])
        return f"@triton.jit\ndef {name}_{digest}({first}mods, b, h, i, j):\n{body}\n\n"

    shown, results = program.shown, (program.checked_score, program.slope)
    adds = [
        f"add_terms(mods.sums, {place}, tl.where(visible, d_scores * {factor}, 0.0))"
        for place, factor in (map(name_of, pair) for pair in program.partials)
    ]
    needed = sum(program.partials, ())
    return (
        function("shows", "", (shown,), f"return {shown is None or name_of(shown)}")
        + function("score", "score, ", results, f"return {', '.join(map(name_of, results))}")
        + function("add_gradients", "d_scores, visible, score, ", needed, *adds, "return")
    )


@functools.lru_cache(maxsize=256)
def functions_of(program: Program) -> ModFunctions:
    digest = hashlib.sha256(_source(program, "").encode()).hexdigest()[:32]
    source, name = _source(program, digest), f"<anyattn mods {digest}>"
    # Triton reads a function's source, and would find no file.
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    names = {**vars(mod_ops), "tanh": scores.tanh, "tl": tl, "triton": triton}
    exec(compile(source, name, "exec"), names)
    functions = (names[f"{x}_{digest}"] for x in ("shows", "score", "add_gradients"))
    return ModFunctions(digest, program.shown is not None, *functions)


def on_device(device: Device, call: AttentionCall, plan: AttentionPlan, has_sums: bool) -> Mods:
    assert call.mods is not None
    p, arrays = completed(TorchPrimitives(device)), call.mods.arrays
    table, floats = table_of(call.mods, plan.mod_lines, 0), packed_floats(p, arrays, "float32")
    sums = torch.zeros_like(floats, dtype=torch.float64) if has_sums else None
    return Mods(device.upload(table), floats, packed_integers(p, arrays), sums)
