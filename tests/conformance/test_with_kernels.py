"""`with_kernels` puts kernels first on a view, and leaves the backend as it was."""

import numpy as np
import pytest

import anyattn

X = np.ones((1, 1, 2, 8), np.float32)


def constant(name, value, **limits):
    return anyattn.Kernel(name=name, op="attention", run=lambda call: (X * value, None), **limits)


def test_new_kernels_come_first_in_the_order_given(cpu):
    before = cpu.kernels("attention")
    be = cpu.with_kernels(constant("a", 5), constant("b", 6, features={"causal"}))
    assert be.kernels("attention") == ("a", "b", *before) and cpu.kernels("attention") == before
    assert be.kernels("linear") == cpu.kernels("linear")
    options = {}, {"causal": True}, {"softcap": 3}
    assert [be.attention(X, X, X, **each).max() for each in options] == [5, 6, 1]
    assert be.using("b").attention(X, X, X).max() == 6
    assert isinstance(be, anyattn.Backend) and (be.name, be.dtypes) == (cpu.name, cpu.dtypes)


def test_it_shares_the_backends_caches(cpu):
    cache = cpu.create_cache(1, 1, 9, 8)
    cpu.update_cache(cache, X, X)
    assert (cpu.with_kernels(constant("a", 5)).cache_attention(X, cache) == 1).all()


def test_a_strict_view_stays_strict(cpu):
    be = cpu.using("fallback").with_kernels(constant("a", 5))
    with pytest.raises(anyattn.KernelDeclinedError, match="causal"):
        be.attention(X, X, X, causal=True)


def test_a_taken_name_or_a_non_kernel_is_refused(cpu):
    with pytest.raises(anyattn.ArgumentError, match="'blas' twice"):
        cpu.with_kernels(constant("blas", 5))
    with pytest.raises(anyattn.ArgumentTypeError, match="has a list"):
        cpu.with_kernels([constant("a", 5)])
