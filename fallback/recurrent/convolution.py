"""The causal convolution and its vjp, as one shifted product for each tap."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...backend_api.calls import (
    CausalConvCall,
    CausalConvGradients,
    CausalConvVjpCall,
    ElementwiseCall,
)
from ...backend_api.dtypes import working_dtype
from ...backend_api.primitives import AllPrimitives
from ..context import Context
from ..expr import Expr, concat, padded
from .sequences import Batch, batches, packed_states, packed_tokens, through_slots


def _total(terms: Iterable[Expr]) -> Expr:
    return functools.reduce(Expr.__add__, terms)


class _Window:
    """A plain call's state and tokens, end to end, in the working dtype."""

    def __init__(self, p: AllPrimitives, call: CausalConvCall) -> None:
        x = Expr(p, call.x)
        self.dtype, self.tokens = working_dtype(x.dtype), x.shape[1]
        weight = Expr(p, call.weight).cast(self.dtype).swap()
        self.taps = [weight.slice(0, range(i, i + 1)) for i in range(weight.shape[0])]
        self.held = len(self.taps) - 1
        if call.state is None:
            self.joined = padded(x, 1, self.held, 0, 0).cast(self.dtype)
        else:
            self.joined = concat([Expr(p, call.state), x], 1).cast(self.dtype)
        self.sums = _total(self.seen_by(i) * tap for i, tap in enumerate(self.taps))
        if call.bias is not None:
            self.sums = self.sums + Expr(p, call.bias).cast(self.dtype)

    def seen_by(self, tap: int) -> Expr:
        return self.joined.slice(1, range(tap, tap + self.tokens))


def _call_of(p: AllPrimitives, call: CausalConvCall, batch: Batch) -> CausalConvCall:
    state = None if call.state is None else batch.states(Expr(p, call.state)).data
    return call._replace(x=batch.gathered(Expr(p, call.x)).data, state=state, cu_seqlens=None)


def causal_conv1d(context: Context, call: CausalConvCall) -> tuple[Any, Any]:
    p = context.primitives
    dtype, tokens = p.dtype_of(call.x), p.shape(call.x)[1]

    def run(plain: CausalConvCall) -> tuple[Expr, Expr]:
        out, state = context.run("causal_conv1d", plain)
        return Expr(p, out), Expr(p, state)

    if call.slots is not None:
        out, state = through_slots(
            Expr(p, call.state),
            call.slots,
            lambda x: run(call._replace(state=x.cast(dtype).data, slots=None)),
        )
        return out.data, state.data
    if call.cu_seqlens is not None:
        each = [*batches(call.cu_seqlens, 1)]
        outs, states = zip(*(run(_call_of(p, call, batch)) for batch in each), strict=True)
        return packed_tokens(each, outs, tokens).data, packed_states(each, states).data
    window = _Window(p, call)
    out = window.sums
    if call.activation:
        out = out.wrap(context.run("silu", ElementwiseCall(out.data)))
    # A slice would keep all the tokens alive for as long as the state.
    state = window.joined.take(np.arange(tokens, tokens + window.held), 1)
    return out.cast(dtype).data, state.cast(dtype).data


def _packed_vjp(context: Context, call: CausalConvVjpCall, each: list[Batch]) -> list[Any]:
    p, forward, results = context.primitives, call.forward, []
    # With wide weights, the batches' shares of their gradients aren't rounded before the sum.
    weight, bias = (None if x is None else Expr(p, x).widened().data for x in forward[1:3])
    for batch in each:
        d_state = None if call.d_state is None else batch.states(Expr(p, call.d_state)).data
        own = _call_of(p, forward._replace(weight=weight, bias=bias), batch)
        plain = CausalConvVjpCall(own, batch.gathered(Expr(p, call.d_out)).data, d_state)
        results.append([Expr(p, x) for x in context.run("causal_conv1d_vjp", plain)])
    dx, dweight, dbias, dstate = zip(*results, strict=True)
    return [
        packed_tokens(each, dx, p.shape(forward.x)[1]),
        _total(dweight),
        None if bias is None else _total(dbias),
        packed_states(each, dstate),
    ]


def _plain_vjp(context: Context, call: CausalConvVjpCall) -> list[Any]:
    p, forward = context.primitives, call.forward
    window = _Window(p, forward)
    held, tokens, channels = window.held, window.tokens, p.shape(forward.x)[2]
    d_sums = Expr(p, call.d_out).cast(window.dtype)
    if forward.activation:
        gate, rest = (
            Expr(p, context.run("sigmoid", ElementwiseCall(x.data)))
            for x in (window.sums, -window.sums)
        )
        d_sums = d_sums * gate * (window.sums * rest + 1)
    d_joined = _total(padded(d_sums * tap, 1, i, held - i, 0) for i, tap in enumerate(window.taps))
    if call.d_state is not None:
        d_joined = d_joined + padded(Expr(p, call.d_state).cast(window.dtype), 1, tokens, 0, 0)

    def over_tokens(x: Expr) -> Expr:
        return x.reshape(x.shape[0] * tokens, channels).sum(0).reshape(channels, 1)

    return [
        d_joined.slice(1, range(held, held + tokens)),
        concat([over_tokens(d_sums * window.seen_by(i)) for i in range(held + 1)], 1),
        None if forward.bias is None else over_tokens(d_sums).reshape(channels),
        d_joined.take(np.arange(held), 1),
    ]


def causal_conv1d_vjp(context: Context, call: CausalConvVjpCall) -> CausalConvGradients:
    p, forward = context.primitives, call.forward
    if forward.cu_seqlens is None:
        gradients = _plain_vjp(context, call)
    else:
        gradients = _packed_vjp(context, call, [*batches(forward.cu_seqlens, 1)])
    return CausalConvGradients._make(
        None if x is None else x.cast(p.dtype_of(like)).data
        for x, like in zip(gradients, (*forward[:3], forward.x), strict=True)
    )
