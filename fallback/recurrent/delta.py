"""The gated delta rule and its vjp. `chunks.py` has the arithmetic."""

import math
from typing import Any

import numpy as np

from ...backend_api.calls import DeltaCall, DeltaGradients, DeltaVjpCall
from ...backend_api.dtypes import working_dtype
from ...backend_api.primitives import AllPrimitives
from ..context import Context
from ..expr import Expr, concat, padded
from .chunks import Chunks
from .sequences import Batch, batches, packed_states, packed_tokens, through_slots

_CHUNK, _CHUNK_PER_CHANNEL = 64, 16
_SPAN_ELEMENTS = 2**22
"""Bounds each temporary array, unless one chunk of all the heads is larger."""
_LEAST_GATE = -1000.0
"""Its exponential is 0 even in float64, but it can be multiplied by 0, as -inf can't."""


def _root(x: Expr) -> Expr:
    return ((x * x).sum(-1) + 1e-6).sqrt()


class _Spans:
    """A plain call's tokens, cut into spans of whole chunks."""

    def __init__(self, p: AllPrimitives, call: DeltaCall) -> None:
        self.p, self.call, self.dtype = p, call, working_dtype(call.dtype)
        batch, key_heads, heads, tokens, key_dim, value_dim = call.sizes
        self.heads, self.group = batch * heads, heads // key_heads
        largest = _CHUNK_PER_CHANNEL if call.per_channel else _CHUNK
        self.chunk = min(largest, 1 << (tokens - 1).bit_length())
        of_gates = self.chunk**2 * (key_dim if call.per_channel else 1)
        elements = max(of_gates, max(key_dim, self.chunk) * max(value_dim, self.chunk))
        length = self.chunk * max(1, _SPAN_ELEMENTS // (self.heads * elements))
        self.all = [range(at, min(at + length, tokens)) for at in range(0, tokens, length)]

    def state(self, x: Any) -> Expr:
        shape = self.heads, 1, self.call.sizes.key_dim, self.call.sizes.value_dim
        x = self.p.full(shape, 0, self.dtype) if x is None else x
        return Expr(self.p, x).cast(self.dtype).reshape(*shape)

    def tokens(self, x: Any, span: range) -> Expr:
        return Expr(self.p, x).slice(2, span).cast(self.dtype)

    def chunked(self, x: Expr) -> Expr:
        """Zeros fill the last chunk. As tokens, they leave the state as it is."""
        x = x.reshape(self.heads, x.shape[2], math.prod(x.shape[3:]))
        x = padded(x, 1, 0, -x.shape[1] % self.chunk, 0)
        return x.reshape(self.heads, x.shape[1] // self.chunk, self.chunk, x.shape[2])

    def unchunked(self, x: Expr, span: range) -> Expr:
        batch, _, heads, *_ = self.call.sizes
        _, count, size, width = x.shape
        return x.reshape(batch, heads, count * size, width).slice(2, range(len(span)))

    def operands(self, span: range) -> list[Expr]:
        """Those of `Chunks`."""
        call = self.call
        q, k, v, g, beta = (self.tokens(x, span) for x in call[:5])
        if call.normalize:
            q, k = q / _root(q), k / _root(k)
        q = q * call.scale
        if self.group > 1:
            q, k = (x.take(np.arange(call.sizes.value_heads) // self.group, 1) for x in (q, k))
        return [self.chunked(x) for x in (q, k, v, g.maximum(_LEAST_GATE), beta)]

    def key_gradient(self, x: Any, gradient: Expr, span: range) -> Expr:
        """From the gradient of what `operands` made of q or k, to that of `x` itself."""
        batch, key_heads, _, _, key_dim, _ = self.call.sizes
        if self.group > 1:
            gradient = gradient.reshape(batch, key_heads, self.group, len(span), key_dim).sum(2)
            gradient = gradient.reshape(batch, key_heads, len(span), key_dim)
        if not self.call.normalize:
            return gradient
        raw = self.tokens(x, span)
        unit = raw / (root := _root(raw))
        return (gradient - unit * (gradient * unit).sum(3)) / root


def _causal_forward(operands: list[Expr], state: Expr) -> tuple[Expr, Expr]:
    """A product over a chunk would carry a token's NaN or infinity to the tokens before it.

    So those are taken out, and what depends on them is set to NaN afterwards.
    """
    q, k, v, g, beta = operands
    is_clean = (v * 0 + ((k * 0).sum(3) + (g * 0).sum(3) + beta * 0)).equals(0)
    k, v, g, beta = (x.where((x * 0).equals(0), 0) for x in (k, v, g, beta))
    chunks = Chunks(q, k, v, g, beta)
    out, state = chunks.forward(state)
    heads, count, size, value_dim = v.shape
    place = v.arange(count * size).cast(v.dtype).reshape(1, count, size, 1)
    from_end = (count * size - place).fill(is_clean, 0).reshape(heads, count * size, value_dim)
    first = count * size - from_end.max(1).reshape(heads, 1, 1, value_dim)
    return out.where(place < first, math.nan), state.where(first > count * size - 1, math.nan)


def _call_of(p: AllPrimitives, call: DeltaCall, batch: Batch) -> DeltaCall:
    count, length = batch.tokens.shape
    q, k, v, g, beta = (batch.gathered(Expr(p, x)).data for x in call[:5])
    state = None if call.state is None else batch.states(Expr(p, call.state)).data
    sizes = call.sizes._replace(sequences=count, tokens=length)
    return call._replace(q=q, k=k, v=v, g=g, beta=beta, state=state, sizes=sizes, cu_seqlens=None)


def _zeros_like(p: AllPrimitives, x: Any) -> Any:
    return p.full(p.shape(x), 0, p.dtype_of(x))


def _fresh_state(p: AllPrimitives, call: DeltaCall, x: Any) -> Expr:
    """A new array, as any other result would be."""
    zeros = Expr(p, p.full(call.sizes.state_shape, 0, working_dtype(call.dtype)))
    return zeros if x is None else zeros + Expr(p, x).cast(zeros.dtype)


def gated_delta_rule(context: Context, call: DeltaCall) -> tuple[Any, Any]:
    p, sizes = context.primitives, call.sizes

    def run(plain: DeltaCall) -> tuple[Expr, Expr]:
        out, state = context.run("gated_delta_rule", plain)
        return Expr(p, out), Expr(p, state)

    if call.slots is not None:
        out, state = through_slots(
            Expr(p, call.state), call.slots, lambda x: run(call._replace(state=x.data, slots=None))
        )
        return out.data, state.data
    if call.cu_seqlens is not None:
        each = [*batches(call.cu_seqlens, 2)]
        outs, states = zip(*(run(_call_of(p, call, batch)) for batch in each), strict=True)
        return packed_tokens(each, outs, sizes.tokens).data, packed_states(each, states).data
    if 0 in sizes:
        return _zeros_like(p, call.v), _fresh_state(p, call, call.state).data
    spans = _Spans(p, call)
    state, parts = spans.state(call.state), []
    for span in spans.all:
        out, state = _causal_forward(spans.operands(span), state)
        parts.append(spans.unchunked(out, span).cast(call.dtype))
    return concat(parts, 2).data, state.reshape(*sizes.state_shape).data


def _packed_vjp(context: Context, call: DeltaVjpCall, each: list[Batch]) -> DeltaGradients:
    p, forward, results = context.primitives, call.forward, []
    for batch in each:
        d_state = None if call.d_state is None else batch.states(Expr(p, call.d_state)).data
        d_out = batch.gathered(Expr(p, call.d_out)).data
        plain = DeltaVjpCall(_call_of(p, forward, batch), d_out, d_state)
        results.append([Expr(p, x) for x in context.run("gated_delta_rule_vjp", plain)])
    *by_token, d_states = zip(*results, strict=True)
    dq, dk, dv, dg, dbeta = (packed_tokens(each, x, forward.sizes.tokens).data for x in by_token)
    return DeltaGradients(dq, dk, dv, dg, dbeta, packed_states(each, d_states).data)


def gated_delta_rule_vjp(context: Context, call: DeltaVjpCall) -> DeltaGradients:
    """It keeps a state for each span, and works out those of a span's chunks again."""
    p, forward = context.primitives, call.forward
    if forward.cu_seqlens is not None:
        return _packed_vjp(context, call, [*batches(forward.cu_seqlens, 2)])
    if 0 in forward.sizes:
        zeros = [_zeros_like(p, x) for x in forward[:5]]
        return DeltaGradients._make([*zeros, _fresh_state(p, forward, call.d_state).data])
    spans = _Spans(p, forward)
    states = [spans.state(forward.state)]
    for span in spans.all[:-1]:
        states.append(Chunks(*spans.operands(span)).walk(states[-1])[0][-1])
    d_state, parts = spans.state(call.d_state), []
    for span in reversed(spans.all):
        d_out = spans.chunked(spans.tokens(call.d_out, span))
        chunked, d_state = Chunks(*spans.operands(span)).backward(states.pop(), d_out, d_state)
        dq, dk, *rest = (spans.unchunked(x, span) for x in chunked)
        dq = spans.key_gradient(forward.q, dq * forward.scale, span)
        gradients = dq, spans.key_gradient(forward.k, dk, span), *rest
        parts.append([x.cast(p.dtype_of(y)) for x, y in zip(gradients, forward[:5], strict=True)])
    joined = [
        concat([part[i] for part in reversed(parts)], 2).reshape(*p.shape(x)).data
        for i, x in enumerate(forward[:5])
    ]
    return DeltaGradients._make([*joined, d_state.reshape(*forward.sizes.state_shape).data])
