"""Kernels accept or decline, and nothing about that is silent."""

import logging

import numpy as np
import pytest

import anyattn
from anyattn.backends.cpu import blas_attention
from anyattn.backends.cpu.primitives import NumpyPrimitives

X = np.random.default_rng(0).standard_normal((1, 2, 5, 8), np.float32)


def backend(*kernels):
    return anyattn.GenericBackend(NumpyPrimitives(), name="test", kernels=kernels)


def causal_only(**more):
    fields = {
        "name": "mine",
        "op": "attention",
        "run": blas_attention.attention,
        "features": {"causal"},
    }
    return anyattn.Kernel(**fields | more)


def test_cpu_runs_simd_and_says_why_not(cpu):
    assert cpu.kernels("attention") == cpu.kernels("flash_attention") == ("simd", "blas")
    assert cpu.explain("attention", X, X, X, causal=True) == ("simd", {})
    assert cpu.explain("sliding_window_attention", X, X, X, 2).kernel == "simd"
    kernel, declined = cpu.explain("attention", *[X.astype(np.float64)] * 3)
    assert kernel == "blas" and "float64" in declined["simd"]
    assert cpu.explain("token_entropy", X) == cpu.explain("shape", X) == ("fallback", {})


@pytest.mark.parametrize(
    "option",
    [
        {"window": (0, 0)},
        {"softcap": 1},
        {"q_offset": 0},
        {"kv_lengths": [0]},
        {"return_lse": True},
        {"sinks": np.zeros(2)},
        {"mask": np.zeros(5, bool)},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_kernel_never_gets_an_option_that_it_didnt_list(option):
    be = backend(causal_only())
    assert be.explain("attention", X, X, X, causal=True).kernel == "mine"
    reason = f"does not handle {next(iter(option))}"
    assert be.explain("attention", X, X, X, **option) == ("fallback", {"mine": reason})
    for view in (be.as_strict(), be.using("mine")):
        with pytest.raises(anyattn.KernelDeclinedError, match=reason) as refusal:
            view.attention(X, X, X, **option)
        assert f"declined this attention call (mine: {reason})" in str(refusal.value)


def test_strict_allows_later_kernels_and_ops_that_have_none():
    be = anyattn.get_backend("cpu", strict=True)
    assert be.attention(*[X.astype(np.float64)] * 3).dtype == np.float64
    assert be.relu(X).min() == 0


def test_a_view_leaves_its_backend_alone(cpu):
    assert cpu.using("fallback").explain("attention", X, X, X) == ("fallback", {})
    assert cpu.using("blas").kernels("attention") == ("blas",)
    assert cpu.kernels("attention") == ("simd", "blas")


def test_explain_checks_but_runs_nothing(cpu):
    cache = cpu.create_cache(1, 2, 9, 8)
    assert cpu.explain("update_cache", cache, X, X).kernel == "simd"
    assert cpu.cache_length(cache) == 0
    with pytest.raises(ValueError, match="softcap"):
        cpu.explain("attention", X, X, X, softcap=-1)


def test_a_kernels_exception_is_never_covered_up():
    with pytest.raises(ZeroDivisionError):
        backend(causal_only(run=lambda call: 1 / 0)).attention(X, X, X)


@pytest.mark.parametrize(
    ("op", "run", "attempt"),
    [
        ("attention", lambda call: call.q, lambda be, x: be.attention(x, x, x)),
        ("attention", lambda call: (call.q[0], None), lambda be, x: be.attention(x, x, x)),
        (
            "attention",
            lambda call: (call.q, None),
            lambda be, x: be.attention(x, x, x, return_lse=1),
        ),
        ("topk", lambda call: call.x, lambda be, x: be.topk(x, 8)),
        ("relu", lambda call: call.x.astype(float), lambda be, x: be.relu(x)),
        ("relu", lambda call: None, lambda be, x: be.relu(x)),
        ("linear", lambda call: call.x, lambda be, x: be.linear(x, x[0, 0])),
    ],
)
def test_a_kernel_that_returns_something_else_is_named(op, run, attempt):
    features = {"return_lse"} if op == "attention" else ()
    be = backend(anyattn.Kernel(name="mine", op=op, run=run, features=features))
    for _ in range(2):
        with pytest.raises(anyattn.AnyAttnError, match=f"kernel 'mine' returned .* for {op}"):
            attempt(be, np.concatenate([X, X]))


def test_each_dispatch_is_logged_and_a_cache_gains_from_an_attention_kernel(caplog):
    be = backend(causal_only())
    cache = be.create_cache(1, 2, 9, 8, dtype="float16")
    be.update_cache(cache, X, X)
    with caplog.at_level(logging.DEBUG, "anyattn"):
        out = be.cache_attention(X, cache)
    assert caplog.messages == [
        "test.cache_attention runs on fallback",
        "test.attention runs on mine",
    ]
    np.testing.assert_allclose(out, be.attention(X, X, X, causal=True), atol=3e-3)


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: causal_only(features={"casual"}), "casual"),
        (lambda: causal_only(op="atention"), "atention"),
        (lambda: causal_only(name="fallback"), "generic code"),
        (lambda: backend(causal_only(), causal_only()), "twice"),
        (lambda: backend().using("simd"), "has fallback"),
        (lambda: backend().kernels("atention"), "attention"),
        (lambda: backend().explain("using", "fallback"), "must be one of"),
    ],
)
def test_misspellings_are_refused(attempt, words):
    with pytest.raises(anyattn.ArgumentError, match=words):
        attempt()


def test_missing_primitives_are_named():
    class Half(anyattn.Primitives):
        def add(self, a, b):
            return a + b

    with pytest.raises(TypeError, match=r"lacks array_type, dtypes, from_numpy.*put, sub"):
        anyattn.GenericBackend(Half(), name="half")


def test_backends_satisfy_the_protocols(cpu):
    for name in ("TensorOps", "ModuleOps", "ActivationOps", "AttentionOps", "KVCacheOps"):
        assert isinstance(cpu, getattr(anyattn, name))
