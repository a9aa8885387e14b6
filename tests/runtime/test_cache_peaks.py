"""Work on a large cache takes little memory beyond its result, and time by what it touches."""

import sys
import tracemalloc

import numpy as np
import pytest
from helpers import script

from anyattn.backend_api import Kernel

pytestmark = pytest.mark.slow

HEADS, DIM, TOKENS = 8, 128, 2**16
SIZE = 2**29


def filled(be, **settings):
    """512 MiB of float32."""
    cache = be.create_cache(1, HEADS, 2 * TOKENS, DIM, **settings)
    x = np.random.default_rng(0).standard_normal((1, 1, TOKENS, DIM), np.float32)
    be.update_cache(cache, *[np.broadcast_to(x, (1, HEADS, TOKENS, DIM))] * 2)
    return cache


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_each_op_on_512_mib_peaks_under_a_quarter_beyond_its_result(cpu, tmp_path):
    cache, path, loaded = filled(cpu), tmp_path / "cache", []
    assert cache.nbytes == SIZE
    extra = {"save": peak_of(lambda: cpu.save_cache(cache, path))}
    extra["load"] = peak_of(lambda: loaded.append(cpu.load_cache(path))) - SIZE
    path.unlink()
    extra["evict"] = peak_of(lambda: cpu.evict_by_entropy(loaded[0], np.inf, 0.5))
    assert cpu.cache_length(loaded.pop()) == TOKENS // 2
    extra["quantize"] = peak_of(lambda: cpu.quantize_cache_int8(cache)) - cache.nbytes
    extra["evict int8"] = peak_of(lambda: cpu.evict_by_entropy(cache, np.inf, 0.5))
    print({name: round(x / 2**20) for name, x in extra.items()}, "MiB")
    assert max(extra.values()) < SIZE / 4, extra


def test_growing_512_mib_peaks_under_its_size_beyond_the_old_pool(cpu):
    tracemalloc.start()  # Before the old pool is made, so that freeing it counts.
    try:
        cache = filled(cpu)
        old = cache.reserved_bytes
        spare = (old - SIZE) * TOKENS // SIZE
        x = np.broadcast_to(np.float32(1), (1, HEADS, spare + 1, DIM))
        tracemalloc.reset_peak()
        cpu.update_cache(cache, x, x)
        extra = tracemalloc.get_traced_memory()[1] - old
    finally:
        tracemalloc.stop()
    print(f"{extra / old:.2f} of the old pool")
    assert cache.reserved_bytes > old and extra < old


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_with_little_memory_succeeds_or_says_so(cpu, tmp_path):
    cache, x = cpu.create_cache(1, HEADS, 4096, DIM), np.ones((1, HEADS, 4096, DIM), np.float32)
    cpu.update_cache(cache, x, x)
    cpu.save_cache(cache, tmp_path / "cache")
    source = """
        import resource, sys
        import anyattn

        be = anyattn.get_backend("cpu")
        be.load_cache(sys.argv[1])
        for spare in (8, 24, 42, 80):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + spare * 2**20, -1))
            try:
                print(be.cache_length(be.load_cache(sys.argv[1])))
            except anyattn.OutOfMemoryError:
                print("short")
    """
    outcomes = script(source, tmp_path / "cache", MALLOC_MMAP_THRESHOLD_=2**17).split()
    assert (
        outcomes[:2] == ["short"] * 2 and outcomes[2] in ("short", "4096") and outcomes[3] == "4096"
    )


def test_a_window_after_eviction_gives_the_kernel_only_its_own_keys(cpu):
    cache, x = cpu.create_cache(1, 1, 2**17, 8), np.ones((1, 1, 2**17, 8), np.float32)
    cpu.update_cache(cache, x, x)
    cpu.evict_cache(cache, (np.arange(2**17) != 1000)[None] * 1.0, 2**17 - 1)
    calls = []
    features = {"causal", "window", "pages", "q_offset", "kv_lengths", "key_positions"}
    watcher = Kernel(
        name="watcher",
        op="cache_attention",
        run=print,
        features=features,
        check=lambda call: calls.append(call) or "only watches",
    )
    out = cpu.with_kernels(watcher).cache_attention(x[:, :, :1], cache, window=(255, 0))
    (call,) = calls
    assert (out == 1).all() and (call.key_positions is None or call.key_positions.size < 512)
