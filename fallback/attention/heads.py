"""Splits a fused projection into heads, and appends its keys and values to the past ones."""

from typing import Any

from ...backend_api.calls import AttentionReshapeCall
from ..context import Context
from ..expr import Expr, concat


def attention_reshape(context: Context, call: AttentionReshapeCall) -> tuple[Any, Any, Any]:
    qkv, past_key, past_value = (Expr(context.primitives, x) for x in call)
    heads, dim, _ = past_key.shape
    tokens = qkv.shape[0]
    thirds = qkv.reshape(tokens, 3, heads, dim).permute(1, 2, 0, 3)
    q, k, v = (thirds.slice(0, range(i, i + 1)).reshape(heads, tokens, dim) for i in range(3))
    return q.data, concat([past_key, k.swap()], 2).data, concat([past_value, v], 1).data
