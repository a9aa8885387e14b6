"""How much attention each key gets, in two passes over the tiles, so that memory is linear."""

from typing import Any

from ...backend_api.calls import AttentionCall
from ...backend_api.dtypes import working_dtype
from ..context import Context
from . import packed
from .derivatives import TileSums
from .forward import BlockAttention, blocks_of, hidden_as_zero, safe_max


def _by_sequence(context: Context, call: AttentionCall) -> Any:
    p, sizes, dtype = context.primitives, call.sizes, working_dtype(call.dtype)
    line = 1, sizes.kv_heads, sizes.keys
    pieces = [(x.keys, context.run("attention_mass", x.call)) for x in packed.parts(p, call)]
    if call.cu_seqlens_k is not None:
        return packed.placed(p, pieces, line, dtype)
    lines = [
        p.full((0, *line[1:]), 0, dtype),
        *(packed.placed(p, [x], line, dtype) for x in pieces),
    ]
    return p.concat(lines, 0)


def attention_mass(context: Context, call: AttentionCall) -> Any:
    if packed.has_layout(call):
        return _by_sequence(context, call)
    p, sizes, dtype = context.primitives, call.sizes, working_dtype(call.dtype)
    shape = sizes.batch, sizes.kv_heads, sizes.keys
    mass = TileSums(p, (*shape, 1), dtype)
    for block in blocks_of(p, call):
        a = BlockAttention(p, call, block)
        _, row_max, row_sum = a.normaliser()
        for keys in block.key_tiles:
            scores = a.scores(a.read(0, keys), keys).scores
            weights = hidden_as_zero((scores - safe_max(row_max)).exp() / row_sum, scores)
            mass.add((block.sequences, block.kv_heads, keys), a.stacked(weights).sum(2).swap())
    return p.reshape(mass.result(dtype), shape)
