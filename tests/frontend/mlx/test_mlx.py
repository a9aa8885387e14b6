"""`anyattn.mlx.attention`, against MLX's own derivatives of the plain formula."""

from functools import partial
from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest
from helpers import load

import anyattn
import anyattn.mlx
from anyattn.conformance.oracle import Oracle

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


def test_inference_reaches_mlxs_kernel_and_never_asks_for_the_lse(be, monkeypatch):
    asked, run = [], type(be).attention
    monkeypatch.setattr(
        type(be), "attention", lambda *x, **o: asked.append(o.get("return_lse")) or run(*x, **o)
    )
    for dim, transform in ((64, lambda f: f), (8, lambda f: f), (64, mx.compile)):
        inputs = normal(*[(1, 2, 3, dim)] * 3)
        out = transform(lambda *x: anyattn.mlx.attention(*x, backend=NAME))(*inputs)
        assert_close([out], [mx.fast.scaled_dot_product_attention(*inputs, scale=dim**-0.5)])
    assert asked and not any(asked)


def test_derivatives_of_a_call_that_mlxs_kernel_ran(be):
    inputs = normal(*[(1, 2, 3, 64)] * 3)
    assert be.explain("attention", *inputs).kernel == "sdpa"

    def derivatives(attend):
        gradients = mx.grad(lambda *x: mx.sin(attend(*x)).sum(), (0, 1, 2))(*inputs)
        return *gradients, *mx.jvp(attend, inputs, inputs)[1]

    wanted = derivatives(lambda q, k, v: mx.softmax(q @ k.swapaxes(2, 3) / 8, -1) @ v)
    assert_close(derivatives(partial(anyattn.mlx.attention, backend=NAME)), wanted)


BLOCKS = np.array([[1, 0, 1], [1, 1, 0], [0, 1, 1]], bool)
STARTS = np.array([0, 1, 1, 2, 3])


def sparse(q, k, v, **more):
    options = {"key_range": (STARTS, None), "block_size": (2, 3), "dropout_p": 0.3, **more}
    return anyattn.mlx.attention(q, k, v, block_mask=mx.array(BLOCKS), backend=NAME, **options)


def test_derivatives_with_ranges_blocks_and_dropout():
    inputs = normal(*SHAPES[:3])
    visible = BLOCKS.repeat(2, 0).repeat(3, 1)[:5, :7] & (np.arange(7) >= STARTS[:, None])
    zeros = [np.zeros(shape) for shape in SHAPES[:2]]
    stays = np.asarray(Oracle().attention_weights(*zeros, dropout_p=0.3, seed=9)) != 0

    def dense(q, k, v):
        weights = mx.exp(q @ mx.repeat(k, 2, 1).swapaxes(2, 3) * 8**-0.5) * mx.array(visible)
        return weights / weights.sum(-1)[..., None] * mx.array(stays) / 0.7 @ mx.repeat(v, 2, 1)

    def results(attend):
        gradients = mx.grad(lambda *x: mx.sin(attend(*x)).sum(), (0, 1, 2))(*inputs)
        return attend(*inputs), *gradients, *mx.jvp(attend, inputs, inputs)[1]

    wanted, ours = results(dense), partial(sparse, seed=9)
    assert_close(results(ours), wanted)
    recomputed = mx.grad(lambda *x: mx.sin(mx.checkpoint(ours)(*x)).sum(), (0, 1, 2))
    assert_close(recomputed(*inputs), wanted[1:4])


def test_dropout_draws_its_seed_from_mlxs_generator():
    q, k, v = normal(*SHAPES[:3])
    mx.random.seed(3)
    first, second = sparse(q, k, v), sparse(q, k, v)
    mx.random.seed(3)
    assert mx.array_equal(sparse(q, k, v), first) and not mx.array_equal(first, second)
    # The output is linear in v, so this holds only if the derivative has the output's mask.
    total, dv = mx.value_and_grad(lambda v: sparse(q, k, v).sum())(v)
    assert_close([total, total], [second.sum(), (dv * v).sum()])


@pytest.mark.parametrize(
    ("transform", "word"),
    [
        (mx.compile, "mx.compile"),
        (lambda f: mx.compile(mx.grad(f)), "mx.compile"),
        (lambda f: lambda q: mx.vmap(f)(q[None]), "mx.vmap"),
        (lambda f: mx.grad(mx.checkpoint(f)), "mx.checkpoint"),
    ],
)
def test_a_drawn_seed_is_refused_where_the_mask_would_be_wrong(transform, word):
    q, k, v = normal(*SHAPES[:3])
    with pytest.raises(anyattn.ArgumentError, match=f"without seed.*{word}"):
        transform(lambda q: sparse(q, k, v).sum())(q)


def test_a_seed_that_is_an_argument_of_a_compiled_function_is_not_frozen():
    inputs, compiled = normal(*SHAPES[:3]), mx.compile(lambda *x, seed: sparse(*x, seed=seed))
    for seed in (1, 2):
        assert_close([compiled(*inputs, seed=seed)], [sparse(*inputs, seed=seed)])


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ((0, 0, 0, None, None), {"kv_lengths": [7, 3], "sinks": None}),
        ((2, None, None, None, None), {"sinks": None}),
        ((None, 1, 4, 0, 1), {}),
        ((0, 0, 0, None, None), {"dropout_p": 0.5, "seed": 1, "sinks": None}),
    ],
)
def test_vmap_and_its_gradients_match_a_loop(axes, options):
    def attend(q, k, v, bias, sinks):
        given = {"sinks": sinks, "mask": bias > -1, "bias": bias, **options}
        return anyattn.mlx.attention(q, k, v, causal=True, backend=NAME, **given)

    def loss(*x):
        return mx.sin(attend(*x)).sum()

    pairs = list(zip(normal(*SHAPES), axes, strict=True))
    inputs = [x if axis is None else mx.stack([x, -x, x * x], axis) for x, axis in pairs]
    calls = [
        [x if axis is None else mx.take(x, i, axis) for x, axis in zip(inputs, axes, strict=True)]
        for i in range(3)
    ]
    assert_close(mx.vmap(attend, axes)(*inputs), [attend(*call) for call in calls])
    wanted = mx.stack([mx.grad(loss)(*call) for call in calls])
    assert_close(mx.vmap(mx.grad(loss), axes)(*inputs), wanted)
    whole = mx.grad(lambda *x: mx.vmap(loss, axes)(*x).sum())(*inputs)
    assert_close([whole], [wanted.sum(0) if axes[0] is None else mx.moveaxis(wanted, 0, axes[0])])


def test_vmap_makes_one_launch_of_the_real_kernel(monkeypatch):
    """MLX has no vmap of a custom kernel. It traces one call first, and never computes that."""
    shapes = []

    def watch(launch, inputs):
        shapes.append(launch.outputs["out"][0])

    kernel_cases = load("tests/backends/metal/kernel_cases.py")
    be = kernel_cases.backend(kernel_cases.watched(watch))
    be.emulated = False
    monkeypatch.setattr("anyattn.mlx.functional.get_backend", lambda name: be)
    out = mx.vmap(anyattn.mlx.attention)(*[mx.ones((3, 1, 2, 5, 8))] * 3)
    assert out.shape == (3, 1, 2, 5, 8) and shapes == [(1, 2, 5, 8), (1, 6, 5, 8)]
