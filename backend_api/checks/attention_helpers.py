"""Checks of the ops around attention."""

from typing import Any

from ..calls import AttentionReshapeCall, MaskedSoftmaxCall, MergeCall
from ..dtypes import FLOAT32_MAX, FLOATS, working_dtype
from ..primitives import AllPrimitives
from . import Builder, arrays, values


def masked_softmax(
    p: AllPrimitives, scores: Any, mask: Any, scale: Any
) -> Builder[MaskedSoftmaxCall]:
    shape, _ = arrays.array(p, "scores", scores)
    arrays.expect_axes("scores", shape, 1)
    scale = values.finite("scale", scale, -FLOAT32_MAX, FLOAT32_MAX)
    if mask is not None and arrays.mask_dtype(p, mask, shape) != "bool":
        return lambda scores, mask: MaskedSoftmaxCall(scores, scale, bias=mask)
    return lambda scores, mask: MaskedSoftmaxCall(scores, scale, mask=mask)


def merge(p: AllPrimitives, out_a: Any, lse_a: Any, out_b: Any, lse_b: Any) -> Builder[MergeCall]:
    shape, dtype = arrays.array(p, "out_a", out_a)
    arrays.expect_axes("out_a", shape, 1)
    other = arrays.matching(p, "out_b", out_b, dtype, "out_a")
    arrays.expect_shape("out_b", other, shape, "like out_a")
    for name, lse in (("lse_a", lse_a), ("lse_b", lse_b)):
        lse_shape, _ = arrays.array(p, name, lse, (working_dtype(dtype),))
        arrays.expect_shape(name, lse_shape, shape[:-1], "out_a's without its last axis")
    return MergeCall


def reshape(
    p: AllPrimitives, qkv: Any, past_key: Any, past_value: Any
) -> Builder[AttentionReshapeCall]:
    shape, dtype = arrays.array(p, "qkv", qkv, FLOATS, ("S", "3*H*D"))
    heads, dim, past = arrays.matching(p, "past_key", past_key, dtype, "qkv", ("H", "D", "P"))
    value_shape = arrays.matching(p, "past_value", past_value, dtype, "qkv", ("H", "P", "D"))
    why = f"as past_key is [H, D, P] = {(heads, dim, past)}"
    arrays.expect_shape("past_value", value_shape, (heads, past, dim), why)
    arrays.expect_shape("qkv", shape, (shape[0], 3 * heads * dim), why)
    return AttentionReshapeCall
