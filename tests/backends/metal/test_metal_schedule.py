"""Which launches a ragged call takes, and how much work and memory each has."""

import mlx.core as mx
import numpy as np
import pytest
from helpers import load

from anyattn import LatentLayer
from anyattn.backends.metal.emulator import Emulator
from anyattn.conformance.oracle import Oracle

kernel_cases = load("tests/backends/metal/kernel_cases.py")
Q_HEADS, KV_HEADS, DIM = 32, 8, 128


def recording(launcher=None):
    """A backend, and the list of its launches, whose `inputs` map the names to the arrays."""
    launches = []

    def record(launch, arrays):
        launches.append(launch._replace(inputs=dict(zip(launch.inputs, arrays, strict=True))))

    return kernel_cases.backend(kernel_cases.watched(record, launcher)), launches


def launches_of(queries, keys, layers=1):
    """Those of a packed call at Llama 3's sizes. Nothing is computed."""
    be, launches = recording()
    q, k = mx.zeros((1, Q_HEADS, sum(queries), DIM)), mx.zeros((1, KV_HEADS, sum(keys), DIM))
    bounds = {"cu_seqlens_q": np.cumsum([0, *queries]), "cu_seqlens_k": np.cumsum([0, *keys])}
    for _ in range(layers):
        be.attention(q, k, k, causal=True, **bounds)
    return launches


def test_one_long_prompt_gives_the_short_ones_no_more_threadgroups():
    lengths = [1024, *[16] * 63]
    (launch,) = launches_of(lengths, lengths)
    assert np.prod(launch.threadgroups) == sum(lengths) * Q_HEADS / 32
    assert launch.outputs["partials"][0] == (1,)


def test_a_chunk_beside_decodes_is_written_once_by_the_second_of_two_launches():
    decode, prefill = launches_of([1] * 15 + [512] + [1] * 16, [100] * 15 + [2000] + [100] * 16)
    assert (decode.program, prefill.program) == ("decode", "prefill")
    assert decode.threadgroups == (1, 31, KV_HEADS)
    assert decode.outputs["partials"][0] == (31 * Q_HEADS, DIM + 2)
    assert prefill.threadgroups == (1, 512 * 4 // 32 + 31, KV_HEADS)
    assert prefill.outputs["partials"][0] == (1,)


def test_only_the_long_one_of_many_decodes_is_split():
    decode, merge = launches_of([1] * 256, [2**17, *[50] * 255])
    assert (decode.program, merge.program) == ("decode", "merge")
    assert decode.threadgroups == (1, 64 + 255, KV_HEADS)
    assert decode.outputs["partials"][0] == ((64 + 255) * Q_HEADS, DIM + 2)


@pytest.mark.parametrize(("keys", "simdgroups"), [(512, 512), (4096, 4096), (2**17, 4096)])
def test_one_decode_has_enough_simdgroups_to_fill_a_gpu(keys, simdgroups):
    decode, _ = launches_of([1], [keys])
    assert np.prod(decode.threadgroups) * decode.threads // 32 == simdgroups


HIDING = {
    "range": lambda i: {"key_range": (np.where(i % 2, 0, 192), np.where(i % 2, 64, 256))},
    "blocks": lambda i: {"block_mask": mx.array([True, False, False, True]), "block_size": 64},
}


@pytest.mark.parametrize("hiding", HIDING)
@pytest.mark.parametrize(("kernel", "queries"), [("msl-decode", 2), ("msl-prefill", 40)])
def test_a_hidden_tile_is_never_read(kernel, queries, hiding):
    """Even a weight of 0 would carry the NaN in its values to the output."""
    be, rng = kernel_cases.backend(Emulator(["c++"])).using(kernel), np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, 1, n, 8), np.float32) for n in (queries, 256, 256))
    options = HIDING[hiding](np.arange(queries))
    wanted = be.attention(*map(mx.array, (q, k, v)), **options)
    k[:, :, 64:192] = v[:, :, 64:192] = np.nan
    got = be.attention(*map(mx.array, (q, k, v)), **options)
    assert mx.isfinite(got).all() and mx.array_equal(got, wanted)


def test_layers_share_their_tables():
    launches = launches_of([1, 512], [300, 512], layers=2)
    for first, second in zip(launches[:2], launches[2:], strict=True):
        assert all(first.inputs[name] is second.inputs[name] for name in ("plan", "settings"))


def test_the_callers_pages_are_read_in_place():
    be, launches = recording()
    q, pages = mx.ones((1, 2, 1, 8)), mx.ones((3, 5, 2, 8)).swapaxes(1, 2)
    be.attention(q, pages, pages, block_table=[[2, 0]], kv_lengths=7)
    assert [x.inputs["k"] is pages and x.inputs["v"] is pages for x in launches] == [True]


@pytest.mark.parametrize("spoiled", range(4))
@pytest.mark.parametrize("chunk_keys", [30, 300], ids=["whole", "split"])
def test_a_sequence_of_nan_reaches_no_other(spoiled, chunk_keys):
    be, rng = kernel_cases.backend(Emulator(["c++"])), np.random.default_rng(0)
    rows, columns = np.cumsum([0, 1, 11, 2, 9]), np.cumsum([0, 150, chunk_keys, 5, 21])
    q = rng.standard_normal((1, 2, rows[-1] + 20, 8), np.float32)
    k = rng.standard_normal((1, 1, columns[-1], 8), np.float32)
    options = {"cu_seqlens_q": rows, "cu_seqlens_k": columns}
    wanted = np.array(Oracle().attention(q, k, k, **options))
    for x, bounds in ((q, rows), (wanted, rows), (k, columns)):
        x[:, :, bounds[spoiled] : bounds[spoiled + 1]] = np.nan
    got = be.attention(*map(mx.array, (q, k, k)), **options)
    np.testing.assert_allclose(np.array(got), wanted, atol=1e-5)


@pytest.mark.parametrize("heads", [16, 128])
def test_a_latent_is_decoded_in_place(heads):
    be, launches = recording()
    cache = be.create_model_cache([LatentLayer(576, 512)], 999, dtype="bfloat16")
    with be.cache_step(cache, 300) as step:
        step.store(mx.ones((1, 1, 300, 576), mx.bfloat16))
    be.cache_attention(mx.ones((1, heads, 1, 576), mx.bfloat16), cache, scale=0.1)
    assert [launch.program for launch in launches] == ["decode", "merge"]
    k, v = (be.to_numpy(launches[0].inputs[name]) for name in "kv")
    assert k.ctypes.data == v.ctypes.data and v.shape[2] == 512


def test_chosen_keys_take_the_threadgroups_of_that_many_keys():
    be, launches = recording()
    q, k = mx.zeros((1, Q_HEADS, 1, DIM)), mx.zeros((1, KV_HEADS, 2**15, DIM))
    be.attention(q, k, k, key_indices=mx.arange(512)[None])
    assert launches[0].threadgroups == launches_of([1], [512])[0].threadgroups
