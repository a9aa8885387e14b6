"""One pool for many requests: its bound, what stays shared, and steps that go wrong."""

import contextlib
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anyattn
from anyattn.backend_api import Kernel
from anyattn.backend_api.ops import KERNEL_OPS

LAYERS, DIM = 2, 4
PAGE_BYTES = LAYERS * 64 * 2 * DIM * 4


def new_root(be, pages=None, **options):
    max_bytes = pages and pages * PAGE_BYTES
    return be.create_cache(1, 1, 2**20, DIM, num_layers=LAYERS, max_bytes=max_bytes, **options)


def tokens(step, layer, mark=0):
    """Each token spells out its position, its layer and the mark."""
    x = np.zeros((1, 1, len(step.positions), DIM), np.float32)
    x[..., 0], x[..., 1], x[..., 2] = step.positions, layer, mark
    return x


def store(step, mark=0):
    for layer in range(LAYERS):
        x = tokens(step, layer, mark)
        step.attention(x, x, x, layer=layer, window=(0, 0))


def take_step(be, caches, counts, mark=0):
    with be.cache_step(caches, counts) as step:
        store(step, mark)


def assert_whole(be, cache):
    held = cache.positions >= 0
    for layer in range(LAYERS):
        for x in be.get_cache(cache, layer=layer):
            np.testing.assert_array_equal(x[:, 0, :, 0][held], cache.positions[held])
            assert (x[:, 0, :, 1][held] == layer).all()


def pages_in_use(cache):
    return (cache.reserved_bytes // PAGE_BYTES) - cache.free_tokens // 64


def without(be, cache, positions):
    scores = ~np.isin(cache.positions, positions) * 1.0
    be.evict_cache(cache, scores, int(scores.sum(1).max()), keep_first=0)


def test_10_000_requests_through_a_small_pool_leak_no_page(cpu):
    rng, root = random.Random(0), new_root(cpu, pages=24)
    planes = [plane for layer in root.pool.sections[0].layers for plane in layer]
    take_step(cpu, root, 70)
    running, started, preempted = {}, 0, 0  # Each request's cache, and the steps left to it.
    while started < 10_000 or running:
        while started < 10_000 and len(running) < 20:
            running[cpu.clone_cache(root)] = rng.randint(1, 3)
            started += 1
        try:
            take_step(cpu, [*running], [rng.choice([0, 1, 1, 1, 9, 70]) for _ in running])
        except anyattn.OutOfMemoryError:
            running.popitem()
            preempted += 1
            continue
        assert_whole(cpu, next(iter(running)))
        running = {cache: left - 1 for cache, left in running.items() if left > 1}
        assert root.reserved_bytes == 24 * PAGE_BYTES
    assert preempted > 100 and root.free_tokens == 22 * 64
    now = [plane for layer in root.pool.sections[0].layers for plane in layer]
    assert all(a is b for a, b in zip(planes, now, strict=True))
    assert sum(plane.nbytes for plane in now) == 24 * PAGE_BYTES


def test_a_handler_can_free_pages_and_try_again(cpu):
    root = new_root(cpu, pages=3)
    running = [cpu.clone_cache(root) for _ in range(3)]
    take_step(cpu, running, 64)
    try:
        take_step(cpu, running, 1)
    except anyattn.OutOfMemoryError:
        assert [cache.lengths[0] for cache in running] == [64] * 3
        running.pop()
        cpu.clear_cache(running[1])
        take_step(cpu, running, 1)
    assert [cache.lengths[0] for cache in running] == [65, 1]


def test_a_finished_step_keeps_no_page(cpu):
    root = new_root(cpu, pages=3)
    with cpu.cache_step(cpu.clone_cache(root), 100) as step:
        store(step)
    assert root.free_tokens == 3 * 64
    with pytest.raises(anyattn.ArgumentError, match="not open"):
        store(step)
    with pytest.raises(anyattn.ArgumentError, match="entered before"), step:
        pass


def test_a_cache_in_a_step_can_be_read_and_cloned_but_not_changed(cpu):
    cache = new_root(cpu)
    take_step(cpu, cache, 5)
    with cpu.cache_step(cache, 3) as step:
        store(step, mark=1)
        clone = cpu.clone_cache(cache)
        take_step(cpu, clone, 3, mark=2)
        assert cpu.cache_length(cache) == 5
        for change in (cpu.clear_cache, cpu.quantize_cache_int8, lambda x: cpu.cache_step(x, 1)):
            with pytest.raises(anyattn.ArgumentError, match="open cache_step"):
                change(cache)
    for each, mark in ((cache, 1), (clone, 2)):
        assert cpu.get_cache(each, layer=1)[0][0, 0, :, 2].tolist() == [0] * 5 + [mark] * 3


def test_a_step_made_before_its_cache_changed_is_refused(cpu):
    cache = new_root(cpu)
    stale = cpu.cache_step(cache, 3)
    take_step(cpu, cache, 1)
    with pytest.raises(anyattn.ArgumentError, match="has changed"), stale:
        pass
    take_step(cpu, cache, 1)
    assert_whole(cpu, cache)


def test_the_pool_may_shrink_and_grow_between_a_steps_layers(cpu):
    cache = new_root(cpu)
    other = cpu.clone_cache(cache)
    take_step(cpu, other, 1000)
    with cpu.cache_step(cache, 70) as step:
        step.attention(*[tokens(step, 0)] * 3, layer=0)
        cpu.clear_cache(other)
        assert cache.reserved_bytes == 2 * PAGE_BYTES
        take_step(cpu, other, 500)
        step.attention(*[tokens(step, 1)] * 3, layer=1)
    assert_whole(cpu, cache)
    assert_whole(cpu, other)


def spying(be, op, watch):
    """A backend whose kernels and fallback run as before, after `watch(call)`."""

    def check(call):
        watch(call)
        return "only watches"

    features = KERNEL_OPS[op].record._field_defaults
    return be.with_kernels(Kernel(name="spy", op=op, run=print, features=features, check=check))


def test_every_layer_of_a_step_is_given_the_same_tables(cpu):
    reads, writes = [], []
    be = spying(spying(cpu, "cache_attention", reads.append), "update_cache", writes.append)
    root = new_root(be)
    take_step(be, [root, be.clone_cache(root)], [70, 1])
    first, second = (call for call in reads if call.cu_seqlens_q is not None)
    for name in ("pages", "kv_lengths", "cu_seqlens_q"):
        assert getattr(first, name) is getattr(second, name)
    assert writes[0].slots is writes[1].slots


@pytest.mark.parametrize("in_steps", [False, True])
def test_kernels_on_clones_run_at_the_same_time(cpu, in_steps):
    root, meeting = new_root(cpu), threading.Barrier(2, timeout=60)
    take_step(cpu, root, 5)
    be = spying(cpu, "cache_attention", lambda call: meeting.wait())

    def work(cache):
        if in_steps:
            take_step(be, cache, 70)
        else:
            be.cache_attention(np.ones((1, 1, 1, DIM), np.float32), cache)
        assert_whole(be, cache)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, [be.clone_cache(root) for _ in range(2)]))


def test_a_change_waits_for_the_kernels_that_read_its_cache(cpu):
    cache, writers = new_root(cpu), []
    take_step(cpu, cache, 9)

    def overwrite():
        cpu.truncate_cache(cache, 1)
        take_step(cpu, cache, 8, mark=7)

    def start_writer(call):
        writers.append(threading.Thread(target=overwrite))
        writers[0].start()
        writers[0].join(0.2)

    q = np.zeros((1, 1, 1, DIM), np.float32)
    out = spying(cpu, "cache_attention", start_writer).cache_attention(q, cache)
    writers[0].join()
    assert out[0, 0, 0, 2] == 0 and cpu.get_cache(cache)[0][0, 0, -1, 2] == 7


@pytest.mark.parametrize(
    ("evicted", "pages"),
    [
        # The prompt's 100 pages, and each request's own: 100 tokens are 2 pages.
        (range(6410, 6420), 100 + 16 * 2),
        (range(4, 14), 100 + 16 * 2),
        (range(0, 6400, 2), 50 + 16 * 2),
        (range(3000, 3100), 98 + 16 * 3),
    ],
    ids=["own-tokens", "oldest", "every-other", "middle"],
)
def test_requests_that_keep_the_same_tokens_of_a_prompt_go_on_sharing_them(cpu, evicted, pages):
    root = new_root(cpu, pages=200)
    take_step(cpu, root, 6400)
    requests = [cpu.clone_cache(root) for _ in range(16)]
    cpu.clear_cache(root)
    take_step(cpu, requests, 100)
    for cache in requests:
        without(cpu, cache, evicted)
    assert pages_in_use(root) <= pages + 1
    take_step(cpu, [root, *requests], 1)
    for cache in requests:
        assert_whole(cpu, cache)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("pages_at_once", [1, 3, 100])
@pytest.mark.parametrize("evicted", [[0], [5, 1270], range(1, 1280, 3), range(600, 700)])
def test_eviction_needs_no_free_page(cpu, rows, pages_at_once, evicted):
    cache = new_root(cpu, pages=20)
    cache.pool.sections[0].pages_at_once = pages_at_once
    take_step(cpu, cache, 1280)
    cpu.reorder_cache(cache, [0] * rows)
    without(cpu, cache, evicted)
    assert cache.positions.tolist() == [np.setdiff1d(range(1280), evicted).tolist()] * rows
    assert cache.nbytes == pages_in_use(cache) * PAGE_BYTES
    assert_whole(cpu, cache)


def test_an_eviction_that_must_copy_shared_pages_into_a_full_pool_changes_nothing(cpu):
    root = new_root(cpu, pages=4)
    take_step(cpu, root, 256)
    clone = cpu.clone_cache(root)
    with pytest.raises(anyattn.OutOfMemoryError, match="max_bytes"):
        without(cpu, clone, range(0, 256, 2))
    assert clone.lengths == 256
    assert_whole(cpu, clone)


def test_a_page_that_was_overwritten_is_not_taken_for_what_it_held(cpu):
    a = new_root(cpu, pages=9)
    take_step(cpu, a, 192)
    b = cpu.clone_cache(a)
    without(cpu, a, range(0, 192, 3))
    cpu.truncate_cache(a, 10)
    with contextlib.suppress(InterruptedError), cpu.cache_step(a, 50) as step:
        store(step, mark=7)
        raise InterruptedError
    without(cpu, b, range(0, 192, 3))
    assert_whole(cpu, b)
    assert not cpu.get_cache(b)[0][..., 2].any()


def test_a_last_page_whose_unused_slots_hold_the_first_tokens_serves_only_once(cpu):
    cache = new_root(cpu, pages=9)
    take_step(cpu, cache, 128)
    without(cpu, cpu.clone_cache(cache), [1])  # It leaves its first page behind, from slot 1 on.
    take_step(cpu, cache, 1)
    without(cpu, cache, [1])
    take_step(cpu, cache, 30)
    assert_whole(cpu, cache)


@pytest.mark.parametrize("windows", [((7, 0), None), (None, (7, 0))])
def test_a_windowed_cache_refuses_a_layer_that_is_meant_to_have_no_window(cpu, windows):
    cache = new_root(cpu, window_size=8)
    with pytest.raises(anyattn.ArgumentError, match="create_model_cache"):  # noqa: SIM117
        with cpu.cache_step(cache, 20) as step:
            for layer, window in enumerate(windows):
                step.attention(*[tokens(step, layer)] * 3, layer=layer, window=window)
    assert cache.lengths == 0


@pytest.mark.parametrize("place", [0, 100, 255])
def test_a_steps_tables_follow_the_tokens_held_beside_one_long_request(cpu, place):
    root, rng = cpu.create_cache(1, 1, 2**18, DIM), np.random.default_rng(0)
    requests = [cpu.clone_cache(root) for _ in range(256)]
    for index, cache in enumerate(requests):
        x = rng.standard_normal((1, 1, 2**17 if index == place else 9, DIM), np.float32)
        cpu.update_cache(cache, x, x)
    without(cpu, requests[7], [2, 5])
    alone = {index: cpu.clone_cache(requests[index]) for index in (7, place, 254)}
    x, options = rng.standard_normal((1, 1, 256, DIM), np.float32), {"alibi_slopes": np.ones(1)}
    with cpu.cache_step(requests, 1) as step:
        tracemalloc.start()
        out = step.attention(x, x, x, **options)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < root.reserved_bytes / 2
    for index, cache in alone.items():
        own = x[:, :, index : index + 1]
        cpu.update_cache(cache, own, own)
        right = cpu.cache_attention(own, cache, **options)
        np.testing.assert_allclose(out[:, :, index : index + 1], right, atol=1e-6)
