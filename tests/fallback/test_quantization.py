"""The one-byte codecs, and what FP8 attention gains over plain scaling."""

import ml_dtypes
import numpy as np
import pytest

from anyattn.conformance.oracle.quantization import rounded

E4M3 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


@pytest.fixture(params=["cpu", "boxed"])
def codec(request):
    """cpu's own primitives, and the defaults."""
    p = request.getfixturevalue(request.param)._p
    return lambda name, x: p.to_numpy(getattr(p, name)(p.from_numpy(np.asarray(x))))


def test_fp8_saturates(codec):
    x = np.float32([448, 464, 465, 1000, -1000, np.inf, np.nan])
    back = codec("decode_fp8", codec("encode_fp8", x))
    np.testing.assert_array_equal(back, [448, 448, 448, 448, -448, 448, np.nan])


def test_fp8_rounds_to_nearest_even_around_every_tie(codec):
    np.testing.assert_array_equal(codec("decode_fp8", np.arange(256, dtype=np.uint8)), E4M3)
    ties = (E4M3[:126] + E4M3[1:127]) / 2
    x = np.concatenate([E4M3[:127], ties, np.nextafter(ties, 0), np.nextafter(ties, 999)])
    lower = np.arange(126)
    codes = np.concatenate([np.arange(127), lower + lower % 2, lower, lower + 1])
    np.testing.assert_array_equal(codec("encode_fp8", x), codes)
    np.testing.assert_array_equal(E4M3[codec("encode_fp8", -x)], -E4M3[codes])


def test_int8_rounds_to_nearest_even_and_saturates(codec):
    codes = codec("encode_int8", np.float32([0.5, 1.5, -2.5, -0.3, 126.6, 300, -300]))
    assert (
        codes.view(np.int8).tolist()
        == codec("decode_int8", codes).tolist()
        == [0, 2, -2, 0, 127, 127, -127]
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_fp8_attention_errs_at_most_half_as_much_as_per_tensor_scaling(cpu, seed):
    rng, shape = np.random.default_rng(seed), (3, 1, 2, 4096, 128)
    x = np.float32(rng.normal(size=shape) + rng.normal(0, 10, shape) * (rng.random(shape) < 0.001))
    truth = cpu.attention(*x.astype(np.float64))
    ours, per_tensor = (
        np.sqrt(np.mean((out - truth) ** 2))
        for out in (
            cpu.flash_attention_fp8(*x),
            cpu.attention(*(rounded(y, "fp8", None) for y in x)),
        )
    )
    print(f"RMSE {ours:.4f}, per tensor {per_tensor:.4f}: {per_tensor / ours:.2f}x")
    assert per_tensor >= 2 * ours


@pytest.mark.parametrize("name", ["fp8", "int8"])
def test_kernels_stay_fused_on_a_quantized_and_evicted_cache(cpu, name):
    x, cache = np.ones((1, 2, 99, 64), np.float32), cpu.create_cache(1, 2, 99, 64)
    cpu.update_cache(cache, x, x)
    getattr(cpu, f"quantize_cache_{name}")(cache)
    cpu.evict_cache(cache, [np.arange(99) % 3], 40)
    assert cpu.explain("cache_attention", x[:, :, :1], cache, window=(50, 0)) == ("simd", {})
