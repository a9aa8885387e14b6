"""The gated delta rule and the causal convolution, one token at a time."""

from itertools import pairwise
from typing import Any

import numpy as np


def _spans(batch: int, tokens: int, cu_seqlens: Any) -> list[tuple[int, range]]:
    """Each sequence's line of the batch, and its tokens."""
    if cu_seqlens is None:
        return [(b, range(tokens)) for b in range(batch)]
    return [(0, range(*ends)) for ends in pairwise(cu_seqlens)]


def _length(x: Any, normalize: bool) -> Any:
    return np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) if normalize else 1


class _Rule:
    """The operands with a query, a key and a decay for each value head."""

    def __init__(
        self,
        q: Any,
        k: Any,
        v: Any,
        g: Any,
        beta: Any,
        state: Any = None,
        scale: float | None = None,
        normalize: bool = False,
        cu_seqlens: Any = None,
    ) -> None:
        self.scale = max(q.shape[3], 1) ** -0.5 if scale is None else float(scale)
        self.q, self.k = (
            np.repeat(x / _length(x, normalize), v.shape[1] // q.shape[1], 1) for x in (q, k)
        )
        self.v, self.beta = v, beta[..., None]
        self.decay = np.exp(g if g.ndim == 4 else g[..., None])[..., None]
        self.spans = _spans(len(q), q.shape[2], cu_seqlens)
        shape = len(self.spans), v.shape[1], q.shape[3], v.shape[3]
        self.state = np.zeros(shape, q.dtype) if state is None else state.copy()

    def advance(self, state: Any, b: int, t: int) -> tuple[Any, Any, Any]:
        """The state after its decay, the token's `v - Sᵀk`, and the new state."""
        k, decayed = self.k[b, :, t], self.decay[b, :, t] * state
        error = self.v[b, :, t] - np.einsum("hkv,hk->hv", decayed, k)
        return decayed, error, decayed + k[..., None] * (self.beta[b, :, t] * error)[:, None]


def gated_delta_rule(q: Any, k: Any, v: Any, g: Any, beta: Any, **options: Any) -> Any:
    rule, out = _Rule(q, k, v, g, beta, **options), np.zeros(v.shape, v.dtype)
    for n, (b, span) in enumerate(rule.spans):
        for t in span:
            rule.state[n] = rule.advance(rule.state[n], b, t)[2]
            out[b, :, t] = rule.scale * np.einsum("hkv,hk->hv", rule.state[n], rule.q[b, :, t])
    return out, rule.state


def gated_delta_rule_vjp(
    q: Any, k: Any, v: Any, g: Any, beta: Any, d_out: Any, d_state: Any = None, **options: Any
) -> Any:
    rule = _Rule(q, k, v, g, beta, **options)
    dq, dk, dg, dv, dbeta = (np.zeros(x.shape, q.dtype) for x in (*[rule.q] * 3, v, beta))
    d_states = np.zeros_like(rule.state) if d_state is None else d_state.copy()
    for n, (b, span) in enumerate(rule.spans):
        states, d = [rule.state[n]], d_states[n]
        for t in span[:-1]:
            states.append(rule.advance(states[-1], b, t)[2])
        for t in reversed(span):
            at = b, slice(None), t
            decayed, error, state = rule.advance(states.pop(), b, t)
            dq[at] = rule.scale * np.einsum("hkv,hv->hk", state, d_out[at])
            d += rule.scale * rule.q[at][..., None] * d_out[at][:, None]
            d_update = np.einsum("hkv,hk->hv", d, rule.k[at])
            dbeta[at], dv[at] = (d_update * error).sum(-1), rule.beta[at] * d_update
            dk[at] = np.einsum("hkv,hv->hk", d, rule.beta[at] * error)
            dk[at] -= np.einsum("hkv,hv->hk", decayed, dv[at])
            d -= rule.k[at][..., None] * dv[at][:, None]
            dg[at] = (d * decayed).sum(-1)
            d *= rule.decay[at]

    def of_key_heads(x: Any, gradient: Any) -> Any:
        gradient = gradient.reshape(*x.shape[:2], v.shape[1] // x.shape[1], *x.shape[2:]).sum(2)
        if not options.get("normalize"):
            return gradient
        length = _length(x, True)
        return gradient / length - x * (gradient * x).sum(-1, keepdims=True) / length**3

    dg = dg if g.ndim == 4 else dg.sum(-1)
    return of_key_heads(q, dq), of_key_heads(k, dk), dv, dg, dbeta, d_states


def _lines(x: Any, width: int, state: Any, cu_seqlens: Any) -> list[tuple[int, range, Any]]:
    """Beside each of `_spans`, the sequence's state and then its tokens."""
    zeros = np.zeros((width - 1, x.shape[2]), x.dtype)
    return [
        (b, span, np.concatenate([zeros if state is None else state[n], x[b, span]]))
        for n, (b, span) in enumerate(_spans(len(x), x.shape[1], cu_seqlens))
    ]


def causal_conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    state: Any = None,
    activation: str | None = None,
    cu_seqlens: Any = None,
) -> Any:
    width = weight.shape[1]
    lines, out = _lines(x, width, state, cu_seqlens), np.zeros(x.shape, x.dtype)
    final = np.zeros((len(lines), width - 1, x.shape[2]), x.dtype)
    for n, (b, span, line) in enumerate(lines):
        for i, t in enumerate(span):
            out[b, t] = (line[i : i + width] * weight.T).sum(0) + (0 if bias is None else bias)
        final[n] = line[len(span) :]
    return (out / (1 + np.exp(-out)) if activation else out), final


def causal_conv1d_vjp(
    x: Any,
    weight: Any,
    bias: Any,
    d_out: Any,
    d_state: Any = None,
    state: Any = None,
    activation: str | None = None,
    cu_seqlens: Any = None,
) -> Any:
    width = weight.shape[1]
    sums, final = causal_conv1d(x, weight, bias, state, None, cu_seqlens)
    if activation:
        d_out = d_out / (1 + np.exp(-sums)) * (1 + sums / (1 + np.exp(sums)))
    dx, dweight, dstate = (np.zeros(y.shape, x.dtype) for y in (x, weight, final))
    dbias = np.zeros(len(weight), x.dtype)
    for n, (b, span, line) in enumerate(_lines(x, width, state, cu_seqlens)):
        d_line = np.zeros_like(line)
        if d_state is not None:
            d_line[len(span) :] = d_state[n]
        for i, t in enumerate(span):
            d_line[i : i + width] += d_out[b, t] * weight.T
            dweight += (d_out[b, t] * line[i : i + width]).T
            dbias += d_out[b, t]
        dstate[n], dx[b, span] = d_line[: width - 1], d_line[width - 1 :]
    return dx, dweight, None if bias is None else dbias, dstate
