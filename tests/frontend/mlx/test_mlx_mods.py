"""anyattn.mlx.attention with mods, under MLX's transforms."""

import mlx.core as mx
import numpy as np
import pytest

import anyattn
import anyattn.mlx

BACKEND = "metal" if mx.metal.is_available() else "metal-emulated"
rng = np.random.default_rng(0)
Q, K, V = (mx.array(x) for x in rng.standard_normal((3, 1, 2, 9, 8), np.float32))
TABLE, ORDER = mx.array(rng.standard_normal((2, 9), np.float32)), mx.arange(9)[::-1]


def attend(q, table, **options):
    return anyattn.mlx.attention(
        q, K, V,
        score_mod=lambda score, b, h, i, j, order, t: score * t[h, order[abs(i - j)]],
        mask_mod=lambda b, h, i, j, *_: j != 3,
        mod_arrays=(ORDER, table), backend=BACKEND, **options,
    )  # fmt: skip


def scores(q, table):
    distances = mx.abs(mx.arange(9)[:, None] - mx.arange(9))
    products = q @ K.swapaxes(2, 3) / 8**0.5 * table[:, ORDER[distances]]
    return mx.where(mx.arange(9) != 3, products, -mx.inf)


def test_gradients_reach_q_and_the_table():
    def loss(q, table):
        out, largest = attend(q, table, return_max=True)
        return (out * Q).sum() + largest.sum(), largest

    (_, largest), found = mx.value_and_grad(loss, (0, 1))(Q, TABLE)
    wanted = mx.grad(lambda *x: (mx.softmax(scores(*x), -1) @ V * Q).sum(), (0, 1))(Q, TABLE)
    for got, right in zip((*found, largest), (*wanted, scores(Q, TABLE).max(-1)), strict=True):
        np.testing.assert_allclose(got, right, atol=1e-5)


def test_what_would_lose_a_derivative_is_refused():
    fallback = anyattn.get_backend(BACKEND).using("fallback")
    for work in (
        lambda: mx.jvp(lambda q: attend(q, TABLE), [Q], [Q]),
        lambda: mx.grad(lambda q: mx.grad(lambda q: attend(q, TABLE).sum())(q).sum())(Q),
        lambda: mx.grad(lambda q: fallback.attention(q, K, V, score_mod=lambda *x: x[0]).sum())(Q),
    ):
        with pytest.raises(anyattn.AnyAttnError, match="mod"):
            work()
