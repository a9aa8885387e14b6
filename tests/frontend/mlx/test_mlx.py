"""`anyattn.mlx.attention`, against MLX's own derivatives of the plain formula."""

from functools import partial
from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest

import anyattn
import anyattn.mlx

NAME = "metal" if mx.metal.is_available() else "metal-emulated"


@pytest.fixture(scope="module")
def be():
    return anyattn.get_backend(NAME)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [mx.array(rng.standard_normal(shape, np.float32)) for shape in shapes]


def assert_close(got, wanted):
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(np.array(a), np.array(b), atol=2e-5, rtol=1e-4)


SLOPES = mx.array([0.1, 0.2, 0.3, 0.4])
SHAPES = (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 6), (5, 7), (4,)


def ours(q, k, v, bias, sinks, **more):
    options = {"causal": True, "softcap": 3.0, "alibi_slopes": SLOPES, **more}
    return anyattn.mlx.attention(q, k, v, bias=bias, sinks=sinks, backend=NAME, **options)


def plain(q, k, v, bias, sinks):
    k, v = mx.repeat(k, 2, 1), mx.repeat(v, 2, 1)
    behind = mx.arange(2, 7)[:, None] - mx.arange(7)
    scores = mx.tanh(q @ k.swapaxes(2, 3) * 8**-0.5 / 3) * 3 + bias - SLOPES[:, None, None] * behind
    weights = mx.exp(scores) * (behind >= 0)
    total = weights.sum(-1) + mx.exp(sinks)[:, None]
    return weights @ v / total[..., None], mx.log(total)


def test_grad():
    inputs, every = normal(*SHAPES), list(range(5))
    got = mx.grad(lambda *x: mx.sin(ours(*x)).sum(), every)(*inputs)
    assert_close(got, mx.grad(lambda *x: mx.sin(plain(*x)[0]).sum(), every)(*inputs))


def test_vjp_through_the_lse_too():
    inputs, cotangents = normal(*SHAPES), normal((2, 4, 5, 6), (2, 4, 5))
    got = mx.vjp(lambda *x: ours(*x, return_lse=True), inputs, cotangents)
    for results, wanted in zip(got, mx.vjp(plain, inputs, cotangents), strict=True):
        assert_close(results, wanted)


@pytest.mark.parametrize("moving", [(0, 1, 2, 3, 4), (1,), (2, 4)])
def test_jvp_of_the_output_and_the_lse(moving):
    inputs = normal(*SHAPES)
    primals = [inputs[i] for i in moving]

    def jvp(attend):
        def of_moving(*x):
            return attend(
                *{**dict(enumerate(inputs)), **dict(zip(moving, x, strict=True))}.values()
            )

        return mx.jvp(of_moving, primals, [mx.cos(x) for x in primals])[1]

    assert_close(jvp(partial(ours, return_lse=True)), jvp(plain))


def test_second_derivatives():
    q, *others = normal(*SHAPES)

    def both_ways(attend):
        slope = mx.grad(lambda q: mx.sin(attend(q, *others)).sum())
        return mx.grad(lambda q: (slope(q) ** 2).sum())(q), mx.jvp(slope, [q], [mx.cos(q)])[1][0]

    assert_close(both_ways(ours), both_ways(lambda *x: plain(*x)[0]))


def test_a_row_with_no_keys_has_no_tangent():
    inputs = normal(*SHAPES[:3])
    attend = partial(anyattn.mlx.attention, backend=NAME, kv_lengths=[7, 0], return_lse=True)
    for tangent in mx.jvp(attend, inputs, inputs)[1]:
        assert mx.isfinite(tangent).all() and tangent[0].any() and not tangent[1].any()


def test_no_derivative_is_silently_zero(be):
    inputs = normal(*SHAPES)
    with pytest.raises(anyattn.ArgumentError, match="mask"):
        mx.grad(lambda mask: ours(*inputs, mask=mask).sum())(inputs[3])
    with pytest.raises(anyattn.ArgumentError, match="alibi_slopes"):
        mx.jvp(lambda slopes: ours(*inputs, alibi_slopes=slopes), [SLOPES], [SLOPES])
    with pytest.raises((anyattn.AnyAttnError, ValueError), match=r"anyattn\.mlx|CustomKernel"):
        mx.grad(lambda q: be.attention(q, *inputs[1:3]).sum())(inputs[0])
    constant = mx.grad(lambda x: ours(*inputs[:3], x, inputs[4], mask=mx.stop_gradient(x)).sum())
    assert constant(inputs[3]).any()


def test_half_precision_gradients_keep_their_dtype():
    q, k, v = normal(*SHAPES[:3])

    def grad(dtype):
        def loss(*x):
            return anyattn.mlx.attention(*x, backend=NAME, kv_lengths=[7, 0]).sum()

        return mx.grad(loss, 1)(*(x.astype(dtype) for x in (q, k, v)))

    half = grad(mx.bfloat16)
    assert half.dtype == mx.bfloat16 and not half[1].any()
    assert mx.allclose(half, grad(mx.float32), atol=0.1)


def test_the_bridge_names_what_it_refuses():
    inputs = normal(*SHAPES)
    with pytest.raises(anyattn.ArgumentError, match="backend is 'cpu'"):
        anyattn.mlx.attention(*inputs[:3], backend="cpu")
    with pytest.raises(anyattn.ArgumentTypeError, match="asarray"):
        ours(np.zeros(SHAPES[0]), *inputs[1:])
    with pytest.raises(anyattn.ArgumentTypeError, match="no option 'casual'"):
        ours(*inputs, casual=True)


# Decodes beside a chunk. The last two tokens of q, and the last of k and v, belong to no sequence.
QUERY_BOUNDS, KEY_BOUNDS = [0, 1, 1, 12, 14], [0, 9, 12, 27, 30]
PACKED_SHAPES = (1, 4, 16, 8), (1, 2, 31, 8), (1, 2, 31, 6), (4,)


def packed(q, k, v, sinks, integers=list):
    bounds = {"cu_seqlens_q": integers(QUERY_BOUNDS), "cu_seqlens_k": integers(KEY_BOUNDS)}
    options = {"causal": True, "sinks": sinks, "return_lse": True, **bounds}
    out, lse = anyattn.mlx.attention(q, k, v, backend=NAME, **options)
    return out, lse[:, :, : QUERY_BOUNDS[-1]]


def plain_packed(q, k, v, sinks):
    visible = np.zeros((q.shape[2], k.shape[2]), bool)
    for (a, b), (c, d) in zip(pairwise(QUERY_BOUNDS), pairwise(KEY_BOUNDS), strict=True):
        visible[a:b, c:d] = np.tri(b - a, d - c, (d - c) - (b - a))
    k, v = mx.repeat(k, 2, 1), mx.repeat(v, 2, 1)
    weights = mx.exp(q @ k.swapaxes(2, 3) * 8**-0.5) * mx.array(visible)
    total = weights.sum(-1) + mx.exp(sinks)[:, None]
    return weights @ v / total[..., None], mx.log(total)[:, :, : QUERY_BOUNDS[-1]]


@pytest.mark.parametrize("integers", [list, mx.array])
def test_grad_of_packed_sequences(integers):
    def gradients(attend):
        def loss(*inputs):
            return sum(mx.sin(result).sum() for result in attend(*inputs))

        return mx.grad(loss, list(range(4)))(*normal(*PACKED_SHAPES))

    assert_close(gradients(partial(packed, integers=integers)), gradients(plain_packed))


@pytest.mark.parametrize("integers", [list, mx.array])
def test_jvp_of_packed_sequences(integers):
    inputs = normal(*PACKED_SHAPES)
    tangents = [mx.cos(x) for x in inputs]
    got = mx.jvp(partial(packed, integers=integers), inputs, tangents)
    for results, wanted in zip(got, mx.jvp(plain_packed, inputs, tangents), strict=True):
        assert_close(results, wanted)


PAGED_SHAPES = (2, 4, 1, 8), (4, 2, 3, 8), (4, 2, 3, 6)


def paged(q, k, v):
    table = mx.array([[3, 0], [1, -1]])
    return anyattn.mlx.attention(q, k, v, block_table=table, kv_lengths=[5, 2], backend=NAME)


def test_a_block_table_gives_what_the_gathered_pages_give(be):
    q, k, v = normal(*PAGED_SHAPES)
    pages = mx.array([[3, 0], [1, 2]])
    gathered = [x[pages].swapaxes(1, 2).flatten(2, 3) for x in (k, v)]
    wanted = be.using("fallback").attention(q, *gathered, kv_lengths=[5, 2])
    assert_close([paged(q, k, v)], [wanted])


def test_a_derivative_beside_a_block_table_is_refused_by_name():
    inputs = normal(*PAGED_SHAPES)
    with pytest.raises(anyattn.ArgumentTypeError, match=r"derivative.*block_table"):
        mx.grad(lambda *x: paged(*x).sum())(*inputs)
    with pytest.raises(anyattn.ArgumentTypeError, match=r"derivative.*block_table"):
        mx.jvp(paged, inputs, inputs)
