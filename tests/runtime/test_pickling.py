"""Backends and caches go through `copy`, `pickle` and `multiprocessing`."""

import copy
import multiprocessing
import pickle

import numpy as np
import pytest

import anyattn
from anyattn.backend_api import Kernel
from anyattn.backends.cpu.primitives import NumpyPrimitives

BACKENDS = ["cpu", "webgpu", "metal-emulated", "cuda-emulated"]
TOKENS = np.random.default_rng(0).standard_normal((2, 2, 70, 8), np.float32)


def through_pickle(x):
    return pickle.loads(pickle.dumps(x))


def state(be, cache):
    counts = cache.lengths, cache.next_positions, cache.positions, cache.entropy, cache.nbytes
    return [*counts, *map(be.to_numpy, be.get_cache(cache))]


@pytest.mark.parametrize("name", [*BACKENDS, "cpu:0"])
def test_a_backend_copies_as_itself_and_pickles_by_name(name):
    be = anyattn.get_backend(name)
    assert copy.copy(be) is copy.deepcopy({"be": be})["be"] is through_pickle(be) is be
    assert len(pickle.dumps(be)) < 100


def test_a_view_keeps_its_kernels_and_its_strictness(cpu):
    mine = Kernel(name="mine", op="cache_attention", run=print)
    view = cpu.with_kernels(mine).using("mine")
    twin = through_pickle(view)
    assert copy.deepcopy(view) is view and twin.kernels("cache_attention") == ("mine",)
    for strict in (twin, through_pickle(cpu.with_kernels(mine).using("mine").as_strict())):
        with pytest.raises(anyattn.KernelDeclinedError):
            strict.cache_attention(TOKENS, cpu.create_cache(2, 2, 9, 8))


def test_a_backend_that_was_not_got_by_name_is_not_taken_for_its_namesake():
    be = anyattn.GenericBackend(NumpyPrimitives(), name="cpu")
    for x in (be, be.as_strict(), be.create_cache(1, 1, 9, 8)):
        with pytest.raises(anyattn.ArgumentTypeError, match="register_backend"):
            pickle.dumps(x)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("codec", [None, "int8"])
def test_a_cache_pickles_whole_and_goes_on(name, codec):
    be = anyattn.get_backend(name)
    x, cache = be.asarray(TOKENS), be.create_cache(2, 2, 999, 8, window_size=60, codec=codec)
    be.update_cache(cache, x, x, lengths=[70, 9], entropy=TOKENS[:, 0, :, 0])
    be.evict_by_entropy(cache, np.inf, 0.7)
    cache.metadata["model"] = "small"
    twin, token = through_pickle(cache), be.slice(x, 2, 0, 1)
    for each in (cache, twin):
        be.update_cache(each, token, token)
    np.testing.assert_equal(state(be, twin), state(be, cache))
    assert twin.metadata == {"model": "small"}


def test_caches_that_are_pickled_together_share_a_pool_of_the_same_size(cpu):
    root = cpu.create_cache(2, 2, 999, 8, max_bytes=9 * 8192)
    cpu.update_cache(root, TOKENS, TOKENS)
    first, second, third = through_pickle([cpu.clone_cache(root) for _ in range(3)])
    assert first.reserved_bytes == 9 * 8192 and first.free_tokens == second.free_tokens == 64
    assert cpu.cache_step([first, second], 1).positions.tolist() == [70] * 4
    assert third.free_tokens is None  # It didn't fit, now that they share no pages.
    np.testing.assert_equal(state(cpu, third), state(cpu, root))


def appended(be, cache):
    be.update_cache(cache, TOKENS, TOKENS)
    return cache


def test_another_process_takes_a_backend_and_a_cache_and_gives_the_cache_back(cpu):
    cache = appended(cpu, cpu.create_cache(2, 2, 999, 8))
    with multiprocessing.get_context("spawn").Pool(1) as workers:
        longer = workers.apply(appended, (cpu, cache))
    np.testing.assert_equal(state(cpu, longer), state(cpu, appended(cpu, cache)))
