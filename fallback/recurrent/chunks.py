"""The gated delta rule over chunks of tokens, as matrix products.

Within a chunk that starts from the state S, let `decay[t, s]` be the product of the gates after
token s up to token t, and `since_start[t]` that of all the gates up to t. The tokens' updates U
then solve a triangular system, and the rest follows from them:

    U = beta (V - (since_start K) S - kk U),    where kk[t, s] = k_t · decay[t, s] k_s for s < t
    out = (since_start Q) S + qk U,             where qk[t, s] = q_t · decay[t, s] k_s for s <= t
    next S = since_start[-1] S + (decay[-1] K)ᵀ U

Each exponent is a sum of its own gates, and never a difference of running sums. So none is
positive, and a strong gate costs its neighbours no accuracy.
"""

import functools

from ..expr import Expr, concat


def _at(x: Expr, chunk: int) -> Expr:
    return x.slice(1, range(chunk, chunk + 1))


def _times(constant: Expr, x: Expr) -> Expr:
    return constant.reshape(1, 1, *constant.shape) @ x


class Chunks:
    """Consecutive chunks, with all that doesn't depend on the state worked out together.

    Arrays are `[heads, chunks, C, width]`, where C is a power of two. The width is 1 for beta, and
    for a gate on each head. q is already scaled, and g is finite. A state is `[heads, 1, Dk, Dv]`.
    """

    def __init__(self, q: Expr, k: Expr, v: Expr, g: Expr, beta: Expr) -> None:
        self.q, self.k, self.v, self.beta = q, k, v, beta
        heads, self.count, size, self.gates = g.shape
        index = g.arange(size).cast(g.dtype)
        row, column = index.reshape(size, 1), index.reshape(1, size)
        self.before, self.up_to = (column < row).cast(g.dtype), (column < row + 1).cast(g.dtype)
        # `between[r, (t, s)]` is 1 where s < r <= t.
        between = self.up_to.swap().reshape(size, size, 1) * self.before.reshape(size, 1, size)
        self.between = between.reshape(size, size * size)
        exponents = g.swap().reshape(heads * self.count * self.gates, size) @ self.between
        self.decay = exponents.exp().reshape(heads, self.count, self.gates, size, size)
        self.since_start = _times(self.up_to, g).exp()
        self.until_end = _times(self.before.swap(), g).exp()
        self.whole = self.since_start.slice(2, range(size - 1, size)).swap()
        self.q_start, self.k_start = q * self.since_start, k * self.since_start
        self.k_end = k * self.until_end
        self.qk_terms, self.kk_terms = self._terms(q), self._terms(k)
        self.qk = self._over_gates(self.qk_terms) * self.up_to
        self.kk = self._over_gates(self.kk_terms) * self.before
        self.inverse = self._inverse(self.kk * beta, index)

    def _terms(self, x: Expr) -> Expr:
        """Each gate's share of `x_t · decay[t, s] k_s`, as `[heads, chunks, gates, C, C]`."""
        if self.gates == 1:
            return (x @ self.k.swap()).reshape(*self.decay.shape) * self.decay
        *leading, size, _ = self.decay.shape
        keys = self.k.swap().reshape(*leading, 1, size)
        return x.swap().reshape(*leading, size, 1) * keys * self.decay

    def _over_gates(self, terms: Expr) -> Expr:
        heads, count, gates, size, _ = terms.shape
        if gates > 1:
            terms = terms.full((1, 1, 1, gates), 1) @ terms.reshape(heads, count, gates, size**2)
        return terms.reshape(heads, count, size, size)

    def _inverse(self, lower: Expr, index: Expr) -> Expr:
        """`(I + lower)⁻¹`, built from diagonal blocks that double in size.

        The series in powers of `lower` would be shorter, but it overflows when keys are alike.
        """
        size = index.shape[0]
        same = self.up_to - self.before
        inverse, width = same.reshape(1, 1, size, size), 1
        while width < size:
            width *= 2
            block = (index * (1 / width)).cast("int32")
            joined = block.reshape(size, 1).equals(block.reshape(1, size)).cast(lower.dtype)
            corners, same = lower * (joined - same), joined
            inverse = inverse - (corners if width == 2 else inverse @ corners @ inverse)
        return inverse

    def walk(self, state: Expr) -> tuple[list[Expr], Expr]:
        """The state before each chunk and after the last, and the updates U."""
        solve = self.inverse * self.beta.swap()
        from_values, from_state, keys = solve @ self.v, solve @ self.k_start, self.k_end.swap()
        states, updates = [state], []
        for n in range(self.count):
            updates.append(_at(from_values, n) - _at(from_state, n) @ states[-1])
            states.append(_at(self.whole, n) * states[-1] + _at(keys, n) @ updates[-1])
        return states, concat(updates, 1)

    def forward(self, state: Expr) -> tuple[Expr, Expr]:
        """The output, and the last state."""
        states, updates = self.walk(state)
        return self.q_start @ concat(states[:-1], 1) + self.qk @ updates, states[-1]

    def _walk_back(self, d_out: Expr, d_state: Expr) -> tuple[list[Expr], Expr]:
        """The gradients of the states of `walk`, and of the system's right side."""
        solve = self.inverse.swap()
        from_out, from_state = solve @ (self.qk.swap() @ d_out), solve @ self.k_end
        read, erased = self.q_start.swap() @ d_out, (self.k_start * self.beta).swap()
        d_states, d_right = [d_state], []
        for n in reversed(range(self.count)):
            d_right.append(_at(from_out, n) + _at(from_state, n) @ d_states[-1])
            kept = _at(self.whole, n) * d_states[-1]
            d_states.append(kept + _at(read, n) - _at(erased, n) @ d_right[-1])
        return d_states[::-1], concat(d_right[::-1], 1)

    def _mixed(self, weights: Expr, x: Expr) -> Expr:
        """The sums over s of `weights[..., t, s] x_s`. `weights` has an axis of gates."""
        if self.gates == 1:
            return weights.reshape(*self.qk.shape) @ x
        columns = x.swap()
        return (weights @ columns.reshape(*columns.shape, 1)).reshape(*columns.shape).swap()

    def backward(self, state: Expr, d_out: Expr, d_state: Expr) -> tuple[list[Expr], Expr]:
        """The gradients of q, k, v, g and beta, and that of the first state."""
        states, updates = self.walk(state)
        d_states, d_right = self._walk_back(d_out, d_state)
        starts, d_ends = concat(states[:-1], 1), concat(d_states[1:], 1)
        residual = self.v - self.k_start @ starts - self.kk @ updates
        dbeta, dv = (d_right * residual).sum(3), d_right * self.beta
        dq_start, dk_start = d_out @ starts.swap(), -(dv @ starts.swap())
        dk_end = updates @ d_ends.swap()
        heads, count, size, _ = self.qk.shape
        dqk = (d_out @ updates.swap() * self.up_to).reshape(heads, count, 1, size, size)
        dkk = (dv @ updates.swap() * -self.before).reshape(heads, count, 1, size, size)
        by_q, by_k = dqk * self.decay, dkk * self.decay
        dq = dq_start * self.since_start + self._mixed(by_q, self.k)
        dk = dk_start * self.since_start + dk_end * self.until_end
        dk = dk + self._mixed(by_k + by_k.swap(), self.k) + self._mixed(by_q.swap(), self.q)

        across = (dqk * self.qk_terms + dkk * self.kk_terms).reshape(
            heads * count * self.gates, size * size
        )
        by_channel = (
            _times(self.up_to.swap(), dq_start * self.q_start + dk_start * self.k_start),
            _times(self.before, dk_end * self.k_end),
            ((d_ends * starts).sum(3) * self.whole).swap(),
        )
        dg = functools.reduce(Expr.__add__, by_channel)
        dg = dg.sum(3) if self.gates == 1 else dg
        dg = dg + (across @ self.between.swap()).reshape(heads, count, self.gates, size).swap()
        return [dq, dk, dv, dg, dbeta], d_states[0]
