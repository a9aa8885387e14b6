"""What the cache costs, and what is left when an allocation fails."""

import copy
import random
import weakref

import numpy as np
import psutil
import pytest

import anyattn
from anyattn.backends.cpu.primitives import NumpyPrimitives

TOKEN_BYTES = 2 * 8 * 2 * 4


def tokens(count, value=1.0, batch=1):
    return [np.broadcast_to(np.float32(value), (batch, 2, count, 8))] * 2


def filled(be, count, **options):
    cache = be.create_cache(1, 2, 2**60, 8, **options)
    be.update_cache(cache, *tokens(count))
    return cache


class Watched(NumpyPrimitives):
    """Counts the bytes that primitives write, and can fail at the nth of them."""

    def __init__(self):
        self.written, self.calls_left = 0, float("inf")

    def __getattribute__(self, name):
        member = super().__getattribute__(name)
        if name not in ("full", "concat", "take", "put", "cast", "from_numpy"):
            return member

        def watched(*args):
            self.calls_left -= 1
            if self.calls_left < 0:
                raise MemoryError("planted")
            result = member(*args)
            self.written += (args[2] if name == "put" else result).nbytes
            return result

        return watched


@pytest.fixture
def watched():
    primitives = Watched()
    return primitives, anyattn.GenericBackend(primitives, name="watched")


def test_memory_follows_the_tokens_held(cpu):
    cache = cpu.create_cache(1, 2, 2**40, 8)
    assert cache.nbytes == cache.reserved_bytes == 0
    for count in range(100, 5001, 100):
        cpu.update_cache(cache, *tokens(100))
        assert count * TOKEN_BYTES <= cache.nbytes < (count + 64) * TOKEN_BYTES
        assert cache.reserved_bytes <= 1.5 * cache.nbytes
    cpu.truncate_cache(cache, 64)
    assert cache.nbytes == cache.reserved_bytes == 64 * TOKEN_BYTES
    cpu.clear_cache(cache)
    assert cache.reserved_bytes == 0


def test_a_window_bounds_memory(cpu):
    cache = filled(cpu, 10_000, window_size=100)
    for _ in range(1000):
        cpu.update_cache(cache, *tokens(1))
        assert cache.reserved_bytes <= 6 * 64 * TOKEN_BYTES


def test_appending_moves_as_many_bytes_at_any_length(watched):
    primitives, be = watched

    def bytes_a_token(held):
        cache = filled(be, held)
        primitives.written = 0
        for _ in range(held // 8):
            be.update_cache(cache, *tokens(8))
        return primitives.written / held

    short, long = bytes_a_token(1000), bytes_a_token(100_000)
    assert long < 1.1 * short and long < 8 * TOKEN_BYTES


def test_a_clone_copies_nothing_and_its_pages_come_back(watched):
    primitives, be = watched
    cache = filled(be, 1000)
    primitives.written = 0
    clone = be.clone_cache(cache)
    assert primitives.written == 0
    be.update_cache(clone, *tokens(50_000))
    del clone
    be.update_cache(cache, *tokens(1))
    assert cache.reserved_bytes == cache.nbytes + 64 * TOKEN_BYTES


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_pythons_own_copies_are_clones(cpu, duplicate):
    cache = filled(cpu, 2)
    twin = duplicate(cache)
    cpu.update_cache(cache, *tokens(1, 3))
    cpu.update_cache(twin, *tokens(1, 4))
    assert [cpu.get_cache(each)[0][0, 0, -1, 0] for each in (cache, twin)] == [3, 4]


@pytest.mark.parametrize("count", [2**40, 2**30])
def test_an_impossible_allocation_leaves_the_cache_as_it_was(cpu, count):
    cache = cpu.create_cache(1, 2, 2**60, 2**14)
    one = np.ones((1, 2, 1, 2**14), np.float32)
    cpu.update_cache(cache, one, one)
    reserved = cache.reserved_bytes
    with pytest.raises(anyattn.OutOfMemoryError):
        cpu.update_cache(cache, *[np.broadcast_to(one, (1, 2, count, 2**14))] * 2)
    assert cache.reserved_bytes == reserved
    np.testing.assert_array_equal(cpu.get_cache(cache)[1], one)


@pytest.mark.parametrize("position", [None, 0, 30])
@pytest.mark.parametrize("count", [1, 500])
def test_an_update_that_fails_at_any_step_changes_nothing(watched, position, count):
    primitives, be = watched
    for steps in range(100):
        primitives.calls_left = float("inf")
        cache = filled(be, 70)
        clone = be.clone_cache(cache) if count > 1 else cache
        primitives.calls_left = steps
        try:
            be.update_cache(cache, *tokens(count, 2), position)
            break
        except anyattn.OutOfMemoryError:
            primitives.calls_left = float("inf")
        for each in (cache, clone):
            np.testing.assert_array_equal(be.get_cache(each), tokens(70))
    primitives.calls_left = float("inf")
    assert 0 < steps < 99
    kept = 70 if position is None else position
    assert be.get_cache(cache)[1][0, 0, :, 0].tolist() == [1] * kept + [2] * count


def test_what_get_cache_returned_never_changes(cpu):
    cache = filled(cpu, 5)
    k, _ = cpu.get_cache(cache)
    cpu.truncate_cache(cache, 1)
    cpu.update_cache(cache, *tokens(4, 9))
    assert (k == 1).all()


@pytest.mark.parametrize("codec", ["fp8", "int8"])
@pytest.mark.parametrize("dim", [64, 128])
def test_an_8_bit_cache_takes_little_over_half_of_bfloat16(cpu, codec, dim):
    cache = cpu.create_cache(1, 2, 4096, dim, dtype="bfloat16")
    cpu.update_cache(cache, *[np.ones((1, 2, 4096, dim), np.float32)] * 2)
    before, old_pages = cache.reserved_bytes, weakref.ref(cache.pool.sections[0].layer(0)[0])
    getattr(cpu, f"quantize_cache_{codec}")(cache)
    assert cache.nbytes == cache.reserved_bytes <= 0.55 * before
    assert old_pages() is None


def test_16_clones_of_32k_tokens_share_their_pages(watched):
    primitives, be = watched
    cache = filled(be, 32_767)  # The worst length: each clone must copy an almost full page.
    primitives.written = 0
    clones = [be.clone_cache(cache) for _ in range(16)]
    assert primitives.written == 0
    for clone in clones:
        be.update_cache(clone, *tokens(100))
    assert pages_in_use(cache) * 64 * TOKEN_BYTES < 1.1 * cache.nbytes


def pages_in_use(cache):
    cache.pool.tidy()
    return np.count_nonzero(cache.pool.sections[0].references)


def test_eviction_returns_memory_and_beams_go_on_sharing(cpu):
    cache = filled(cpu, 6400)
    cpu.reorder_cache(cache, [0, 0, 0])
    assert cpu.evict_cache(cache, np.tile(np.arange(6400) % 7, (3, 1)), 1600) == 3 * 4800
    assert cache.nbytes == cache.reserved_bytes - 64 * TOKEN_BYTES == 1600 * TOKEN_BYTES


def test_quantising_that_fails_at_any_step_changes_nothing(watched):
    primitives, be = watched
    cache = filled(be, 200)
    before = cache.reserved_bytes
    for steps in range(200):
        primitives.calls_left = steps
        try:
            be.quantize_cache_int8(cache)
            break
        except anyattn.OutOfMemoryError:
            primitives.calls_left = float("inf")
        np.testing.assert_array_equal(be.get_cache(cache), tokens(200))
        assert cache.reserved_bytes == before
    assert steps > 0 and cache.reserved_bytes < before


def numbered(be, count, **options):
    """A cache whose tokens hold their positions."""
    cache = be.create_cache(1, 2, 2**60, 8, **options)
    x = np.arange(count, dtype=np.float32)[:, None]
    be.update_cache(cache, *[np.broadcast_to(x, (1, 2, count, 8))] * 2)
    return cache


@pytest.mark.parametrize("pages", [None, 5, 20])
def test_an_eviction_that_runs_out_of_memory_at_any_step_raises_unchanged_or_is_done(
    watched, pages
):
    primitives, be = watched
    outcomes = set()
    for steps in range(45):
        primitives.calls_left = float("inf")
        cache = numbered(be, 320, max_bytes=pages and pages * 64 * TOKEN_BYTES)
        cache.pool.sections[0].pages_at_once = 1
        primitives.calls_left, kept = steps, np.flatnonzero(np.arange(320) % 4)
        try:
            be.evict_cache(cache, [np.arange(320) % 4], 240, keep_first=0)
        except anyattn.OutOfMemoryError:
            kept = np.arange(320)
        primitives.calls_left = float("inf")
        outcomes.add(len(kept))
        assert cache.positions[0].tolist() == kept.tolist()
        assert all((x == kept[:, None]).all() for x in be.get_cache(cache))
    assert outcomes == {240, 320}


@pytest.mark.parametrize("first", [4, 100, 31_900])
def test_evicting_a_few_tokens_near_either_end_copies_a_few_pages(watched, first):
    primitives, be = watched
    cache = numbered(be, 32_000)
    reserved, primitives.written = cache.reserved_bytes, 0
    scores = np.ones((1, 32_000))
    scores[0, first : first + 10] = 0
    be.evict_cache(cache, scores, 31_990)
    assert primitives.written < 5 * 64 * TOKEN_BYTES and cache.reserved_bytes == reserved
    assert (be.get_cache(cache)[1] == np.flatnonzero(scores)[:, None]).all()


def test_a_pool_grows_no_further_than_max_seq_len_allows(cpu):
    cache = cpu.create_cache(1, 2, 6500, 8)
    for count in (6400, 100):
        cpu.update_cache(cache, *tokens(count))
        assert cache.reserved_bytes == 102 * 64 * TOKEN_BYTES


def test_a_pool_asks_for_less_before_it_gives_up():
    class Cramped(NumpyPrimitives):
        def concat(self, arrays, axis):
            if sum(x.shape[axis] for x in arrays) > 12 * 64:
                raise MemoryError("planted")
            return super().concat(arrays, axis)

    be = anyattn.GenericBackend(Cramped(), name="cramped")
    cache = filled(be, 640)
    be.update_cache(cache, *tokens(128))
    with pytest.raises(anyattn.OutOfMemoryError):
        be.update_cache(cache, *tokens(1))
    np.testing.assert_array_equal(be.get_cache(cache), tokens(768))


@pytest.mark.slow
def test_100_000_steps_leak_no_page(cpu):
    rng, caches = random.Random(0), [filled(cpu, 1)]
    for step in range(100_000):
        cache, action = rng.choice(caches), rng.random()
        held = cpu.cache_length(cache)
        if action < 0.55:
            cpu.update_cache(cache, *tokens(rng.randrange(70)))
        elif action < 0.7:
            cpu.evict_cache(cache, np.zeros((1, held)), 4 + held // 4)
        elif action < 0.85 and len(caches) < 8:
            caches.append(cpu.clone_cache(cache))
        elif len(caches) > 1:
            caches.remove(cache)
        if step % 500 == 0:
            del cache
            for each in caches:
                sharers = (other for other in caches if other.pool is each.pool)
                referred = {
                    page for other in sharers for page in other.sequences[0].pages.ids.tolist()
                }
                count = len(referred)
                assert pages_in_use(each) == count and each.pool.sections[0].capacity <= 3 * count


def test_a_bound_beyond_the_machines_memory_is_refused(cpu):
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    with pytest.raises(anyattn.OutOfMemoryError, match="max_bytes"):
        cpu.create_cache(1, 8, 2**20, 128, num_layers=64, max_bytes=10 * memory)
