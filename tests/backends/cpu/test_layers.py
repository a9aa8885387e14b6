"""The SIMD layers on each build, beyond what the kit asks of every backend."""

from functools import partial

import numpy as np
import pytest

import anyattn
from anyattn.backend_api.dtypes import numpy_dtype
from anyattn.backends.cpu import _simd, extension
from anyattn.conformance.oracle import Oracle

ACTIVATIONS = "sigmoid", "silu", "mish", "softplus", "elu", "gelu", "tanh"
SWEEP = np.arange(0, 2**32, 40009).astype(np.uint32).view(np.float32)
"""Every sign and exponent, NaN and denormals among them."""


@pytest.fixture(params=_simd.builds().split())
def be(request):
    simd = extension.Simd(_simd, _simd.builds().split().index(request.param), 3)
    primitives, kernels = extension.SimdPrimitives(simd), extension.kernels(simd)
    return anyattn.GenericBackend(primitives, name="simd", kernels=kernels).as_strict()


@pytest.mark.parametrize("op", [*ACTIVATIONS, "exp", "expm1", "log", "log1p", "sqrt", "erfc"])
@np.errstate(all="ignore")
def test_a_function_is_within_a_few_last_places_everywhere(be, op):
    x = np.concatenate([SWEEP, np.linspace(-90, 90, 20001, dtype=np.float32)])
    right = getattr(Oracle(), op)(x).astype(np.float32)
    np.testing.assert_allclose(getattr(be, op)(x), right, rtol=6e-7, atol=2e-36)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("op", ["add", "sub", "mul", "div", "maximum"])
@np.errstate(all="ignore")
def test_arithmetic_equals_numpys(be, op, dtype):
    by_numpy = getattr(np, {"sub": "subtract", "mul": "multiply", "div": "divide"}.get(op, op))
    rng = np.random.default_rng(0)
    a, b = (rng.permutation(SWEEP)[: 6 * 5 * 3571].reshape(6, 5, -1) for _ in "ab")
    a, b = a.astype(numpy_dtype(dtype)), b.astype(numpy_dtype(dtype))
    pairs = (a, b), (a[0, 0], b), (a[:, :1, :1], b[::-1]), (a[..., ::2], b[:, :1, ::2]), (0.1, b)
    for x, y in pairs:
        right = by_numpy(np.float32(x), np.float32(y)).astype(a.dtype)
        np.testing.assert_array_equal(np.float32(getattr(be, op)(x, y)), np.float32(right))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@np.errstate(all="ignore")
def test_casts_equal_numpys(be, dtype):
    every_half = np.arange(2**16, dtype=np.uint16).view(numpy_dtype(dtype))
    np.testing.assert_array_equal(be.cast(every_half, "float32"), np.float32(every_half))
    right = SWEEP.astype(every_half.dtype)
    np.testing.assert_array_equal(np.float32(be.cast(SWEEP, dtype)), np.float32(right))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_random_windows(be, dtype):
    rng = np.random.default_rng(0)
    close = partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-3)
    for _ in range(25):
        kernel, stride, dilation = (rng.integers(1, top, 2) for top in (12, 6, 4))
        padding = rng.integers(kernel // 2 + 1)
        size = (kernel - 1) * dilation + 1 + stride * 3 + rng.integers(50, size=2)
        x = rng.standard_normal((2, 4, *size)).astype(dtype)
        window, groups = (kernel.tolist(), stride.tolist(), padding.tolist()), 2 ** rng.integers(3)
        weight = rng.standard_normal((groups * rng.integers(1, 12), 4 // groups, *kernel))
        settings = weight.astype(dtype), None, *window[1:], dilation.tolist(), int(groups)
        if be.explain("conv2d", x, *settings).kernel == "simd":  # On macOS, only if depthwise.
            close(be.conv2d(x, *settings), Oracle().conv2d(x, *settings))
        close(be.max_pool2d(x, *window), Oracle().max_pool2d(x, *window))
        options = {"count_include_pad": False}
        close(be.avg_pool2d(x, *window, **options), Oracle().avg_pool2d(x, *window, **options))


@pytest.mark.parametrize("width", [5, 4096])
@pytest.mark.parametrize(
    ("mean", "spread", "eps"),
    [(1000.1, 0, 1e-5), (3e38, 0, 1e-12), (1000.1, 1e-3, 1e-12), (0, 1e20, 1e-5), (0, 3e38, 1e-5),
     (1e30, 1e25, 1e-5), (0, 1e-25, 0), (0, 1e-25, 1e-5)],
)  # fmt: skip
def test_norms_at_any_magnitude(be, width, mean, spread, eps):
    x = np.float32(mean + spread * np.random.default_rng(0).uniform(-1, 1, (3, width)))
    calls = [("rms_norm", (x,), {}), ("layer_norm", (x,), {})]
    calls += [("batch_norm", (y, None, None), {"training": True}) for y in (x.T, x[None])]
    for op, arguments, options in calls:
        ours, right = (getattr(b, op)(*arguments, eps=eps, **options) for b in (be, Oracle()))
        ours, right = (y[0] if op == "batch_norm" else y for y in (ours, right))
        np.testing.assert_allclose(ours, right, atol=2e-6 * np.abs(right).max(), err_msg=op)


@pytest.mark.parametrize("codec", [None, "int8", "fp8"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@np.errstate(all="ignore")
def test_a_cache_write_gives_the_fallbacks_bits(be, codec, dtype):
    """The keys have every magnitude, and the values every tie between two codes."""
    ties = np.concatenate(
        [np.arange(-127, 127, 0.5), np.ldexp(np.arange(16, 32), np.c_[-15:4]).ravel()]
    )
    key, value = np.sort(SWEEP)[: 2900 * 37].reshape(1, 2, -1, 37), np.empty((1, 2, 1450, 5), "f4")
    value.flat = ties
    value[:, 0, :, 0], value[:, 1, :, 0] = 127, -448
    key[0, 0, 700, 3] = np.inf
    stored = []
    for way in (be, be.using("fallback")):
        cache = way.create_cache(1, 2, 1450, 37, value_dim=5, dtype=dtype, codec=codec)
        way.update_cache(cache, key, value)
        stored.append([np.float32(x) for x in way.get_cache(cache)])
    for ours, right in zip(*stored, strict=True):
        np.testing.assert_array_equal(ours, right)


def test_ropes_angles_are_exact_at_any_position(be):
    x, positions = np.zeros((1, 1, 999, 126), np.float32), np.arange(-499, 500) ** 3
    x[..., :63] = 1
    np.testing.assert_allclose(be.rope(x, positions), Oracle().rope(x, positions), 0, 1e-7)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_large_embedding_is_the_tables_rows(cpu, dtype):
    rng = np.random.default_rng(0)
    table, tokens = (
        cpu.asarray(rng.standard_normal((999, 300)), dtype),
        rng.integers(0, 999, (3, 700)),
    )
    assert np.array_equal(cpu.embedding(tokens, table), table[tokens])
