"""The SIMD kernels of the ops that carry a state, beyond what the kit asks of every backend."""

from itertools import pairwise

import numpy as np
import pytest

import anyattn
from anyattn.backends.cpu import _simd, extension


def backend(threads, build=0):
    simd = extension.Simd(_simd, build, threads)
    primitives, kernels = extension.SimdPrimitives(simd), extension.kernels(simd)
    return anyattn.GenericBackend(primitives, name="simd", kernels=kernels).as_strict()


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def delta_results(be, arrays, state, **options):
    options |= {"state": state, "normalize": True}
    out, last = be.gated_delta_rule(*arrays, **options)
    *gradients, dstate = be.gated_delta_rule_vjp(*arrays, arrays[2], d_state=state, **options)
    return [out, *gradients], [last, dstate]


def delta_inputs(tokens, heads, dim, value_dim):
    q, k = normal(2, 1, heads[0], tokens, dim)
    g, beta = np.abs(normal(2, 1, heads[1], tokens)) % 1
    return [q, k, normal(1, heads[1], tokens, value_dim), -0.1 * g, beta]


@pytest.mark.parametrize("build", range(len(_simd.builds().split())))
def test_a_sequences_bits_depend_on_neither_threads_nor_neighbours(build):
    bounds, alone, crowd = [0, 1, 301, 301, 320], backend(1, build), backend(7, build)
    arrays, states = delta_inputs(320, (1, 2), 64, 200), normal(4, 2, 64, 200)
    x, weight, rows = normal(1, 320, 1100), normal(1100, 4), normal(4, 3, 1100)
    by_token, by_sequence = delta_results(crowd, arrays, states, cu_seqlens=bounds)
    out, last = crowd.causal_conv1d(x, weight, state=rows, activation="silu", cu_seqlens=bounds)
    for n, span in enumerate(slice(*ends) for ends in pairwise(bounds)):
        own = [y[:, :, span] for y in by_token], [y[n, None] for y in by_sequence]
        for be in (alone, crowd):  # With one sequence, the threads share each head's columns.
            found = delta_results(be, [y[:, :, span] for y in arrays], states[n, None])
            np.testing.assert_equal(found, own)
        found = alone.causal_conv1d(x[:, span], weight, state=rows[n, None], activation="silu")
        np.testing.assert_equal(found, (out[:, span], last[n, None]))
    gradients = (
        be.causal_conv1d_vjp(x, weight, None, x, cu_seqlens=bounds) for be in (alone, crowd)
    )
    np.testing.assert_equal(*gradients)


def test_a_vjp_whose_states_dont_all_fit_has_the_same_bits():
    """One thread keeps all 20 chunks' states, and eight threads keep 12 each."""
    arrays, state = delta_inputs(310, (8, 16), 256, 256), normal(1, 16, 256, 256)
    np.testing.assert_equal(*(delta_results(backend(n), arrays, state) for n in (1, 8)))


def test_an_unaligned_state_is_read_like_any_other(cpu):
    arrays, state = delta_inputs(1, (1, 1), 8, 64), normal(1, 1, 8, 64)
    unaligned = np.frombuffer(b"\0" + state.tobytes(), np.float32, offset=1).reshape(state.shape)
    np.testing.assert_equal(*(delta_results(cpu, arrays, x) for x in (state, unaligned)))


@pytest.mark.parametrize("threads", [1, 5])
def test_decode_in_a_cache_has_the_bits_of_the_op(threads):
    be, arrays, state = backend(threads), delta_inputs(9, (2, 4), 128, 128), None
    cache = be.create_model_cache([anyattn.DeltaLayer(4, 128, 128)], 9, batch_size=3)
    for first in (0, 3, 6):
        tokens = [x[:, :, first : first + 3] for x in arrays]
        with be.cache_step(cache, [1, 1, 1]) as step:
            found = step.gated_delta_rule(*tokens, layer=0)
        right, state = be.gated_delta_rule(*tokens, state=state, cu_seqlens=range(4))
        np.testing.assert_equal(found, right)
