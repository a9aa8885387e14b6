"""One pool for layers that differ: its bytes, its bound, rollback, and a list model of it all."""

import contextlib
import pickle
import random

import numpy as np
import pytest

import anyattn
from anyattn import ConvLayer, DeltaLayer, KVLayer, LatentLayer, TokenLayer

GEMMA_3 = ([KVLayer(1, 4, window_size=1024)] * 5 + [KVLayer(1, 4)]) * 2
TOKEN_BYTES = 2 * 4 * 4
MIXED = [
    KVLayer(1, 4, window_size=70),
    ConvLayer(2, 3),
    KVLayer(2, 4, 2),
    LatentLayer(6, 4),
    DeltaLayer(1, 1, 1),
    TokenLayer(3),
    KVLayer(1, 2, window_size=5),
]


def stored(be, caches, counts, layers=GEMMA_3):
    with be.cache_step(caches, counts) as step:
        x = np.zeros((1, 1, len(step.positions), 4), np.float32)
        for layer in range(len(layers)):
            step.store(x, x, layer=layer)


def test_sliding_layers_take_only_the_bytes_that_their_tokens_need(cpu):
    cache = cpu.create_model_cache(GEMMA_3, 2**15)
    for _ in range(16):
        stored(cpu, cache, 2**11)
    needed = (10 * 1023 + 2 * 2**15) * TOKEN_BYTES
    assert needed <= cache.nbytes <= 1.01 * needed and cache.lengths == 2**15
    assert cpu.get_cache(cache, layer=0)[0].shape[2] == 1023


def test_one_bounded_pool_serves_a_long_request_and_then_many_short_ones(cpu):
    bound = (10 * (1024 + 640) + 2 * 2**15) * TOKEN_BYTES
    root = cpu.create_model_cache(GEMMA_3, 2**15, max_bytes=bound)
    long = cpu.clone_cache(root)
    for _ in range(64):
        stored(cpu, long, 512)
        assert root.reserved_bytes <= bound
    assert long.own_bytes == long.nbytes == bound - root.free_bytes >= 0.85 * bound
    del long
    short = [cpu.clone_cache(root) for _ in range(100)]
    stored(cpu, short, 64)
    assert sum(x.nbytes for x in short) == bound - root.free_bytes >= 0.85 * bound
    with pytest.raises(anyattn.OutOfMemoryError, match="max_bytes"):
        stored(cpu, short, 1)
    stored(cpu, root, root.free_tokens)
    assert root.free_tokens == 0 and root.reserved_bytes <= bound


def test_a_latent_token_is_stored_once(cpu):
    cache = cpu.create_model_cache([LatentLayer(576, 512)], 4096, dtype="bfloat16")
    with cpu.cache_step(cache, 4096) as step:
        step.store(np.ones((1, 1, 4096, 576), np.float32))
    assert cache.nbytes == 4096 * 1152


def take_step(be, caches, marks, fails=False):
    """Each row's new tokens hold its `marks`. The recurrent layers sum those."""
    x = np.concatenate([[], *marks]).astype(np.float32)
    counts, tokens = [*map(len, marks)], len(x)

    def spread(*shape):
        return np.broadcast_to(x[:, None], (*shape[:-1], tokens, shape[-1]))

    with be.cache_step(caches, counts) as step:
        step.store(spread(1, 1, 4), spread(1, 1, 4), layer=0)
        last_three = step.causal_conv1d(spread(1, 2), np.ones((2, 3), np.float32), layer=1)
        step.store(spread(1, 2, 4), spread(1, 2, 2), layer=2)
        step.store(spread(1, 1, 6), layer=3)
        half = np.full((1, 1, tokens), 0.5, np.float32)
        one = np.ones((1, 1, tokens, 1), np.float32)
        mixed = step.gated_delta_rule(one, one, spread(1, 1, 1), 0 * half, half, layer=4)
        if fails:
            raise InterruptedError
        step.store(spread(1, 1, 3), layer=5)
        means = step.attention(0 * spread(1, 1, 2), spread(1, 1, 2), spread(1, 1, 2), layer=6)
    return np.stack([last_three[0, :, 0], mixed[0, 0, :, 0], means[0, 0, :, 0]], 1)


def expected(history, count):
    """What `take_step` gives for the last `count` of a row's marks."""
    rows = []
    for end in range(len(history) - count + 1, len(history) + 1):
        recent = history[max(end - 40, 0) : end]
        mixed = sum(x / 2 ** (age + 1) for age, x in enumerate(reversed(recent)))
        rows.append((sum(recent[-3:]), mixed, np.mean(recent[-5:])))
    return np.reshape(rows, (-1, 3))


def assert_holds(be, cache, history):
    assert cache.next_positions == len(history)
    for layer in (2, 3, 5):
        assert be.get_cache(cache, layer=layer)[0][0, 0, :, 0].tolist() == history
    held = be.get_cache(cache, layer=0)[1][0, 0, :, 0].tolist()
    assert held == history[len(history) - len(held) :]
    assert min(69, len(history)) <= len(held) <= 69 + cache.rollback


def test_10_000_random_ops_on_a_bounded_pool_match_a_list_and_leak_no_page(cpu, tmp_path):
    rng, bound, rollback = random.Random(0), 150_000, 3
    root = cpu.create_model_cache(MIXED, 10_000, max_bytes=bound, rollback=rollback)
    requests, outcomes = [(cpu.clone_cache(root), [], 0)], set()  # With its furthest position.

    def act(action):
        index = rng.randrange(len(requests))
        cache, history, furthest = requests[index]
        if action < 0.55:
            chosen = rng.sample(range(len(requests)), rng.randint(1, min(len(requests), 3)))
            marks = [rng.choices(range(9), k=rng.choice([0, 1, 1, 2, 5, 70])) for _ in chosen]
            found = take_step(cpu, [requests[i][0] for i in chosen], marks, action < 0.05)
            for i, own in zip(chosen, marks, strict=True):
                cache, history, furthest = requests[i]
                requests[i] = cache, history + own, max(furthest, len(history + own))
                np.testing.assert_allclose(
                    found[: len(own)], expected(history + own, len(own)), 1e-5, 1e-6
                )
                found = found[len(own) :]
        elif action < 0.7:
            position = rng.randint(max(furthest - rollback, 0), len(history))
            cpu.truncate_cache(cache, position)
            requests[index] = cache, history[:position], furthest
        elif action < 0.73 and furthest > rollback + 1:
            with pytest.raises(anyattn.ArgumentError, match="rollback"):
                cpu.truncate_cache(cache, furthest - rollback - 1)
        elif action < 0.82:
            requests.append((cpu.clone_cache(cache), history, furthest))
        elif action < 0.84:
            cpu.save_cache(cache, tmp_path / "cache")
            loaded = cpu.load_cache(tmp_path / "cache", pool_of=rng.choice(requests)[0])
            requests.append((loaded, history, furthest))
        elif action < 0.87:
            assert_holds(cpu, cache, history)
        elif len(requests) > 1 and action > 0.95:
            freed = root.free_bytes + cache.own_bytes
            del cache, requests[index]
            assert root.free_bytes == freed

    for _ in range(10_000):
        try:
            act(rng.random())
        except (anyattn.OutOfMemoryError, InterruptedError) as error:
            outcomes.add(type(error))
            if isinstance(error, MemoryError):
                requests.remove(max(requests, key=lambda each: len(each[1])))
                requests.append((cpu.clone_cache(root), [], 0))
        del requests[:-9]
        assert root.reserved_bytes <= bound
    assert len(outcomes) == 2
    requests.clear()
    assert root.free_bytes == bound


@pytest.mark.parametrize("way", ["pickle", "quantize", "reorder"])
def test_a_mixed_cache_goes_on_and_rolls_back_after_it_has_moved(cpu, way):
    cache, history = cpu.create_model_cache(MIXED, 999, rollback=2), [n % 7 for n in range(150)]
    take_step(cpu, cache, [history])
    if way == "pickle":
        cache = pickle.loads(pickle.dumps(cache))
    elif way == "quantize":
        cpu.quantize_cache_int8(cache)
    else:
        cpu.reorder_cache(cache, [0, 0])
        cpu.reorder_cache(cache, [1])
    cpu.truncate_cache(cache, 148)
    found = take_step(cpu, cache, [[5, 1]])
    np.testing.assert_allclose(found, expected([*history[:148], 5, 1], 2), 1e-5)


def test_rollback_needs_no_memory_in_a_full_pool(cpu):
    root = cpu.create_model_cache(MIXED, 999, max_bytes=40_000, rollback=4)
    take_step(cpu, root, [[1] * 100])
    others = []
    with contextlib.suppress(anyattn.OutOfMemoryError):
        while True:
            others.append(cpu.clone_cache(root))
            take_step(cpu, others[-1], [[2]])
    cpu.truncate_cache(root, 96)
    assert_holds(cpu, root, [1] * 96)


def test_a_request_that_was_swapped_out_fits_where_it_did(cpu, tmp_path):
    root = cpu.create_model_cache(MIXED, 999, max_bytes=80_000, rollback=1)
    take_step(cpu, root, [history := [n % 5 for n in range(400)]])
    request = cpu.clone_cache(root)
    take_step(cpu, request, [[7, 8]])
    own, free = request.own_bytes, root.free_bytes
    assert request.nbytes > own + free
    cpu.save_cache(request, tmp_path / "request")
    del request
    request = cpu.load_cache(tmp_path / "request", pool_of=root)
    assert (request.own_bytes, root.free_bytes) == (own, free)
    assert_holds(cpu, request, [*history, 7, 8])


def test_pages_that_differ_in_one_layer_are_not_shared_on_load(cpu, tmp_path):
    caches = [root := cpu.create_cache(1, 1, 999, 4, num_layers=2), cpu.clone_cache(root)]
    x = np.zeros((1, 1, 192, 4), np.float32)
    for cache in caches:
        with cpu.cache_step(cache, 192) as step:
            step.store(x, x)
            step.store(x, np.where(np.arange(192)[:, None] == 100, cache is root, x), layer=1)
    cpu.save_cache(caches[1], tmp_path / "cache")
    loaded = cpu.load_cache(tmp_path / "cache", pool_of=root)
    assert loaded.own_bytes == loaded.nbytes / 3 and not cpu.get_cache(loaded, layer=1)[1].any()


def test_a_cache_of_recurrent_layers_alone_counts_its_tokens(cpu, tmp_path):
    cache = cpu.create_model_cache([ConvLayer(1, 2)], 100, max_bytes=64)
    ones = np.ones((1, 70, 1), np.float32)
    with cpu.cache_step(cache, 70) as step:
        step.causal_conv1d(ones, np.ones((1, 2), np.float32), layer=0)
    cpu.save_cache(cache, tmp_path / "cache")
    cache = cpu.load_cache(tmp_path / "cache")
    assert (cpu.cache_length(cache), cache.nbytes) == (70, 4)
    with cpu.cache_step(cache, 1) as step:
        assert step.causal_conv1d(ones[:, :1], np.ones((1, 2), np.float32), layer=0) == 2


def test_a_compiled_function_replays_every_kind_of_layer(cpu):
    def function(x, step):
        heads = cpu.reshape(x, (1, 1, -1, 4))
        gate = cpu.mul(cpu.sigmoid(cpu.sum(heads, 3)), -1)
        step.store(heads, layer=3)
        mixed = step.gated_delta_rule(heads, heads, heads, gate, cpu.exp(gate), layer=1)
        latent = step.attention(mixed, heads, layer=2, scale=0.5)
        shared = step.attention(heads, layer=2, scale=1.0)
        return step.causal_conv1d(x, weight, layer=0, activation="silu"), latent, shared

    rng = np.random.default_rng(0)
    weight, forward = rng.standard_normal((4, 3), np.float32), cpu.compile(function)
    layers = ConvLayer(4, 3), DeltaLayer(1, 4, 4), LatentLayer(4, 2), TokenLayer(4)
    caches = [cpu.create_model_cache(layers, 999, batch_size=2, rollback=2) for _ in range(2)]
    for counts in ([3, 3], [1, 5], [6, 0], [2, 4]):
        x, results = rng.standard_normal((1, 6, 4), np.float32), []
        for cache, run in zip(caches, (function, forward), strict=True):
            with cpu.cache_step(cache, counts) as step:
                results.append(run(x, step))
            cpu.truncate_cache(cache, cache.next_positions - 1)
        np.testing.assert_equal(*results)
