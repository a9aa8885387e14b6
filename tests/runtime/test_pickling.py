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
@pytest.mark.parametrize("codec", [None, "int8", "int4"])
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


def test_clones_that_are_pickled_together_keep_their_pool_its_bound_and_their_sharing(cpu):
    root = cpu.create_cache(2, 2, 999, 8, max_bytes=16 * 8192)
    cpu.update_cache(root, TOKENS, TOKENS)
    clones = [cpu.clone_cache(root) for _ in range(8)]
    cpu.truncate_cache(clones[0], 66)
    data = pickle.dumps(clones)
    assert len(data) < 2 * root.nbytes and root.free_tokens == 12 * 64
    twins = pickle.loads(data)
    assert {(x.reserved_bytes, x.free_tokens) for x in twins} == {(16 * 8192, 12 * 64)}
    assert cpu.cache_step(twins[:2], 1).positions.tolist() == [66, 66, 70, 70]
    for twin, clone in zip(twins, clones, strict=True):
        np.testing.assert_equal(state(cpu, twin), state(cpu, clone))


def test_a_pickle_holds_no_token_that_its_cache_does_not(cpu):
    cache = cpu.create_cache(2, 2, 999, 8)
    cpu.update_cache(cache, TOKENS, TOKENS)
    cpu.truncate_cache(cache, 66)
    data = pickle.dumps(cache)
    assert TOKENS[0, 0, 65].tobytes() in data and TOKENS[0, 0, 66].tobytes() not in data


def appended(be, cache):
    be.update_cache(cache, TOKENS, TOKENS)
    return cache


def test_another_process_takes_a_backend_and_a_cache_and_gives_the_cache_back(cpu):
    cache = appended(cpu, cpu.create_cache(2, 2, 999, 8))
    with multiprocessing.get_context("spawn").Pool(1) as workers:
        longer = workers.apply(appended, (cpu, cache))
    np.testing.assert_equal(state(cpu, longer), state(cpu, appended(cpu, cache)))
