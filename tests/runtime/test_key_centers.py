"""A quantised row's centers come from its own keys, follow their drift, and change nothing else."""

import numpy as np
import pytest

import anyattn

rng = np.random.default_rng(0)


def keys_with_shared_part(count, size=300.0):
    keys = rng.standard_normal((1, 2, count, 64), np.float32)
    keys[..., [30, 31, 62, 63]] += size
    return keys


def error_of(be, cache, keys):
    return np.sqrt(np.mean((be.get_cache(cache)[0] - keys) ** 2, axis=(0, 1, 3)))


@pytest.mark.parametrize("codec", ["int8", "fp8", "int4"])
def test_centers_follow_rope_to_128k(cpu, codec):
    errors, count = [], 2**17
    for size in (0, 300):
        keys = cpu.rope(keys_with_shared_part(count, size)[:, :1], np.arange(count), base=1e6)
        cache = cpu.create_cache(1, 1, count, 64, value_dim=1, codec=codec)
        for chunk in np.split(keys, 8, 2):
            cpu.update_cache(cache, chunk, chunk[..., :1])
        errors.append(error_of(cpu, cache, keys).reshape(-1, 1024).mean(1))
    assert (errors[1] < 2 * errors[0]).all()


@pytest.mark.parametrize("chunk", [1, 256])
@pytest.mark.parametrize("odd", [slice(80, 128), slice(64, 65), slice(0, 30)])
def test_a_stretch_of_other_keys_costs_its_neighbours_no_precision(cpu, chunk, odd):
    keys = keys_with_shared_part(256)
    keys[:, :, odd, 7] += 1e6
    cache = cpu.create_cache(1, 2, 999, 64, codec="int8")
    for part in np.split(keys, 256 // chunk, 2):
        cpu.update_cache(cache, part, part)
    assert np.delete(error_of(cpu, cache, keys), odd).max() < 0.02


def test_a_truncated_clone_keeps_no_trace_of_what_it_dropped(cpu, tmp_path):
    prefix, files = keys_with_shared_part(70), []
    for later in (keys_with_shared_part(200, -90), keys_with_shared_part(200, 1000)):
        cache, keys = (
            cpu.create_cache(1, 2, 999, 64, codec="int8"),
            np.concatenate([prefix, later], 2),
        )
        cpu.update_cache(cache, keys, keys)
        cpu.truncate_cache(cache, 70)
        cpu.save_cache(cache, tmp_path / "cache")
        files.append((tmp_path / "cache").read_bytes())
    assert files[0] == files[1]


def test_a_failed_step_and_a_clones_tokens_leave_a_row_as_it_was(cpu):
    first, later = keys_with_shared_part(1), keys_with_shared_part(99, -300)
    caches = [cpu.create_cache(1, 2, 999, 64, codec="int8") for _ in range(2)]
    for cache in caches:
        cpu.update_cache(cache, first, first)
    cpu.update_cache(cpu.clone_cache(caches[0]), later, later)
    with pytest.raises(KeyError), cpu.cache_step(caches[0], 99) as step:
        step.attention(later, later, later)
        raise KeyError
    own = keys_with_shared_part(30)
    for cache in caches:
        cpu.update_cache(cache, own, own)
    np.testing.assert_array_equal(*(cpu.get_cache(cache)[0] for cache in caches))


def test_a_request_gives_the_bits_that_it_gives_alone_in_a_step_with_another(cpu):
    q, own = rng.standard_normal((1, 2, 2, 64), np.float32), keys_with_shared_part(3, 50)
    loud, outs = keys_with_shared_part(99), []
    loud[:, :, 0] *= -1
    for neighbour in (loud, 0 * loud):
        cache = cpu.create_cache(1, 2, 999, 64, codec="int8")
        other = cpu.clone_cache(cache)
        cpu.update_cache(other, neighbour, neighbour)
        cpu.update_cache(cache, own[:, :, :1], own[:, :, :1])
        with cpu.cache_step([cache, other], 1) as step:
            outs.append(step.attention(q, own[:, :, 1:], own[:, :, 1:])[:, :, 0])
    np.testing.assert_array_equal(*outs)


def test_eviction_and_a_window_change_no_key_that_stays(cpu):
    keys = np.concatenate([keys_with_shared_part(150, size) for size in (300, -200, 100)], 2)
    cache = cpu.create_cache(1, 2, 999, 64, codec="int8", window_size=300)
    cpu.update_cache(cache, keys, keys)
    before = cpu.get_cache(cache)[0]
    cpu.update_cache(cache, keys[:, :, -1:], keys[:, :, -1:])
    cpu.evict_cache(cache, rng.random((1, 300)), 40, keep_recent=1)
    kept = cache.positions[0, :-1]
    np.testing.assert_array_equal(cpu.get_cache(cache)[0][:, :, :-1], before[:, :, kept])


def test_rows_that_share_a_prompt_go_on_sharing_it_when_quantised(cpu):
    cache, prompt = cpu.create_cache(1, 2, 999, 64), keys_with_shared_part(128)
    cpu.update_cache(cache, prompt, prompt)
    cpu.reorder_cache(cache, [0, 0])
    rest = np.concatenate([keys_with_shared_part(64), keys_with_shared_part(64, 301)])
    cpu.update_cache(cache, rest, rest)
    keys = cpu.get_cache(cache)[0]
    cpu.quantize_cache_int8(cache)
    assert cache.nbytes == 4 * 64 * 2 * 2 * 68 and error_of(cpu, cache, keys).max() < 0.02


def test_a_kernel_that_lists_no_centers_is_given_decoded_keys(cpu):
    def unreachable(call):
        raise AssertionError

    features = {"pages", "codes", "causal", "kv_lengths"}
    view = cpu.with_kernels(
        anyattn.Kernel(name="mine", op="cache_attention", run=unreachable, features=features)
    )
    keys, q = keys_with_shared_part(3), np.ones((1, 2, 1, 64), np.float32)
    cache = cpu.create_cache(1, 2, 999, 64, codec="int8")
    cpu.update_cache(cache, keys[:, :, :1], keys[:, :, :1])
    assert view.explain("cache_attention", q, cache).kernel == "mine"  # One center cancels.
    cpu.update_cache(cache, -keys, keys)
    declined = view.explain("cache_attention", q, cache).declined
    assert declined["mine"] == "does not handle key_centers"
