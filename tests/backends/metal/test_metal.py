"""The backend as MLX's users meet it: on a Mac's GPU if there is one, and otherwise emulated."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import mlx.core as mx
import numpy as np
import pytest
from helpers import load, script

import anyattn
from anyattn.backends import metal
from anyattn.benches.gpu.metal import SUITES
from anyattn.benches.suites import Bench
from anyattn.benches.workloads import Workload
from anyattn.conformance.oracle import Oracle
from anyattn.fallback.defaults import host_memory

NAME = "metal" if mx.metal.is_available() else "metal-emulated"


@pytest.fixture(scope="module")
def be():
    return anyattn.get_backend(NAME)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [mx.array(rng.standard_normal(shape, np.float32)) for shape in shapes]


def assert_close(got, wanted):
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(np.array(a), np.array(b), atol=2e-5, rtol=1e-4)


def on_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.mark.skipif(sys.platform == "darwin", reason="is about other systems")
def test_elsewhere_metal_is_refused_without_importing_mlx():
    source = """
        import sys, anyattn
        try:
            anyattn.get_backend("metal")
        except anyattn.BackendUnavailableError as error:
            print(error, "mlx" in sys.modules)
    """
    assert script(source).endswith("Apple silicon, and an arm64 Python False\n")


def test_a_missing_compiler_and_a_wrong_device_are_named(monkeypatch):
    with pytest.raises(anyattn.ArgumentError, match="device is '1'"):
        metal.create_emulated("1")
    monkeypatch.setenv("CXX", "no-compiler")
    with pytest.raises(anyattn.BackendUnavailableError, match="no-compiler"):
        metal.create_emulated()


@pytest.mark.parametrize(
    ("architecture", "tf32", "has_tf32"),
    [("applegpu_g14s", 1, False), ("applegpu_g17g", 1, True), ("applegpu_g17g", 0, False)],
)
def test_creation_on_a_mock_mac(monkeypatch, architecture, tf32, has_tf32):
    info = {"device_name": "Apple M", "architecture": architecture, "max_buffer_length": 999}
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "device_info", lambda device: info)
    with mx.config.scoped_update(MLX_ENABLE_TF32=tf32):
        be = metal.create()
    assert (be.name, be.device, be.emulated) == ("metal", "Apple M", False)
    assert be.kernels("attention") == ("sdpa", "msl-decode", "msl-prefill")
    assert ("matmul" in be.details) == has_tf32
    with pytest.raises(anyattn.OutOfMemoryError, match="999 bytes"):
        be.full((250,), 0)


def test_what_can_never_fit_is_refused_at_once(be):
    column, wide = mx.zeros((2**20, 1)), mx.broadcast_to(mx.zeros(1), (2**20, 8, 2**20, 8))
    for work in (
        lambda: be.full((2**20, 2**20), 1),
        lambda: be.add(column, column.T),
        lambda: be.linear(column, column),
        lambda: be.attention(wide, wide[:, :, :1], wide[:, :, :1]),
    ):
        with pytest.raises(anyattn.OutOfMemoryError):
            work()
    with pytest.raises(anyattn.ArgumentError, match=r"2\*\*31"):
        be.expand(mx.zeros(1), (2**31,))


def test_float64_must_be_converted(be):
    x = mx.array(np.ones((1, 1, 2, 4)), mx.float64)
    with pytest.raises(anyattn.ArgumentTypeError, match="asarray"):
        be.attention(x, x, x)
    assert be.asarray(x, "float32").dtype == mx.float32


def test_ops_are_lazy(be):
    def layer(x, weight):
        x = be.rope(be.split_heads(be.rms_norm(be.linear(x, weight)), 2), range(3))
        return be.embedding([1], be.gelu(be.reshape(x, (6, 4))))

    inputs = normal((1, 3, 8), (8, 8))
    graph = []
    mx.export_function(graph.append, layer, *inputs)  # It fails if anything asks for a value.
    assert [shape for x in graph if x["type"] == "outputs" for _, shape, _ in x["outputs"]] == [
        (1, 4)
    ]


def test_mlxs_own_views_work_like_packed_arrays(be):
    q, k, bias = normal((1, 4, 3, 24), (1, 2, 70, 24), (70, 3))
    q, k, bias = q[:, ::-1, :, ::-2], k[:, :, ::-1, 1::2], bias.T[::-1]
    wanted = Oracle().attention(*map(np.array, (q, k, k)), bias=np.array(bias))
    for kernel in ("msl-decode", "msl-prefill"):
        assert_close([be.using(kernel).attention(q, k, k, bias=bias)], [wanted])


def test_biases_in_other_dtypes_than_qs(be):
    q, k, bias, mask = normal((1, 2, 3, 8), (1, 1, 5, 8), (2, 1, 5), (3, 5))
    bias, mask = bias.astype(mx.float16), mask.astype(mx.bfloat16)
    hosts = [be.to_numpy(x) for x in (q, k, bias, mask)]
    wanted = Oracle().attention(hosts[0], hosts[1], hosts[1], bias=hosts[2], mask=hosts[3])
    assert_close([be.attention(q, k, k, bias=bias, mask=mask)], [wanted])


@pytest.mark.parametrize("codec", [None, "int8"])
def test_an_append_neither_copies_the_pool_nor_grows_a_graph(be, codec):
    cache = be.create_cache(1, 4, 10_000, 64)
    if codec:
        be.quantize_cache_int8(cache)
    prompt, token = normal((1, 4, 4100, 64), (1, 4, 1, 64))
    for tokens in (prompt, prompt[:, :, :61]):  # The second makes the pool grow by half.
        be.update_cache(cache, tokens, tokens)
    be.synchronize(be.cache_attention(token, cache))
    mx.synchronize()
    mx.reset_peak_memory()
    held, unread = mx.get_active_memory(), []
    for _ in range(10):  # Nothing here asks for a value.
        be.update_cache(be.clone_cache(cache), token, token)
        for _ in range(4):
            be.update_cache(cache, token, token)
        unread.append(be.using("fallback").cache_attention(token, cache, window=(9, 0)))
    # A lazy array would raise on another thread.
    on_another_thread(lambda: be.synchronize(be.cache_attention(token, cache)))
    mx.eval(unread)
    assert mx.get_peak_memory() - held < cache.reserved_bytes / 4


def test_a_cache_can_go_to_another_thread_after_any_op(be, tmp_path):
    (x,), path = normal((1, 1, 300, 8)), tmp_path / "cache"
    cache = be.create_cache(1, 1, 999, 8)
    for step in (
        lambda: None,
        lambda: be.update_cache(cache, x, x),
        lambda: be.truncate_cache(cache, 40),  # This compacts the pool.
        lambda: be.evict_cache(cache, np.arange(40.0)[None], 20),
        lambda: be.quantize_cache_fp8(cache),
        lambda: be.clear_cache(cache),
    ):
        step()
        keys = on_another_thread(lambda: be.to_numpy(be.get_cache(cache)[0]))
        assert keys.shape == (1, 1, be.cache_length(cache), 8)
        be.save_cache(cache, path)
        loaded = on_another_thread(lambda: be.load_cache(path))
        np.testing.assert_array_equal(be.to_numpy(be.get_cache(loaded)[0]), keys)


def test_generate_gives_the_same_first_tokens_as_cpu(be, cpu, caplog):
    generate = load("examples/generate.py")
    folder = generate.model_folder(generate.DEFAULT_MODEL)
    tokenizer = generate.Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = tokenizer.encode("The capital city of the country of France is").ids
    wanted = list(islice(generate.Llama(cpu, folder).generate(prompt), 4))
    with caplog.at_level(logging.DEBUG, "anyattn"):
        assert list(islice(generate.Llama(be, folder).generate(prompt), 4)) == wanted
    own = [text for text in caplog.messages if not text.startswith("self-check")]
    ran = {text.split()[-1] for text in own if "attention" in text}
    assert ran == {"msl-prefill", "msl-decode"}


@pytest.mark.parametrize("suite", SUITES)
def test_the_benchmarks_check_their_contenders_and_run(be, suite):
    queries = 48 if suite in ("prefill", "backward", "window", "alibi", "softcap") else 1
    work = Workload("tiny", 4, 2, 16, queries, 48, causal=queries > 1)
    if suite == "latent":
        work = work._replace(kv_heads=1)
    if suite == "step":  # Its rig is made for these heads.
        work = SUITES[suite].workloads[0]._replace(keys=48)
    measured = SUITES[suite].measure(Bench(be, 1, 1), work)
    assert min(measured.seconds.values()) > 0


def test_real_sizes_are_not_benchmarked_under_emulation():
    suite, bench = SUITES["alibi"], Bench(anyattn.get_backend("metal-emulated"), 1, 1)
    with pytest.raises(anyattn.ArgumentError, match="on a Mac"):
        suite.measure(bench, suite.workloads[0])


def test_an_axis_of_one_may_be_reversed(be):
    x = np.arange(4, dtype=np.float32)[None]
    assert (be.to_numpy(be.asarray(x[::-1])) == x).all()


TRANSFORMS = {
    "compile": mx.compile,
    "grad": mx.grad,
    "vmap": lambda f: lambda x: mx.vmap(f)(x[None]),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("codec", [None, "int8"])
def test_inside_a_transform_a_cache_raises_and_stays_as_it_was(be, transform, codec):
    held, x = normal((1, 1, 5, 8), (1, 1, 2, 8))
    cache = be.create_cache(1, 1, 999, 8, codec=codec)
    be.update_cache(cache, held, held)
    clone, before = be.clone_cache(cache), be.get_cache(cache)

    def expect_refusal(op):
        with pytest.raises(ValueError, match="transform"):
            TRANSFORMS[transform](lambda x: (op(x), x.sum())[1])(x)

    for op in (
        lambda x: be.update_cache(cache, x, x),
        lambda x: be.update_cache(cache, held, held),  # It would happen only in the first call.
        lambda x: be.cache_step(cache, 2),
        lambda x: be.using("fallback").cache_attention(x, cache),
        lambda x: be.get_cache(cache),
        lambda x: be.truncate_cache(cache, 1),
        lambda x: be.evict_cache(cache, np.arange(5.0)[None], 4),
    ):
        expect_refusal(op)
    with pytest.raises(anyattn.ArgumentError, match="without layer 0"):  # noqa: SIM117
        with be.cache_step(cache, 2) as step:
            expect_refusal(lambda x: step.attention(x, x, x))
    for each in (cache, clone):
        assert all(map(mx.array_equal, be.get_cache(each), before))
    be.update_cache(cache, x, x)
    assert be.cache_length(cache) == 7


def test_a_cache_works_while_compiling_is_off(be):
    mx.disable_compile()
    try:
        assert be.cache_length(be.create_cache(1, 1, 9, 8)) == 0
    finally:
        mx.enable_compile()


def test_a_replay_starts_all_its_layers_at_once_even_if_it_fails(be, monkeypatch):
    def model(step, x, token):
        for layer in range(3):
            x = step.attention(x, x, x, layer=layer)
        return x, be.embedding(token, be.reshape(x, (1, 8)))

    def run(function, cache, token=0):
        with be.cache_step(cache, 1) as step:
            return function(step, x, np.array([token]))[0]

    (x,), starts, async_eval = normal((1, 1, 1, 8)), [], mx.async_eval
    caches, compiled = [be.create_cache(1, 1, 99, 8, num_layers=3) for _ in "ab"], be.compile(model)
    for _ in range(2):
        assert mx.array_equal(run(compiled, caches[0]), run(model, caches[1]))
    monkeypatch.setattr(mx, "async_eval", lambda *x: (starts.append(x), async_eval(*x)))
    out = run(compiled, caches[0])
    assert len(starts) == 1
    with pytest.raises(anyattn.OutOfRangeError):
        run(compiled, caches[0], token=5)
    # A plane that was left lazy would raise on another thread.
    held = on_another_thread(lambda: be.to_numpy(be.get_cache(caches[0], layer=2)[0]))
    assert mx.array_equal(out, run(model, caches[1]))
    np.testing.assert_array_equal(held, be.get_cache(caches[1], layer=2)[0])
    with pytest.raises(anyattn.ArgumentError, match="transform"):  # noqa: SIM117
        with be.cache_step(caches[0], 1) as step:
            mx.compile(lambda x: compiled(step, x, np.array([0]))[0])(x)
    assert be.get_cache(caches[0])[0].shape[2] == 3


def test_a_pool_beyond_the_machines_memory_is_refused(be):
    with pytest.raises(anyattn.OutOfMemoryError):
        be.create_cache(1, 64, 9, 128, num_layers=4096, max_bytes=10 * host_memory())
