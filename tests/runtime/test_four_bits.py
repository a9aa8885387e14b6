"""What the kit leaves open about int4: its format, its size, its bits and its pages."""

import gc
import zlib

import numpy as np
import pytest

import anyattn
from anyattn import KVLayer
from anyattn.backend_api.codes import rotation

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def test_the_rotation_is_orthogonal_and_never_changes():
    for widths in (128,), (80,), (7,), (512, 64), (1,):
        np.testing.assert_allclose(
            rotation(*widths) @ rotation(*widths).T, np.eye(sum(widths)), atol=1e-12
        )
    assert np.sign(rotation(16)[0]).tolist() == [
        1,
        1,
        -1,
        -1,
        1,
        1,
        -1,
        -1,
        1,
        -1,
        1,
        1,
        -1,
        -1,
        1,
        -1,
    ]
    assert zlib.crc32(np.rint(rotation(96) * 64).astype(np.int8).tobytes()) == 1122985928


def test_it_takes_under_three_tenths_of_bfloat16(cpu):
    k, sizes = normal(1, 2, 4096, 128), []
    for codec in "int4", None:
        cache = cpu.create_cache(1, 2, 4096, 128, dtype="bfloat16", codec=codec)
        cpu.update_cache(cache, k, k)
        sizes.append(cache.nbytes)
    assert sizes == [2 * (4096 * 2 * (64 + 4) + 17 * 512), 2 * 4096 * 512]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_the_error_is_a_tenth_at_any_size_and_despite_outliers(cpu, dtype, size):
    x = normal(1, 1, 300, 128).astype(dtype)
    x[..., np.arange(300), rng.integers(0, 128, 300)] *= 30
    cache = cpu.create_cache(1, 1, 300, 128, dtype=dtype, codec="int4")
    cpu.update_cache(cache, x * size, x * size)
    for held in cpu.get_cache(cache):
        assert np.array_equal(
            held[:, :, [0, *range(284, 300)]], x[:, :, [0, *range(284, 300)]] * size
        )
        assert np.linalg.norm(held / size - x) < 0.1 * np.linalg.norm(x)
    assert cpu.cache_attention(x[:, :, :1] / size, cache).dtype == dtype


def attended(be, caches, counts, q, k, v):
    with be.cache_step(caches, counts) as step:
        return step.attention(q, k, v)


def test_a_query_reads_the_same_in_any_chunks(cpu):
    q, k, v = normal(3, 1, 2, 150, 64)
    outs = []
    for size in 150, 1, 7:
        cache, cuts = cpu.create_cache(1, 2, 150, 64, codec="int4"), range(size, 150, size)
        pieces = zip(*(np.split(x, cuts, 2) for x in (q, k, v)), strict=True)
        outs.append(np.concatenate([attended(cpu, cache, x[0].shape[2], *x) for x in pieces], 2))
    np.testing.assert_allclose(outs[1:], [outs[0]] * 2, atol=3e-4)


@pytest.mark.parametrize("in_view", [False, True])
@pytest.mark.parametrize("count", [1, 40])
def test_neighbours_change_no_bit(cpu, in_view, count):
    be = cpu.invariant() if in_view else cpu
    root = be.create_cache(1, 2, 9999, 64, codec="int4")
    own, other = be.clone_cache(root), be.clone_cache(root)
    be.update_cache(own, *normal(2, 1, 2, 3000, 64) + 1)
    be.update_cache(other, *normal(2, 1, 2, 5000, 64))
    arrays = normal(3, 1, 2, count + 90, 64)
    alone = attended(be, be.clone_cache(own), count, *arrays[:, :, :, :count])
    beside = attended(be, [own, other, root], [count, 89, 1], *arrays)
    assert np.array_equal(alone, beside[:, :, :count])


def test_a_bounded_pool_gets_every_byte_back(cpu):
    layers = [KVLayer(1, 32), KVLayer(1, 32, window_size=8)]
    root = cpu.create_model_cache(layers, 9999, codec="int4", max_bytes=2**17, rollback=2)
    rows, refused = [cpu.clone_cache(root)], 0
    for _ in range(300):
        row, count = rows[rng.integers(len(rows))], int(rng.choice([1, 1, 30, 90]))
        before = cpu.get_cache(row)
        try:
            with cpu.cache_step(row, count) as step:
                for layer in range(2):
                    step.attention(*normal(3, 1, 1, count, 32), layer=layer)
            rows.append(cpu.clone_cache(row))
        except anyattn.OutOfMemoryError:
            assert np.array_equal(cpu.get_cache(row), before)
            refused += 1
            cpu.evict_cache(row, rng.random(row.positions.shape), 20) if len(
                rows
            ) == 1 else rows.pop(0)
    del rows, row, step
    gc.collect()
    assert refused > 5 and root.free_bytes == 2**17 >= root.reserved_bytes


def test_integers_add_less_error_than_int8_itself(cpu):
    """At 32k, with outliers in q, and a first key that takes about half of the weight."""
    q, (k, v) = normal(1, 4, 1, 128), normal(2, 1, 1, 2**15, 128)
    q[..., 0], k[..., 0] = 60, k[..., 0] / 20
    k[:, :, 0, 0] = 2.1
    cache = cpu.create_cache(1, 1, 2**15, 128, codec="int8")
    cpu.update_cache(cache, k, v)
    truth, on_codes = (
        cpu.attention(*(x.astype(float) for x in (q, *kv))) for kv in ((k, v), cpu.get_cache(cache))
    )
    added = cpu.cache_attention(q, cache) - on_codes
    assert np.abs(added).max() < np.abs(on_codes - truth).max() / 10
