"""Turns a file of `shaders/` into plain WGSL. WGSL has no preprocessor, so this is a small one.

    #include NAME          another file
    #if NAME, #else, #end  NAME is a constant
    #unroll i < N {        the body N times over, with `i` a constant, so that arrays which it
    }                      indexes can live in registers
    #param NAME: TYPE      a field of the uniform `p`
    #KIND NAME             an operand, bound and accessed as `shaders/operands/KIND.wgsl` says
    $NAME                  a constant that is text

Other constants become WGSL constants.
"""

import re
import struct
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from string import Template
from typing import NamedTuple

from .layout import ITEM_BYTES

FOLDER = Path(__file__).parent.with_name("shaders")
OPERAND_KINDS = ("input", "loose", "quads", "integers", "table", "output", "scratch")

Constant = bool | int | str
_FORMATS = {"vec4<u32>": "4I", "vec2<u32>": "2I", "u32": "I", "i32": "i", "f32": "f"}
_INCLUDE = re.compile(r"^#include (\S+)$", re.M)
_IF = re.compile(r"^ *#if (\w+)\n(.*?)(?:^ *#else\n(.*?))?^ *#end\n", re.M | re.S)
_UNROLL = re.compile(r"^( *)#unroll (\w+) < (\w+) \{\n(.*?)^\1\}\n", re.M | re.S)
_OPERAND = re.compile(rf"^#({'|'.join(OPERAND_KINDS)}) (\w+).*$", re.M)
_PARAM = re.compile(r"^#param (\w+): (\S+).*\n", re.M)


class Shader(NamedTuple):
    name: str
    source: str
    operands: tuple[str, ...]  # in the order of their bindings, from 1
    kinds: tuple[str, ...]
    params: tuple[str, ...]
    packer: struct.Struct


@cache
def _text(name: str) -> str:
    text = (FOLDER / f"{name}.wgsl").read_text("utf-8")
    return _INCLUDE.sub(lambda match: _text(match[1]), text)


def _chosen(text: str, constants: Mapping[str, Constant]) -> str:
    return _IF.sub(lambda match: match[2] if constants[match[1]] else match[3] or "", text)


def _unrolled(text: str, constants: Mapping[str, Constant]) -> str:
    def repeated(match: re.Match[str]) -> str:
        indent, index, count, body = match.groups()
        body = _unrolled(body, constants)
        rounds = range(int(constants.get(count, count)))
        return "".join(f"{indent}{{ const {index} = {i}u;\n{body}{indent}}}\n" for i in rounds)

    return _UNROLL.sub(repeated, text)


def with_stored_params(source: str) -> str:
    """The same shader, with `p` copied from a storage buffer rather than read from a uniform one.

    Mesa's software driver compiles a large shader afresh for each dispatch whose uniforms bound a
    loop, to inline them.
    """
    stored = "var<storage, read> stored_p: Params;\nvar<private> p: Params;"
    source = source.replace("var<uniform> p: Params;", stored)
    return re.sub(r"^fn main\([^{]*\{", r"\g<0> p = stored_p;", source, flags=re.M)


@cache
def shader(
    name: str, dtypes: tuple[tuple[str, str], ...], settings: tuple[tuple[str, Constant], ...]
) -> Shader:
    """The file `name`, for operands of these dtypes, and with these constants."""
    constants, dtype_of = dict(settings), dict(dtypes)
    operands: dict[str, str] = {}

    def bound(match: re.Match[str]) -> str:
        kind, operand = match.groups()
        operands[operand] = kind
        dtype = dtype_of.get(operand, "float32")
        per_word = 4 // ITEM_BYTES[dtype]
        text = _text("operands/place") + _text(f"operands/{kind}")
        return Template(_chosen(text, {**constants, "NARROW": per_word > 1})).substitute(
            x=operand,
            binding=len(operands),
            dtype=dtype,
            format="half" if per_word == 2 else dtype,
            halved="1u" if dtype == "int4" else "0u",
            per_word=f"{per_word}u",
        )

    text = _OPERAND.sub(bound, _chosen(_text("common") + _text(name), constants))
    text = Template(_unrolled(text, constants)).substitute(constants)
    # Widest first, so that WGSL's alignment leaves no gaps.
    params = sorted(_PARAM.findall(text), key=lambda param: list(_FORMATS).index(param[1]))
    header = [f"struct Params {{ {', '.join(f'{field}: {kind}' for field, kind in params)} }}"]
    header += [
        f"const {key} = {str(value).lower() if isinstance(value, bool) else f'{value}u'};"
        for key, value in settings
        if not isinstance(value, str)
    ]
    return Shader(
        name,
        "\n".join([*header, _PARAM.sub("", text)]),
        tuple(operands),
        tuple(operands.values()),
        tuple(field for field, _ in params),
        struct.Struct("<" + "".join(_FORMATS[kind] for _, kind in params)),
    )
