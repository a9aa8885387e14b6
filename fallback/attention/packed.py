"""Packed sequences and the caller's pages, as one plain call for each sequence.

Those calls are dispatched again, so a kernel that knows neither layout still serves them.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...backend_api.calls import (
    AttentionCall,
    AttentionGradients,
    AttentionJvpCall,
    AttentionVjpCall,
    KeyCenters,
    ModGradients,
)
from ...backend_api.dtypes import FLOATS, working_dtype
from ...backend_api.plan import AttentionPlan
from ...backend_api.primitives import AllPrimitives
from ..context import Context
from ..expr import Expr, concat
from .parts import options_within


class Part(NamedTuple):
    """One sequence: its own call, and where its queries and keys lie along the token axes."""

    call: AttentionCall
    queries: range
    keys: range


def has_layout(call: AttentionCall) -> bool:
    return call.cu_seqlens_q is not None or call.block_table is not None


def _tokens(p: AllPrimitives, x: Any, span: range) -> Any:
    return None if x is None else Expr(p, x).slice(2, span).data


def _from_pages(p: AllPrimitives, x: Any, table: Any, keys: int) -> Any:
    """A sequence's K or V, `[1, Hkv, keys, D]`."""
    if x is None:
        return None
    _, heads, page_size, dim = p.shape(x)
    pages = table[: -(-keys // page_size)]
    if keys == 0:  # There may be no page to take.
        return p.full((1, heads, 0, dim), 0, p.dtype_of(x))
    tokens = Expr(p, x).take(pages, 0).swap(0, 1).reshape(1, heads, len(pages) * page_size, dim)
    return tokens.slice(2, range(keys)).data


def _own_options(p: AllPrimitives, call: AttentionCall, index: int, keys: int) -> dict[str, Any]:
    """The options that have an entry for each sequence or for each key."""
    own: dict[str, Any] = dict.fromkeys(
        ("cu_seqlens_q", "cu_seqlens_k", "block_table", "kv_lengths")
    )
    one = slice(index, index + 1)
    for name in ("q_offset", "q_lengths"):
        if (integers := getattr(call, name)) is not None:
            own[name] = integers[one]
    own |= options_within(p, call, range(keys), range(index, index + 1))
    if call.pages is not None:
        own["pages"] = call.pages._replace(
            table=call.pages.table[one], starts=call.pages.starts[one]
        )
    if (centers := call.key_centers) is not None:
        first, stop = centers.bounds[index : index + 2].tolist()
        vectors = p.slice(centers.vectors, 1, first, stop, 1)
        bounds = centers.bounds[index : index + 2] - first
        own["key_centers"] = KeyCenters(vectors, centers.first_keys[first:stop], bounds)
    if call.key_positions is not None:
        own["key_positions"] = call.key_positions[one, :keys]
    return own


def parts(p: AllPrimitives, call: AttentionCall) -> Iterator[Part]:
    plan = AttentionPlan(call)
    for index, (count, length, _, _, first_query, first_key) in enumerate(plan.sequences.tolist()):
        keys, own = range(first_key, first_key + length), _own_options(p, call, index, length)
        if plan.is_packed:
            queries = range(first_query, first_query + count)
            own["q"] = _tokens(p, call.q, queries)
        else:
            queries = range(call.sizes.queries)
            own["q"] = Expr(p, call.q).slice(0, range(index, index + 1)).data
        for name, x in (("k", call.k), ("v", call.v)):
            if call.block_table is not None:
                own[name] = _from_pages(p, x, call.block_table[index], length)
            elif call.pages is None:
                own[name] = _tokens(p, x, keys)
        sizes = call.sizes._replace(batch=1, queries=len(queries), keys=length)
        yield Part(call._replace(sizes=sizes, **own), queries, keys)


def placed(
    p: AllPrimitives,
    pieces: list[tuple[range, Any]],
    shape: tuple[int, ...],
    dtype: str,
    filler: float = 0,
) -> Any:
    """An array with each piece at its span of axis 2, and `filler` between and after them."""

    def gap(tokens: int) -> Expr:
        return Expr(p, p.full((*shape[:2], tokens, *shape[3:]), filler, dtype))

    joined, end = [], 0
    for span, piece in pieces:
        if span.start > end:
            joined.append(gap(span.start - end))
        joined.append(Expr(p, piece))
        end = span.stop
    if end < shape[2] or not joined:
        joined.append(gap(shape[2] - end))
    return concat(joined, 2).data


def _per_query(
    p: AllPrimitives, call: AttentionCall, pieces: list[tuple[range, Any]], is_lse: bool = False
) -> Any:
    """An output, a tangent of it or an lse, from each sequence's."""
    batch, heads, _, queries, _, _, value_dim = call.sizes
    shape = call.lse_shape if is_lse else (batch, heads, queries, value_dim)
    dtype, filler = (working_dtype(call.dtype), -math.inf) if is_lse else (call.dtype, 0)
    if call.cu_seqlens_q is not None or not pieces:
        return placed(p, pieces, shape, dtype, filler)
    return concat([Expr(p, piece) for _, piece in pieces], 0).data


def attention(context: Context, call: AttentionCall) -> tuple[Any, Any]:
    p, op = context.primitives, "attention" if call.pages is None else "cache_attention"
    outs, lses = [], []
    for part in parts(p, call):
        if part.queries:
            out, lse = context.run(op, part.call)
            outs.append((part.queries, out))
            lses.append((part.queries, lse))
    return _per_query(p, call, outs), _per_query(p, call, lses, True) if call.return_lse else None


def attention_jvp(context: Context, call: AttentionJvpCall) -> tuple[Any, Any]:
    p, outs, tangents = context.primitives, [], []
    for forward, queries, keys in parts(p, call.forward):
        if queries:
            dq, dk, dv = (
                _tokens(p, call.dq, queries),
                _tokens(p, call.dk, keys),
                _tokens(p, call.dv, keys),
            )
            out, d_out = context.run(
                "attention_jvp", call._replace(forward=forward, dq=dq, dk=dk, dv=dv)
            )
            outs.append((queries, out))
            tangents.append((queries, d_out))
    return _per_query(p, call.forward, outs), _per_query(p, call.forward, tangents)


def attention_vjp(context: Context, call: AttentionVjpCall) -> AttentionGradients | ModGradients:
    p, whole = context.primitives, call.forward
    # What all the sequences share is widened, so that their parts of its gradient aren't rounded.
    shared = whole.sinks, *(whole.mods.arrays if whole.mods and call.wants_dmod_arrays else ())
    floats = [n for n, x in enumerate(shared) if x is not None and p.dtype_of(x) in FLOATS]
    wide = [Expr(p, x).widened().data if n in floats else x for n, x in enumerate(shared)]
    sums = {n: Expr(p, wide[n]).full(p.shape(wide[n]), 0) for n in floats}
    whole = whole._replace(sinks=wide[0])
    if whole.mods and call.wants_dmod_arrays:
        whole = whole._replace(mods=whole.mods._replace(arrays=tuple(wide[1:])))
    dq, dk, dv = [], [], []
    for forward, queries, keys in parts(p, whole):
        if queries:
            own = {
                x: _tokens(p, getattr(call, x), queries) for x in ("out", "lse", "d_out", "d_lse")
            }
            found = context.run("attention_vjp", call._replace(forward=forward, **own))
            dq.append((queries, found[0]))
            dk.append((keys, found[1]))
            dv.append((keys, found[2]))
            sums = {n: x + x.wrap(found[5][n - 1] if n else found[4]) for n, x in sums.items()}
    pairs = (dq, whole.q), (dk, whole.k), (dv, whole.v)
    gradients = [placed(p, pieces, p.shape(like), whole.dtype) for pieces, like in pairs]
    dsinks, *others = (
        sums[n].cast(p.dtype_of(x)).data if n in sums else None for n, x in enumerate(shared)
    )
    result = AttentionGradients(*gradients)._replace(dsinks=dsinks)
    return ModGradients(*result, tuple(others)) if call.wants_dmod_arrays else result
