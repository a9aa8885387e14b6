"""`rope` at far positions: what the kit demands, and what lies beyond the kit's cases."""

import mlx.core as mx
import numpy as np
import pytest

import anyattn
from anyattn.backends.metal import rope as metal_rope
from anyattn.backends.metal.primitives import CpuPrimitives
from anyattn.conformance.judge import expectations
from anyattn.conformance.oracle import Oracle
from anyattn.conformance.suites import modules

FAR = np.array([0, 3, 2**20 + 1, 2**24 - 1, 2**24 + 1, -(2**24) - 3, 2**31 - 1, -(2**31)])
LLAMA = np.float32(500_000 ** (np.arange(32) / -32))
X = np.random.default_rng(0).uniform(-1, 1, (2, 3, 8, 64)).astype(np.float32)
WITHOUT_FLOAT64 = "boxed", "metal-emulated", "metal-emulated/fallback", "webgpu/fallback"


@pytest.fixture(params=["cpu", "cpu/fallback", "cuda-emulated", "webgpu", *WITHOUT_FLOAT64])
def be(request, boxed):
    name, _, kernel = request.param.partition("/")
    be = boxed if name == "boxed" else anyattn.get_backend(name)
    return be.using(kernel) if kernel else be


def assert_turned(got, x, positions, **options):
    np.testing.assert_allclose(got, Oracle().rope(x, positions, **options), rtol=0, atol=5e-7)


def test_the_kit_allows_no_more_at_far_positions_than_a_few_roundings():
    cases = [c for c in modules.cases() if c.op == "rope" and "16M" in c.label]
    allowed = [expectations(c, "float32")[0].allowed for c in cases if "float32" in c.dtypes]
    assert allowed and max(allowed) < 1.2e-6


@pytest.mark.parametrize("inv_freq", [None, LLAMA], ids=["base", "inv_freq"])
def test_every_int32_position_is_accurate_and_so_is_the_tapes_gradient(be, inv_freq):
    tape = anyattn.Tape(be)
    x, seed = tape.watch(be.asarray(X)), X[::-1].copy()
    y = tape.rope(x, FAR, inv_freq=None if inv_freq is None else be.asarray(inv_freq))
    assert_turned(be.to_numpy(tape.value(y)), X, FAR, inv_freq=inv_freq)
    (dx,) = tape.gradient(tape.sum(tape.mul(y, be.asarray(seed))), [x])
    assert_turned(be.to_numpy(dx), seed, -FAR, inv_freq=inv_freq)


def test_frequencies_of_every_size_under_the_limit_are_accurate(be):
    sizes = np.geomspace(1e-25, 2**20 - 1, 32) * (-1) ** np.arange(32)
    # The second set fills its digits, so it has the largest sums.
    for inv_freq in np.float32(sizes), np.float32(2.0 ** np.arange(-11, 21) * (1 - 2**-24)):
        positions = np.arange(8) * 37 - 100
        y = be.rope(be.asarray(X), positions, inv_freq=be.asarray(inv_freq))
        assert_turned(be.to_numpy(y), X, positions, inv_freq=inv_freq)


@pytest.mark.parametrize("be", WITHOUT_FLOAT64, indirect=True)
def test_a_frequency_past_the_limit_gives_nan_in_its_own_pair(be):
    inv_freq = be.asarray(np.float32([2**20, -3e38, np.inf, np.nan, 1]))
    y = be.to_numpy(be.rope(be.asarray(X[..., :10]), FAR, inv_freq=inv_freq, interleaved=True))
    assert np.isnan(y[..., :8]).all()
    assert_turned(y[..., 8:], X[..., 8:10], FAR)


@pytest.mark.parametrize("be", ["metal-emulated", "metal-emulated/fallback"], indirect=True)
def test_the_frequencies_are_not_read_back(be):
    graph = []
    mx.export_function(  # It fails if anything asks for a value.
        graph.append, lambda x, f: be.rope(x, FAR, inv_freq=f), mx.array(X), mx.array(LLAMA)
    )
    assert [x["outputs"][0][1] for x in graph if x["type"] == "outputs"] == [X.shape]


def test_metals_steps_are_right_when_compiled_as_on_a_gpu():
    kernel = metal_rope.Rope(CpuPrimitives(mx.cpu, 2**30))
    kernel._turned = mx.compile(metal_rope._turned, shapeless=True)
    for x, positions in (X[:1, :1, :1], FAR[4:5]), (X, FAR):
        call = anyattn.backend_api.calls.RopeCall(mx.array(x), positions[None], 10000.0)
        assert_turned(kernel.bind(call)(call), x, positions)
    call = call._replace(inv_freq=mx.array(LLAMA))
    assert_turned(kernel.bind(call)(call), x, positions, inv_freq=LLAMA)


def test_mlx_differentiates_in_x_and_in_the_frequencies():
    be, positions = anyattn.get_backend("metal-emulated"), np.arange(8)
    seed = X[::-1].copy()
    dx, dfreq = mx.grad(
        lambda x, f: (be.rope(x, positions, inv_freq=f) * mx.array(seed)).sum(), (0, 1)
    )(mx.array(X), mx.array(LLAMA))
    assert_turned(dx, seed, -positions, inv_freq=LLAMA)
    a, b = np.split(Oracle().rope(X, positions, inv_freq=LLAMA), 2, 3)
    right = (positions[:, None] * (a * seed[..., 32:] - b * seed[..., :32])).sum((0, 1, 2))
    np.testing.assert_allclose(dfreq, right, atol=1e-4)
