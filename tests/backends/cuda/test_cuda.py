"""The cuda backend, as far as it runs without a GPU: on its emulator."""

import json
import sys
import types
from collections import Counter

import numpy as np
import pytest
import torch
import triton.language as tl
from cuda_helpers import Recorder, assert_close, exact, normal, qkv
from helpers import kit_report, need, script

import anyattn
from anyattn.backend_api.dtypes import numpy_dtype
from anyattn.backends.cuda import emulator
from anyattn.backends.cuda.attention import tuning
from anyattn.backends.cuda.kernels.records import reciprocal


@pytest.fixture(scope="module")
def be():
    return anyattn.get_backend("cuda-emulated", strict=True)


def test_the_kit_passes_through_every_custom_kernel():
    need("c++", "g++")
    report = kit_report("cuda-emulated", "--jobs", 1, shards=3)
    assert report["backend"]["emulated"]
    passed = Counter(
        (run["op"], run["kernel"], run["dtype"])
        for run in report["runs"]
        if run["status"] == "passed"
    )
    derived = "attention_vjp", "attention_jvp"
    for dtype in ("float16", "bfloat16", "float32"):
        for op in ("attention", "cache_attention", "flash_attention_fp8", *derived):
            assert passed[op, "triton", dtype]
        assert passed["update_cache", "cupy", dtype]
        assert passed["attention_reshape", "cupy", dtype]
    assert passed["attention_reshape", "cupy", "float64"]
    refusals = [
        run["message"]
        for run in report["runs"]
        if run["status"] == "declined" and run["kernel"] == "triton"
    ]
    known = "float64", "head sizes up to 256", "takes no empty array", "key_indices", "for decode"
    known += "mod", "beside sinks"
    assert not [text for text in refusals if not any(reason in text for reason in known)]


@pytest.mark.parametrize(("card", "tma", "dim"), [("sm_90", True, 80), ("sm_80", False, 64)])
def test_both_ways_of_loading_agree_with_float64_around_every_kind_of_tile(card, tma, dim):
    """Three heads a group, so that tiles end partway through a query."""
    device, options = Recorder(card), {"window": (290, 20)}
    q, k, v = qkv(100, 520, dim, (3, 1))
    k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v))
    out, lse = device.be.attention(q, k, v, return_lse=True, **options)
    assert_close(out, exact(q, k, v, **options))

    d_out = normal(*out.shape, seed=9)
    gradients = device.be.attention_vjp(q, k, v, out, lse, d_out, **options)
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    distance = torch.arange(520) - torch.arange(420, 520)[:, None]
    reference = torch.nn.functional.scaled_dot_product_attention(
        *leaves, (distance >= -290) & (distance <= 20), enable_gqa=True
    )
    truths = torch.autograd.grad(reference, leaves, d_out.double())
    for got, truth in zip(gradients, truths, strict=False):
        assert_close(got, truth.numpy())
    assert [each.args[-1].tma for each in device.launches] == [tma] * 3


def test_the_fast_quotient_is_exact():
    rng = np.random.default_rng(0)
    for divisor in (*range(1, 130), 2**29 - 1, 2**29, *rng.integers(1, 2**29, 99).tolist()):
        shift, factor = divmod(reciprocal(divisor), 2**32)
        last = (2**31 - 1) // divisor * divisor
        for x in (0, divisor - 1, divisor, last - 1, last, 2**31 - 1):
            assert 2 * x * factor >> 32 >> shift == x // divisor


@pytest.mark.parametrize(
    ("card", "codec", "dtype"),
    [
        ("sm_90", None, torch.bfloat16),
        ("sm_90", "fp8", torch.bfloat16),
        ("sm_80", "fp8", torch.float16),
        ("sm_90", "int8", torch.float16),
    ],
)
def test_decode_splits_the_keys_and_reads_pages_in_place(card, codec, dtype):
    device = Recorder(card, processors=132)
    be, (q, k, v) = device.be, qkv(1, 800, heads=(4, 1), batch=2, dtype=dtype)
    cache = be.create_cache(2, 1, 800, 64, dtype="float32" if codec else dtype)
    if codec:
        getattr(be, f"quantize_cache_{codec}")(cache)
    for part, lengths in ((np.s_[:300], [300, 70]), (np.s_[300:], [500, 0])):
        be.update_cache(cache, k[:, :, part], v[:, :, part], lengths=lengths)
    sinks = np.array([0, 5, 9, -3], np.float32)
    out = be.cache_attention(q, cache, sinks=be.asarray(sinks))
    assert_close(out, exact(q, *be.get_cache(cache), sinks=sinks, kv_lengths=[800, 70]))
    split, merge = device.launches
    assert split.how.grid == (2, 3), "one program for all heads of a row, and three splits"
    assert split.args[1].data.data_ptr() == cache.pool.sections[0].layer(0)[0].data_ptr()
    assert merge.name == "merge_splits"


def test_float16_queries_read_codes_whose_scales_are_beyond_float16(be):
    q, k, v = qkv(1, 70, dtype=torch.float32)
    for size in (1e-3, 1e4):
        cache = be.create_cache(1, 1, 70, 64)
        be.update_cache(cache, k, v * size)
        be.quantize_cache_int8(cache)
        assert_close(be.cache_attention(q.half(), cache), exact(q.half(), *be.get_cache(cache)))


@pytest.mark.parametrize("card", ["sm_89", "sm_90"])
def test_fp8_ignores_what_is_hidden(card):
    be, (q, k, v) = Recorder(card).be, qkv(70, 300)
    options = {"kv_lengths": 290, "window": (200, None)}
    clean = be.flash_attention_fp8(q, k, v, **options)
    truth = exact(q, k, v, **options)
    assert 0.03 < np.linalg.norm(clean.numpy() - truth) / np.linalg.norm(truth) < 0.07
    k[:, :, :20] = k[:, :, 290:] = np.nan
    v[:, :, 290:] = 60000
    assert torch.equal(be.flash_attention_fp8(q, k, v, **options), clean)


def test_fp8_needs_its_tensor_cores():
    be = anyattn.get_backend("cuda-emulated", device="sm_80")
    assert "sm_89" in be.explain("flash_attention_fp8", *qkv(3, 3)).declined["triton"]


@pytest.mark.parametrize("size", [30, 3e3, 3e5])
def test_scores_too_large_for_a_fused_multiply_still_pick_their_peak(be, size):
    """Two tiles need no mask. In the second call only the first of them has such scores."""
    q, k, v = qkv(3, 300, dtype=torch.bfloat16)
    assert_close(be.attention(q * size, k * size, v), exact(q * size, k * size, v))
    q = q.abs()
    k[:, :, :128] = -k[:, :, :128].abs() * size**2
    assert_close(be.attention(q, k, v), exact(q, k, v))


def test_offsets_past_32_bits(be):
    """The memory between the rows is never touched, so it costs nothing."""
    q, k, v = qkv(40, 70, batch=2)
    memory = torch.empty(2**31 + 2**16, dtype=torch.float16)
    far = [
        memory.as_strided(x.shape, (2**31, *x.stride()[1:]), 2**14 * i).copy_(x)
        for i, x in enumerate((q, k, v))
    ]
    for lengths in (None, [70, 70]):  # With TMA, and with pointers.
        assert_close(be.attention(*far, kv_lengths=lengths), exact(q, k, v))


def test_tf32_only_when_the_user_turns_it_on(be):
    inputs = qkv(20, 30, dtype=torch.float32)
    truth = exact(*inputs)
    assert_close(be.attention(*inputs), truth, 16)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert 1e-4 < np.abs(be.attention(*inputs).numpy() - truth).max() < 1e-2
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("codec", [None, "fp8", "int8"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_cache_write_gives_the_same_bits_as_the_fallback(be, codec, dtype):
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16)[::7][:9216]
    ties = np.arange(9216) % 897 / 2 - 224.0
    ties[::96] = {"int8": 127 * 2}.get(codec, 448)
    rng = np.random.default_rng(0)
    wild = rng.normal(size=(96, 96)) * 10.0 ** rng.integers(-46, 42, (96, 1))
    planes = []
    for kernel in ("cupy", "fallback"):
        view = anyattn.get_backend("cuda-emulated").using(kernel)
        cache = view.create_cache(1, 2, 999, 96, dtype=dtype)
        if codec:
            getattr(view, f"quantize_cache_{codec}")(cache)
        for x in (every_half, ties.astype(np.float32), wild):
            x = view.asarray(x.reshape(1, 2, 48, 96))
            view.update_cache(cache, x, x.flip(3))
        planes.append(
            [view.to_numpy(plane).astype(np.float64) for plane in cache.pool.sections[0].layer(0)]
        )
    for ours, theirs in zip(*planes, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_tensors_are_not_copied_and_results_carry_no_graph(be):
    x = normal(3, 4, dtype=torch.float32).requires_grad_()
    assert be.asarray(x) is x
    assert np.shares_memory(be.to_numpy(x), x.detach().numpy())
    with torch.autocast("cpu", torch.bfloat16):
        for y in (be.linear(x, x), be.matmul(x, x.T)):
            assert y.dtype == torch.float32
            assert not y.requires_grad


def test_a_cache_made_in_inference_mode_works_outside_it():
    be, x = anyattn.get_backend("cuda-emulated"), normal(1, 1, 2, 8)
    with torch.inference_mode():
        cache = be.create_cache(1, 1, 9, 8, dtype="float16")
        be.update_cache(cache, x, x)
    be.using("fallback").update_cache(cache, x.requires_grad_(), x)
    assert torch.equal(be.get_cache(cache)[0], x.repeat(1, 1, 2, 1))


def test_cupy_arrays_come_in_without_a_copy(be, monkeypatch):
    """With a NumPy array dressed up as CuPy's, which speaks DLPack just the same."""
    dressed = type("ndarray", (), {})
    for name in ("shape", "dtype", "strides", "__dlpack__", "__dlpack_device__", "copy"):
        setattr(dressed, name, property(lambda self, name=name: getattr(self.host, name)))
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(ndarray=dressed))

    def on_device(host):
        array = dressed()
        array.host = host
        return array

    q, k, v = qkv(5, 9)
    bias = np.arange(9, dtype=np.float32)[::-1]
    arrays = [on_device(x.numpy()) for x in (q, k, v)]
    assert be.owns(arrays[0])
    assert be.asarray(arrays[0]).data_ptr() == q.data_ptr()
    assert_close(be.attention(*arrays, bias=on_device(bias)), exact(q, k, v, bias=bias))
    assert torch.equal(be.concat(arrays[1:], 2), torch.cat([k, v], 2))
    cache = be.create_cache(1, 1, 9, 64, dtype="float16")
    be.update_cache(cache, *arrays[1:])
    assert_close(be.cache_attention(arrays[0], cache), exact(q, k, v, causal=True))


def test_bad_input_is_named(be):
    with pytest.raises(anyattn.OutOfMemoryError):
        be.full((2**25, 2**25), 0)
    with pytest.raises(anyattn.ArgumentTypeError, match="asarray"):
        be.relu(torch.ones(2, device="meta"))
    with pytest.raises(anyattn.ArgumentTypeError, match="complex64"):
        be.relu(torch.ones(2, dtype=torch.complex64))
    with pytest.raises(anyattn.ArgumentError, match="sm_80"):
        anyattn.get_backend("cuda-emulated:7")
    with pytest.raises(anyattn.ArgumentError, match="index"):
        anyattn.get_backend("cuda:first")
    assert be.to_numpy(be.full((), 1e6, "float16")) == np.inf
    assert be.to_numpy(be.asarray(np.ones(2, numpy_dtype("bfloat16")))).tolist() == [1, 1]


def test_the_emulator_refuses_a_stray_address():
    class Stray(Recorder):
        def run_triton(self, kernel, launch, q, k, *rest):
            super().run_triton(kernel, launch, q, k._replace(data=k.data[:, :, :-1]), *rest)

    with pytest.raises(IndexError, match="outside"):
        Stray().be.attention(*qkv(1, 9))


def test_the_emulator_leaves_triton_as_it_found_it(be):
    def state():
        owners = tl, tl.core, tl.math, tl.standard, tl.tensor, tl.block_type, type(tl.max)
        return [dict(vars(owner)) for owner in owners]

    before = state()
    be.attention(*qkv(1, 9), softcap=3)
    for old, new in zip(before, state(), strict=True):
        assert old.keys() == new.keys()
        assert all(old[name] is new[name] for name in old)


def test_selection_imports_no_framework_where_there_is_no_driver():
    seen = script("""
        import ctypes, json, sys, anyattn
        def refuse(name):
            raise OSError(name)
        ctypes.CDLL = refuse
        try:
            anyattn.get_backend("cuda")
        except anyattn.BackendUnavailableError as error:
            print(json.dumps([error.reason, "torch" in sys.modules, "triton" in sys.modules]))
    """)
    assert json.loads(seen) == ["cuda is unusable: there is no NVIDIA driver", False, False]


def test_few_programs_split_their_keys_and_many_do_not():
    h100 = emulator.CARDS["sm_90"]._replace(processors=132)
    assert tuning.splits(h100, programs=8, keys=32_768, rows=16) == tuning.MOST_SPLITS
    assert tuning.splits(h100, programs=8, keys=300, rows=16) == 1
    assert tuning.splits(h100, programs=1024, keys=32_768, rows=16) == 1
    assert tuning.splits(h100, programs=128, keys=32_768, rows=128) == 1
