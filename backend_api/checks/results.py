"""Checks what a kernel returns, so that a slip in one is an error that names it."""

from collections.abc import Callable
from typing import Any

from .. import calls
from ..dtypes import working_dtype
from ..errors import KernelResultError
from ..primitives import AllPrimitives, Shape
from .values import describe

Wanted = tuple[Shape, str] | None
"""An array's shape and dtype, or None for an entry that nobody reads."""


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _wanted(p: AllPrimitives, op: str, call: Any) -> Wanted | list[Wanted]:
    def like(x: Any) -> Wanted:
        return None if x is None else (p.shape(x), p.dtype_of(x))

    forward = getattr(call, "forward", call)
    if isinstance(forward, calls.AttentionCall):
        batch, heads, kv_heads, queries, keys, _, value_dim = forward.sizes
        out, wide = (
            ((batch, heads, queries, value_dim), forward.dtype),
            working_dtype(forward.dtype),
        )
        if op == "attention_mass":
            is_paged = call.pages is not None or call.block_table is not None
            lines = len(call.kv_lengths) if is_paged and call.cu_seqlens_q is not None else batch
            return (lines, kv_heads, keys), wide
        if op == "attention_vjp":
            bias = forward.bias if call.wants_dbias else None
            likes = forward.q, forward.k, forward.v, bias, forward.sinks
            return [*map(like, likes), *[None] * call.wants_dmod_arrays]
        if op == "attention_jvp":
            return [out, out]
        return [out, (call.lse_shape, wide) if call.return_lse else None]
    if isinstance(forward, calls.DeltaCall):
        state: Wanted = forward.sizes.state_shape, working_dtype(forward.dtype)
        if forward is not call:
            return [*map(like, forward[:5]), state]
        return [like(call.v), state if call.slots is None else like(call.state)]
    if isinstance(forward, calls.CausalConvCall):
        state = (
            forward.state_shape(p.shape(forward.x), p.shape(forward.weight)),
            p.dtype_of(forward.x),
        )
        if forward is not call:
            return [*map(like, forward[:3]), state]
        return [like(call.x), state if call.slots is None else like(call.state)]
    if op == "update_cache":
        return [*map(like, call.planes)]
    shape, dtype = p.shape(call[0]), p.dtype_of(call[0])
    match op:
        case "merge_attention":
            return [like(call.out_a), like(call.lse_a)]
        case "attention_reshape":
            heads, dim, past = p.shape(call.past_key)
            new, held = shape[0], past + shape[0]
            return [(x, dtype) for x in ((heads, new, dim), (heads, dim, held), (heads, held, dim))]
        case "argmax":
            return _resized(shape, call.axis, 1), "int32"
        case "topk":
            return [(_resized(shape, call.axis, call.k), x) for x in (dtype, "int32")]
        case "linear":
            return (*shape[:-1], p.shape(call.weight)[0]), dtype
        case "conv2d":
            return (shape[0], p.shape(call.weight)[0], *call.out_size), dtype
        case "max_pool2d" | "avg_pool2d":
            return (*shape[:2], *call.out_size), dtype
        case "batch_norm":
            return [(shape, dtype), like(call.running_mean), like(call.running_var)]
    return shape, dtype


def checked_result(
    p: AllPrimitives, kernel: str, op: str, run: Callable[[Any], Any], call: Any
) -> Any:
    """`run(call)`, if that is what the record's docstring asks for."""
    wanted = _wanted(p, op, call)  # First, since a write consumes its planes.
    result = run(call)

    def found(x: Any) -> object:
        return (tuple(p.shape(x)), p.dtype_of(x)) if p.owns(x) else describe(x)

    got = [*map(found, result)] if isinstance(result, tuple | list) else found(result)
    if isinstance(wanted, list) and isinstance(got, list):
        if op == "attention_vjp":  # `AttentionGradients` has defaults.
            got += [None] * (len(wanted) - len(got))
        if len(got) == len(wanted) and all(
            x in (None, y) for x, y in zip(wanted, got, strict=True)
        ):
            return result
    elif got == wanted:
        return result
    raise KernelResultError(
        f"the kernel {kernel!r} returned {got} for {op}, but must return {wanted}; "
        "a list stands for a tuple of results, each a shape and a dtype"
    )
