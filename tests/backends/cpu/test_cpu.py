"""The cpu backend as a part of a process: threads, fork, signals, memory and settings."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
from helpers import cli, python, script

import anyattn
from anyattn.backends.cpu import _simd, extension
from anyattn.backends.cpu.extension import attention as simd_attention
from anyattn.backends.cpu.primitives import NumpyPrimitives
from anyattn.conformance.oracle import Oracle
from anyattn.runtime.outputs import output_allocator

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
PRELUDE = """
        import os, signal, sys, threading, time
        import numpy as np, anyattn
        be = anyattn.get_backend("cpu")
        x = np.random.default_rng(0).standard_normal((1, 4, 300, 32), np.float32)
        # Hours of work, in no memory.
        endless = np.broadcast_to(x[:, :1, :1], (1, 1, 2**40, 32))
"""


def test_many_threads_at_once(cpu):
    inputs = np.random.default_rng(0).standard_normal((8, 1, 4, 200, 32), np.float32)
    expected = [cpu.attention(x, x, x, causal=True) for x in inputs]

    def repeat(x, right):
        return all((cpu.attention(x, x, x, causal=True) == right).all() for _ in range(100))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(repeat, inputs, expected))


@linux
@pytest.mark.parametrize("threads", [1, 3])
def test_thread_count_is_honoured(threads):
    source = """
        before = len(os.listdir("/proc/self/task"))
        be.attention(x, x, x)
        print(len(os.listdir("/proc/self/task")) - before)
    """
    assert int(script(PRELUDE + source, ANYATTN_NUM_THREADS=threads)) == threads - 1


@linux
def test_a_child_forked_in_mid_call_gets_threads_of_its_own():
    source = """
        right = be.attention(x, x, x)
        def churn():
            while True:
                be.attention(x, x, x)
        threading.Thread(target=churn, daemon=True).start()
        for _ in range(20):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                same = (be.attention(x, x, x) == right).all()
                os._exit(0 if same and len(os.listdir("/proc/self/task")) == 3 else 1)
            print(os.waitpid(child, 0)[1])
    """
    assert script(PRELUDE + source, ANYATTN_NUM_THREADS=3).split() == ["0"] * 20


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "call",
    [
        "be.attention(x[:, :1, :1], endless, endless)",
        "be.attention(x[:, :1], endless, endless)",
        pytest.param(
            "be.linear(*(np.broadcast_to(np.ones(2**22, 'f4'), (n, 2**22)) for n in (2**18, 64)))",
            marks=pytest.mark.skipif(sys.platform == "darwin", reason="it goes to Accelerate"),
        ),
    ],
)
def test_ctrl_c_stops_a_call_while_other_threads_run(threads, call):
    """The timer can fire only because the call has released the GIL."""
    source = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.alarm(60)
        right = be.attention(x, x, x)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            {call}
        except KeyboardInterrupt:
            print((be.attention(x, x, x) == right).all(), np.float32(1e-38) / np.float32(8) > 0)
    """
    assert script(PRELUDE + source, ANYATTN_NUM_THREADS=threads).split() == ["True", "True"]


def test_exit_while_a_daemon_thread_is_in_a_call():
    source = """
        args = x[:, :1], endless, endless
        threading.Thread(target=be.attention, args=args, daemon=True).start()
        time.sleep(0.3)
        print("done")
    """
    assert script(PRELUDE + source) == "done\n"


def extra_mebibytes(setup, *args):
    """The rise in peak memory during `attend()`, less what it returns."""
    source = """
        def kibibytes(field):
            return int(open("/proc/self/status").read().partition(field + ":")[2].split()[0])
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")  # Resets the peak.
        before = kibibytes("VmRSS")
        results = attend()
        print((kibibytes("VmHWM") - before) / 1024 - sum(x.nbytes for x in results) / 2**20)
    """
    mebibytes = float(script(PRELUDE + setup + source, *args))
    print(*args, f"{mebibytes:.1f} MiB")
    return mebibytes


@linux
@pytest.mark.parametrize("path", ["simd", "blas", "fallback"])
@pytest.mark.parametrize("work", ["prefill", "cached decode"])
def test_extra_memory_at_32k_tokens(path, work):
    setup = """
        be, rng = be.using(sys.argv[1]), np.random.default_rng(0)
        if sys.argv[2] == "prefill":
            q, k, v = rng.standard_normal((3, 1, 1, 32768, 64), np.float32)
            attend = lambda: [be.attention(q, k, v, causal=True)]
        else:  # A float32 copy of K alone would take 128 MiB.
            cache = be.create_cache(1, 8, 32768, 128, dtype="float16")
            be.update_cache(cache, *[np.ones((1, 8, 32768, 128), np.float16)] * 2)
            attend = lambda: [be.cache_attention(np.ones((1, 32, 1, 128), np.float32), cache)]
    """
    assert extra_mebibytes(setup, path, work) < 64


@linux
@pytest.mark.parametrize("op", ["vjp", "jvp"])
@pytest.mark.parametrize(
    ("path", "dtype", "heads"),
    [("simd", "float32", 1), ("fallback", "float32", 1), ("simd", "float16", 24)],
)
def test_extra_memory_of_derivatives_at_16k_tokens(op, path, dtype, heads):
    """Float32 sums for all 24 heads would take 192 MiB. A window keeps so many quick."""
    setup = """
        op, path, dtype, heads = sys.argv[1:]
        x = np.random.default_rng(0).standard_normal((1, 1, 16384, 64), np.float32).astype(dtype)
        x, options = x.repeat(int(heads), 1), {"window": (None if heads == "1" else 64, 0)}
        out, lse = be.attention(x, x, x, return_lse=True, **options)
        more = (out, lse, x) if op == "vjp" else (x, x, x)
        attend = lambda: getattr(be.using(path), "attention_" + op)(x, x, x, *more, **options)[:3]
    """
    assert extra_mebibytes(setup, op, path, dtype, heads) < 128


@pytest.mark.parametrize(
    ("path", "by"),
    [*product(["simd", "blas"], ["window", "mask", "bias"]), ("fallback", "window")],
)
def test_hidden_tiles_are_never_read(path, by):
    """Their K and V lie in memory that it is a crash to touch. No tile has over 2048 keys."""
    source = """
        import ctypes, mmap
        kv = np.frombuffer(mmap.mmap(-1, 8192 * 256), np.float32).reshape(1, 1, 8192, 64)
        kv[:] = 1
        first_half = ctypes.c_void_p(kv.ctypes.data), ctypes.c_size_t(4096 * 256)
        assert ctypes.CDLL(None).mprotect(*first_half, 0) == 0
        late = np.arange(8192) >= 4096 + 2048
        hide = {"window": (999, 0), "mask": late, "bias": np.where(late, 0, -np.inf)}
        for queries in (1, 200):
            q, (path, by) = np.ones((1, 1, queries, 64), np.float32), sys.argv[1:]
            print(np.allclose(be.using(path).attention(q, kv, kv, **{by: hide[by]}), 1))
    """
    assert script(PRELUDE + source, path, by).split() == ["True", "True"]


@pytest.mark.parametrize("path", ["simd", "blas"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("queries", [3, 51])
def test_hidden_keys_change_no_bit(cpu, path, dtype, queries):
    """Odd keys are seen only by odd queries, and both hold infinities and NaN."""
    be, rng = cpu.using(path), np.random.default_rng(0)
    q, d_out = be.asarray(rng.standard_normal((2, 1, 2, queries, 32)), dtype)
    k, v = be.asarray(rng.standard_normal((2, 1, 1, 151, 32)), dtype)
    mask = (np.arange(queries)[:, None] - np.arange(151)) % 2 == 0

    def results():
        out, lse = be.attention(q, k, v, mask=mask, return_lse=True)
        found = [out, lse]
        if path == "simd":
            found += be.attention_vjp(q, k, v, out, lse, d_out, mask=mask)[:3]
            found += be.attention_jvp(q, k, v, d_out, v, k, mask=mask)
            found.append(be.attention_mass(q, k, mask=mask))
        return found

    clean = results()
    for spoilt in (v, k, d_out, q):
        spoilt[:, :, 1::4, 20], spoilt[:, :, 3::4, 31] = np.inf, np.nan
        found = results()
        assert not np.isfinite(np.float32(found[0][:, :, 1::2, 31])).any()
        for ours, right in zip(found, clean, strict=True):
            assert ours[:, :, ::2].tobytes() == right[:, :, ::2].tobytes()


@pytest.mark.parametrize("path", ["simd", "blas", "fallback"])
def test_unaligned_mapped_and_mixed_inputs(cpu, path, tmp_path):
    data = np.random.default_rng(0).standard_normal((1, 2, 70, 16), np.float32)
    (tmp_path / "k").write_bytes(b"\0" + data.tobytes())
    k = np.memmap(tmp_path / "k", np.float32, "r", offset=1, shape=data.shape)
    lowest = np.where(np.arange(70) < 35, np.finfo(np.float64).min, -np.inf)
    for q in (k, k[:, :, :1]):
        with np.errstate(all="raise"):
            out = cpu.using(path).attention(q, k, k, scale=9)
        np.testing.assert_allclose(out, Oracle().attention(q, k, k, scale=9), atol=2e-4)
        # float64's lowest number is still a number to float32 scores.
        out = cpu.using(path).attention(q, k, k, bias=lowest)
        np.testing.assert_allclose(out[0, :, 0], data[0, :, :35].mean(1), atol=1e-6)


@pytest.mark.parametrize("path", ["simd", "blas", "fallback"])
@pytest.mark.parametrize("queries", [2**38, 2**52])
def test_an_output_that_cant_be_allocated(cpu, path, queries):
    q, k = (
        np.broadcast_to(np.float32(0), (1, 1, queries, 1)),
        np.zeros((1, 1, 1, 2**12), np.float32),
    )
    with pytest.raises(anyattn.OutOfMemoryError):
        cpu.using(path).attention(q, k[..., :1], k)


@pytest.mark.parametrize("queries", [2, 70])
def test_the_output_is_written_where_a_bridge_wants_it(cpu, queries):
    x = np.random.default_rng(0).standard_normal((2, 4, 600, 24), np.float32)
    inputs, options = (x[:, :, :queries], x[:, :2], x[:, 2:]), {"q_lengths": [queries, 1]}
    tokens_first = np.full((2, queries, 4, 24), np.nan, np.float32)
    token = output_allocator.set(lambda shape, dtype: tokens_first.swapaxes(1, 2))
    try:
        out = cpu.attention(*inputs, **options)
    finally:
        output_allocator.reset(token)
    assert out.base is tokens_first and np.array_equal(out, cpu.attention(*inputs, **options))


def test_without_the_extension_blas_serves_and_info_says_so():
    hide = """
        import sys, anyattn.cli
        sys.modules["anyattn.backends.cpu._simd"] = None
        anyattn.cli.main()
    """
    assert "BLAS only" in script(hide, "info")
    stages = json.loads(script(hide, "demo", "cpu", "--json"))
    assert {stage["kernel"] for stage in stages} == {"blas"}


@pytest.mark.parametrize(
    ("stand_in", "words"),
    [
        ("None", "extension is missing"),
        ("Mock(builds=lambda: '', processor_sets=lambda: 'avx2 ')", "avx2 failed to compile"),
        ("Mock(builds=lambda: '', processor_sets=lambda: '')", "neither AVX2 nor NEON"),
    ],
)
def test_the_first_use_without_simd_warns_once(stand_in, words):
    source = f"""
import sys, numpy as np, anyattn
from unittest.mock import Mock
sys.modules["anyattn.backends.cpu._simd"] = {stand_in}
for _ in range(2):
    anyattn.get_backend("cpu").attention(*np.ones((3, 1, 1, 4, 8), np.float32))
"""
    warned = python("-W", "always::RuntimeWarning", "-c", source).stderr
    assert warned.count("BLAS only") == 1 and words in warned


@pytest.mark.parametrize(
    "setting",
    [{"ANYATTN_NUM_THREADS": x} for x in ("0", "two", "9999")] + [{"ANYATTN_SIMD": "mmx"}],
)
def test_a_bad_setting_is_named(setting):
    assert next(iter(setting)) in cli("demo", "cpu", status=1, **setting).stderr


def test_openmps_thread_count_is_the_default():
    source = "import anyattn; print(anyattn.get_backend('cpu').details['threads'])"
    assert script(source, OMP_NUM_THREADS="5,2", ANYATTN_NUM_THREADS="") == "5\n"
    assert script(source, OMP_NUM_THREADS=" 3 ", ANYATTN_NUM_THREADS="") == "3\n"
    assert script(source, OMP_NUM_THREADS=5, ANYATTN_NUM_THREADS=3) == "3\n"


def with_threads(threads):
    kernels = extension.kernels(extension.Simd(_simd, 0, threads))
    return anyattn.GenericBackend(NumpyPrimitives(), name="some", kernels=kernels).as_strict()


def backward_with(threads, dtype="float32"):
    q, k, v = np.random.default_rng(0).standard_normal((3, 3, 2, 700, 16)).astype(dtype)
    be = with_threads(threads)
    inputs, options = (q, k[:, :1], v[:, :1]), {"window": (300, 9), "q_lengths": [700, 0, 333]}
    out, lse = be.attention(*inputs, return_lse=True, **options)
    return np.concatenate(
        [x.ravel() for x in be.attention_vjp(*inputs, out, lse, q, **options)[:3]]
    )


def test_the_backward_repeats_bit_for_bit_though_threads_share_dk_and_dv():
    first = backward_with(7)
    assert all(np.array_equal(first, backward_with(7)) for _ in range(5))
    np.testing.assert_allclose(first, backward_with(1), atol=2e-5)


def test_half_precision_gradients_are_summed_some_heads_at_a_time(monkeypatch):
    whole = backward_with(1, "float16")
    monkeypatch.setattr(simd_attention, "_SUM_ELEMENTS", 2 * 700 * 32)
    assert np.array_equal(whole, backward_with(1, "float16"))


def test_the_mass_repeats_bit_for_bit_though_threads_share_it():
    q, k = np.random.default_rng(0).standard_normal((2, 1, 2, 1200, 16), np.float32)
    inputs, options = (q, k[:, :1]), {"window": (300, 9), "cu_seqlens_q": [0, 900, 901, 1200]}
    first, *others = (with_threads(7).attention_mass(*inputs, **options) for _ in range(6))
    assert all(np.array_equal(first, other) for other in others)
    np.testing.assert_allclose(first, Oracle().attention_mass(*inputs, **options), 1e-5)


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("heads", [3, 37])
def test_decode_over_tokens_whose_heads_lie_together(threads, heads):
    """A task then has several heads, and maybe only some of the keys."""
    rng = np.random.default_rng(0)
    q = rng.standard_normal((3, 2 * heads, 1, 16), np.float32)
    k, v = rng.standard_normal((2, 300, 7, heads, 16), np.float32).swapaxes(2, 3)
    options = {
        "block_table": rng.integers(300, size=(3, 300)),
        "kv_lengths": [2100, 5, 600],
        "alibi_slopes": rng.random(2 * heads, np.float32) / 100,
        "mask": rng.random((3, 2 * heads, 1, 2100)) < 0.7,
        "return_lse": True,
    }
    found = with_threads(threads).attention(q, k, v, **options)
    for ours, right in zip(found, Oracle().attention(q, k, v, **options), strict=True):
        np.testing.assert_allclose(ours, right, atol=1e-5)


@linux
@pytest.mark.parametrize("work", ["packed", "block table", "mass"])
def test_extra_memory_of_serving(work):
    """Padding, gathering the pages or keeping the weights would each take 256 MiB or more."""
    setup = """
        be, x = be.using("simd"), np.ones((1, 1, 8192, 64), np.float32)
        bounds, pages = [0, *range(4096, 8193, 16)], x.reshape(512, 1, 16, 64)
        table = {"block_table": np.tile(np.arange(512), (128, 1)), "kv_lengths": [8192] * 128}
        attend = {
            "packed": lambda: [be.attention(x, x, x, cu_seqlens_q=bounds, causal=True)],
            "block table": lambda: [be.attention(pages[:128, :, :1], pages, pages, **table)],
            "mass": lambda: [be.attention_mass(x, x, causal=True)],
        }[sys.argv[1]]
    """
    assert extra_mebibytes(setup, work) < 8


def frames_of(op):
    """The Python functions that a warm call of `op` enters, beside `op` itself."""
    names = []
    op()
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    op()
    sys.setprofile(None)
    return names[1:]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_warm_op_takes_at_most_six_python_frames(cpu, dtype):
    x, weight = cpu.full((1, 4, 8, 64), 1, dtype), cpu.full((64, 64), 1, dtype)
    row, other = weight[0], "float16" if dtype == "float32" else "float32"
    ops = {
        "attention": lambda: cpu.attention(x, x, x, causal=True),
        "linear": lambda: cpu.linear(x, weight, row),
        "rms_norm": lambda: cpu.rms_norm(x, row),
        "softmax": lambda: cpu.softmax(x),
        "silu": lambda: cpu.silu(x),
        "exp": lambda: cpu.exp(x),
        "add": lambda: cpu.add(x, x),
        "cast": lambda: cpu.cast(x, other),
        "slice": lambda: cpu.slice(x, 1, 2),
        "merge_heads": lambda: cpu.merge_heads(x),
    }
    frames = {name: frames_of(op) for name, op in ops.items()}
    frames["linear"].remove("_declines_strided_weight")  # Strides are in no signature.
    assert not {name: found for name, found in frames.items() if len(found) > 6}


@pytest.mark.parametrize("threads", [1, 7])
@pytest.mark.parametrize(("group", "listed"), [(3, 1500), (3, 2), (30, 1500), (200, 300)])
def test_listed_keys_of_a_latent_in_any_tasks(threads, group, listed):
    """Long lists are split between tasks, and so are large groups. The shortest are sorted."""
    rng, be, oracle = np.random.default_rng(0), with_threads(threads), Oracle()
    q, k = rng.standard_normal((1, group, 2, 72), np.float32), rng.standard_normal((1, 1, 3000, 72))
    inputs = q, (k := np.float32(k)), k[..., :60]
    shared = {"window": (2900, 0), "alibi_slopes": rng.random(group, np.float32) / 999}
    options = shared | {"key_indices": rng.integers(-9, 3009, (2, listed))}
    out, lse = oracle.attention(*inputs, return_lse=True, **options)
    backward = *inputs, np.float32(out), np.float32(lse), q[..., :60]
    last = q[:, :, 1:], *inputs[1:]
    pairs = [
        (be.attention(*inputs, **options), out),
        (be.attention(*last, **shared), oracle.attention(*last, **shared)),
        (be.attention_mass(q, k, **options), oracle.attention_mass(q, k, **options)),
        *zip(*(b.attention_vjp(*backward, **options)[:3] for b in (be, oracle)), strict=True),
    ]
    for ours, right in pairs:
        np.testing.assert_allclose(ours, right, atol=1e-5 * np.abs(right).max())


@pytest.mark.parametrize("group", [2, 20])
def test_listed_keys_get_their_own_centers(cpu, group):
    rng = np.random.default_rng(0)
    k, v = rng.standard_normal((2, 1, 1, 900, 32), np.float32)
    k[..., 0] += np.linspace(50, 300, 900)
    cache = cpu.create_cache(1, 1, 900, 32, codec="int8")
    cpu.update_cache(cache, k, v)
    q, listed = rng.standard_normal((1, group, 3, 32), np.float32), rng.integers(900, size=(3, 200))
    q[..., 0] /= 50
    seen = []
    spy = anyattn.Kernel(
        name="spy",
        op="cache_attention",
        run=print,
        features=simd_attention._FEATURES,
        check=lambda call: seen.append(call.key_centers) or "only looks",
    )
    found = cpu.using("simd").with_kernels(spy).cache_attention(q, cache, key_indices=listed)
    assert len(seen[0].first_keys) > 3
    right = Oracle().attention(q, *cpu.get_cache(cache), causal=True, key_indices=listed)
    np.testing.assert_allclose(found, right, atol=1e-4)  # Decode on int8 has factors of 16 bits.
