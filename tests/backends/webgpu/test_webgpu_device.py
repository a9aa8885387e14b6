"""The webgpu backend at a device's limits, and its batching, memory and errors."""

import copy
import gc
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from devices import private_backend, webgpu

import anyattn
from anyattn.conformance import cases, check
from anyattn.conformance.case import Case, call
from anyattn.conformance.inputs import Mask, NearCodes, Normal, Uniform

BINDING = 2**16


@pytest.fixture(scope="module")
def be():
    return webgpu()


@pytest.fixture(scope="module")
def cramped():
    """Bindings of 64 KiB, little work a dispatch, a GPU's many splits, and no subgroups."""
    be, device = private_backend(subgroups=False, max_storage_buffer_binding_size=BINDING)
    device.limits = device.limits._replace(work=2**24, workgroups=1024)
    return be


@pytest.mark.parametrize("label", ["past-the-grid", "past-a-binding", "batch-65536", "100000-keys"])
def test_the_full_tiers_limits(be, label):
    (case,) = (case for case in cases(full=True) if case.label == label)
    check(be, case.but(dtypes=("float32",)))


def long_cache(codec=None):
    def program(s):
        cache = s.be.create_cache(2, 2, 3000, 32, dtype=s.dtype)
        if codec:
            getattr(s.be, f"quantize_cache_{codec}")(cache)
        for tokens in (900, 300):  # So that the rows' pages alternate.
            k, v = (s(NearCodes((2, 2, tokens, 32), codec or "int8")) for _ in "kv")
            s.be.update_cache(cache, k, v, lengths=[tokens, tokens - 70])
        return s.be.cache_attention(s.normal(2, 4, 3, 32), cache), s.be.get_cache(cache)

    return Case("cache_attention", f"cache-{codec}", program)


WIDE, COLUMNS = Normal((301, 257)), Normal((301, 257), layout="transposed")
VECTOR, IMAGES = Normal((257,)), Normal((5, 8, 30, 31))
CHANNELS = Uniform((8,), 0.5, 2)
PAST_A_BINDING = [
    call("add", "strided", WIDE, COLUMNS),
    call("add", "rank-7", Normal((2, 3, 2, 3, 2, 3, 99), layout="transposed"), Normal((2, 1, 99))),
    call("concat", "odd", [WIDE, COLUMNS, Normal((301, 1))], 1),
    call("take", "rows", WIDE, np.arange(900) * 7 % 301, 0),
    call("take", "columns", COLUMNS, [256, 0, 100], 1),
    call("arange", "long", 40_001).but(dtypes=("int32",)),
    call("sum", "columns", WIDE, 0),
    call("max", "long", Normal((100_003,))),
    call("matmul", "tiled", WIDE, Normal((257, 300))),
    call("matmul", "thin", Normal((2, 301)), WIDE),
    call("matmul", "deep", Normal((5, 40_001)), Normal((40_001, 6))),
    call("linear", "bias", Normal((70, 257)), COLUMNS, Normal((301,))),
    call("linear", "one-output", WIDE, Normal((1, 257)), Normal((1,))),
    call("softmax", "columns", WIDE, 0),
    call("softmax_scaled_masked", "mask", COLUMNS, 0.5, Mask((301, 257), layout="transposed")),
    call("layer_norm", "strided", COLUMNS, VECTOR, VECTOR),
    call("batch_norm", "training", IMAGES, CHANNELS, CHANNELS, training=True, return_stats=True),
    call("conv2d", "tiled", IMAGES, Normal((24, 8, 3, 3)), Normal((24,)), padding=1),
    call("conv2d", "depthwise", IMAGES, Normal((8, 1, 3, 3)), groups=8),
    call("max_pool2d", "images", IMAGES, 3, 1),
    call(
        "rope", "long", Normal((2, 3, 700, 16)), np.arange(-1400, 0).reshape(2, 700), rotary_dim=12
    ),
    call(
        "attention",
        "everything",
        Normal((2, 4, 70, 32)),
        Normal((2, 2, 1100, 32)),
        Normal((2, 2, 1100, 32), layout="swapped"),
        causal=True,
        window=(900, 0),
        bias=Normal((4, 70, 1100)),
        mask=Mask((2, 1, 70, 1100)),
        alibi_slopes=Uniform((4,), 0, 0.01),
        sinks=Normal((4,)),
        q_lengths=[70, 31],
        kv_lengths=[1000, 1100],
        return_lse=True,
    ),
    long_cache(),
    long_cache("int8"),
]


@pytest.mark.parametrize("case", PAST_A_BINDING, ids=lambda case: f"{case.op}-{case.label}")
def test_work_is_split_to_fit_small_bindings(cramped, case):
    is_bytewise = case.op in ("add", "concat", "take")
    dtypes = ("float32", "float16") if is_bytewise else case.dtypes[:1]
    check(cramped, case.but(dtypes=dtypes))


def centered_cache(be, batch, dim):
    """Every sequence and head has its own shared part, which changes with each run of keys."""
    rng, cache = np.random.default_rng(0), be.create_cache(batch, 2, 999, dim, codec="int8")
    for count in (3, 130, 70):
        k, v = rng.standard_normal((2, batch, 2, count, dim), np.float32)
        k[..., -1] += rng.uniform(100, 300, (batch, 2, 1))
        be.update_cache(cache, be.asarray(k), be.asarray(v))
    return cache


@pytest.mark.parametrize(("dim", "queries"), [(30, 2), (64, 150)])
def test_key_centers_follow_their_sequence_and_head_into_each_piece(cramped, cpu, dim, queries):
    cache = centered_cache(cramped, 3, dim)
    q = np.random.default_rng(1).standard_normal((3, 4, queries, dim), np.float32) / 10
    out = cramped.as_strict().cache_attention(cramped.asarray(q), cache)
    wanted = cpu.attention(q, *map(cramped.to_numpy, cramped.get_cache(cache)), causal=True)
    np.testing.assert_allclose(cramped.to_numpy(out), wanted, atol=2e-5)


def test_a_row_past_a_binding_falls_back(cramped):
    x = cramped.full((BINDING,), 3)
    assert "rows of up to" in cramped.explain("softmax", x).declined["fused"]
    assert (cramped.to_numpy(cramped.softmax(x)) == 1 / BINDING).all()


def test_no_dispatch_or_submission_exceeds_its_work(monkeypatch):
    be, device = private_backend()
    runs = []
    q, image, matrix = (
        be.expand(be.full((), 1), x) for x in [(1, 8, 30_000, 64), (64, 64, 99, 99), (4096, 4096)]
    )
    weight = be.slice(be.slice(image, 2, 0, 3), 3, 0, 3)
    device.has_teams = True
    with monkeypatch.context() as patch:
        patch.setattr(device, "run", lambda program, operands: runs.append(program))
        be.attention(q, q, q), be.conv2d(image, weight), be.matmul(matrix, matrix)
    works = [[stage.work for stage in program] for program in runs]
    assert len(works) == 3 and all(max(x) <= device.limits.work < sum(x) for x in works)

    device.limits = device.limits._replace(work=10 * 1000 * 32)
    x = be.full((1000,), 0)
    be.synchronize(be.add(x, 1))
    before = device.submissions
    for _ in range(100):
        x = be.add(x, 1)
    assert (be.to_numpy(x) == 100).all() and device.submissions == before + 10


def test_ops_share_one_submission_and_reuse_their_bind_groups():
    be, device = private_backend()
    x = be.arange(5)

    def chain():
        y = x
        for _ in range(200):
            y = be.add(y, x)
        return be.to_numpy(y).tolist()

    chain(), chain()
    submissions, groups = device.submissions, len(device._bind_groups)
    assert chain() == [0, 201, 402, 603, 804]
    assert (device.submissions, len(device._bind_groups)) == (submissions + 1, groups)
    assert groups < 10


def test_a_replay_is_one_submission_with_eagers_bits():
    """The second request crosses a page boundary on the way."""
    (be, device), rng = private_backend(), np.random.default_rng(0)
    weight, x = (be.asarray(rng.standard_normal(shape, np.float32)) for shape in [(8, 8), (2, 8)])

    def model(x, step):
        for layer in range(3):
            q = be.rope(be.reshape(be.linear(be.rms_norm(x), weight), (1, 1, 2, 8)), step.positions)
            x = be.add(x, be.reshape(step.attention(q, q, q, layer=layer), (2, 8)))
        return x

    def decoded(forward):
        cache, outputs = be.create_cache(2, 1, 99, 8, num_layers=3), []
        with be.cache_step(cache, [5, 62]) as step:
            for layer in range(3):
                step.attention(*[be.full((1, 1, 67, 8), 0.5)] * 3, layer=layer)
        be.synchronize(x)
        for _ in range(4):
            with be.cache_step(cache, 1) as step:
                before = device.submissions
                outputs.append((be.to_numpy(forward(x, step)), device.submissions - before))
        return [(out.tobytes(), submissions) for out, submissions in outputs]

    replayed = decoded(be.compile(model))
    assert replayed == decoded(model) and {submissions for _, submissions in replayed} == {1}


def test_a_bound_kernel_takes_arrays_of_any_layout(cramped, cpu):
    """The transposed array's rows lie past one binding, so it is copied on every call."""
    host = np.random.default_rng(0).standard_normal((1, 1, 32, 700), np.float32)
    wide, q = cramped.asarray(host), cramped.full((1, 1, 1, 32), 0.1)
    packed, strided = cramped.asarray(host.mT), cramped.transpose(wide, 2, 3)
    wanted = cpu.attention(cramped.to_numpy(q), host.mT, host.mT)
    for k in (packed, strided, packed, strided):
        out = cramped.as_strict().attention(q, k, k)
        np.testing.assert_allclose(cramped.to_numpy(out), wanted, atol=1e-6)


def test_a_cache_may_not_be_promised_more_than_a_software_adapters_memory(be):
    if be.emulated:
        with pytest.raises(anyattn.OutOfMemoryError, match="but the device has"):
            be.create_cache(1, 1, 64, 8, num_layers=4096, max_bytes=4096 * 2**27)


def test_an_upload_leaves_waiting_dispatches_their_inputs(be):
    sums = [be.add(be.asarray(np.float32([n])), 0.5) for n in range(50)]
    assert be.to_numpy(be.concat(sums)).tolist() == [n + 0.5 for n in range(50)]


def test_an_upload_is_a_snapshot(be):
    host = np.ones(4, np.float32)
    x = be.asarray(host)
    host[:] = 2
    be.to_numpy(x)[:] = 3
    assert be.to_numpy(x).tolist() == [1] * 4


def test_one_array_bound_many_times(be):
    x = be.full((1, 1, 8, 8), 2)
    assert (be.to_numpy(be.attention(x, x, x, bias=x, mask=x)) == 2).all()
    assert (be.to_numpy(be.matmul(x, be.mul(x, x))) == 64).all()


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "bfloat16"])
def test_sizes_and_offsets_that_are_no_whole_words(be, dtype):
    host = (np.arange(11) % 3).astype(dtype)
    x = be.asarray(host)
    for start, stop in [(0, 1), (1, 2), (1, 8), (2, 7), (3, 11)]:
        part, wanted = be.slice(x, 0, start, stop), host[start:stop]
        assert be.to_numpy(part).tobytes() == wanted.tobytes()
        assert (
            be.to_numpy(be.concat([part, x, part])).tobytes()
            == np.r_[wanted, host, wanted].tobytes()
        )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_half_and_every_tie_converts_exactly(be, dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        ties = (wide[:-1] / 2 + wide[1:] / 2).view(np.uint32)
        near = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
        for x, target in ((halves, np.float32), (near, dtype)):
            got = be.to_numpy(be.cast(be.asarray(x), target))
            np.testing.assert_array_equal(
                got.astype(np.float32), x.astype(target).astype(np.float32)
            )


def test_angles_of_any_size_are_accurate(be):
    x = np.float32([np.pi, -1e9, 3e38, *np.geomspace(1e-30, 1e38, 500)])
    np.testing.assert_allclose(be.to_numpy(be.sin(be.asarray(x))), np.sin(np.float64(x)), rtol=4e-7)
    positions, frequency = np.array([2**31 - 1, -(2**31)]), np.float32([0.3])
    y = be.rope(be.asarray([[[[1.0, 0.0]] * 2]]), positions, inv_freq=be.asarray(frequency))
    angles = positions * np.float64(frequency)
    np.testing.assert_allclose(be.to_numpy(y)[0, 0].T, [np.cos(angles), np.sin(angles)], atol=1e-6)


def test_alibi_at_an_offset_past_32_bits(be):
    inputs = Normal((1, 2, 3, 8)), Normal((1, 1, 9, 8)), Normal((1, 1, 9, 8))
    slopes = Uniform((2,), 0, 1e-12, dtype="float32")
    case = call("attention", "far", *inputs, alibi_slopes=slopes, q_offset=2**40, return_lse=True)
    check(be, case.but(dtypes=("float32",)))


def test_threads_share_a_device(be):
    def work(n):
        x = be.asarray(np.full(100 + n, n, np.float32))
        for _ in range(30):
            x = be.add(x, be.asarray(np.float32(1)))
        return be.to_numpy(be.sum(x)).item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(24))) == [(100 + n) * (n + 30) for n in range(24)]


def test_batched_attention_from_threads_keeps_each_calls_scratch_and_table(be):
    """Lengths repeat, so calls meet a cached table, and only some have ALiBi or lse to add."""
    cpu, rng = anyattn.get_backend("cpu"), np.random.default_rng(0)
    calls = []
    for n in range(24):
        lengths = (1, 40)[n % 2], 300, 300
        arrays = {
            name: rng.standard_normal((1, 2, length, 64), np.float32)
            for name, length in zip("qkv", lengths, strict=True)
        }
        calls.append(arrays | ({} if n % 3 else {"alibi_slopes": np.float32([0.1, 0.01])}))

    def attend(on, n):
        arrays = {name: on.asarray(x) for name, x in calls[n].items()}
        result = on.attention(**arrays, causal=True, return_lse=n % 4 < 2)
        return result if n % 4 < 2 else (result,)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: attend(be, n), range(24)))
    for n, result in enumerate(results):
        for found, wanted in zip(result, attend(cpu, n), strict=True):
            np.testing.assert_allclose(be.to_numpy(found), wanted, atol=1e-5)


def test_an_array_that_dies_in_a_cycle_leaves_its_buffer_usable():
    be, _ = private_backend()
    cycle = [be.asarray(np.zeros(3000, np.int32))]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert be.to_numpy(be.arange(3000))[-1] == 2999


def test_spare_memory_is_given_back(monkeypatch):
    be, device = private_backend()
    monkeypatch.setattr("anyattn.backends.webgpu.device.device.SPARE_BYTES", 2**20)
    kept = be.full((9,), 7)
    for size in range(2**18, 2**20, 2**16):
        be.full((size,), 1)
    assert be.to_numpy(kept).tolist() == [7] * 9
    assert sum(x.size for x in device._pool.buffers) < 2**20 + 2**15
    assert {key for group in device._bind_groups for key in group[1:]} <= device._pool.buffers


def test_an_array_past_one_buffer_is_refused_and_nothing_is_lost():
    be, _ = private_backend(max_buffer_size=2**21)
    x, cache = be.full((1, 1, 3000, 128), 1), be.create_cache(1, 1, 9999, 128)
    be.update_cache(cache, x, x)
    giant = be.expand(be.full((), 1), (2**25, 2**25))
    for refused in (
        lambda: be.update_cache(cache, x, x),
        lambda: be.asarray(np.broadcast_to(np.float32(1), (2**20, 2**20))),
        lambda: be.add(giant, giant),
    ):
        with pytest.raises(anyattn.OutOfMemoryError, match="at most 2097152"):
            refused()
    assert be.cache_length(cache) == 3000 and (be.to_numpy(be.get_cache(cache)[0]) == 1).all()


def test_running_out_of_memory_frees_the_pool_and_then_says_so(monkeypatch):
    import wgpu

    be, device = private_backend()
    create = device.gpu.create_buffer

    def scarce(*, size, usage):
        if size + sum(x.size for x in device._pool.buffers) > 3 * 2**20:
            raise wgpu.GPUValidationError("In wgpuDeviceCreateBuffer\n    Not enough memory left.")
        return create(size=size, usage=usage)

    be.synchronize(be.full((2**19,), 1))
    monkeypatch.setattr(device.gpu, "create_buffer", scarce)
    x = be.full((2**19 + 2**16,), 2)
    with pytest.raises(anyattn.OutOfMemoryError, match="out of memory"):
        be.add(x, x)
    assert be.to_numpy(be.max(x)) == 2


@pytest.mark.parametrize("first", ["to_numpy", "synchronize", "upload"])
def test_a_lost_device_raises(first):
    be, device = private_backend()
    be.to_numpy(be.arange(3))
    x = be.arange(3)
    device.gpu.destroy()
    uses = {
        "to_numpy": lambda: be.to_numpy(x),
        "synchronize": lambda: be.synchronize(x),
        "upload": lambda: be.asarray([1.0]),
    }
    for use in (uses[first], *uses.values(), lambda: be.add(x, x)):
        with pytest.raises(anyattn.BackendUnavailableError, match="was lost"):
            use()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGALRM, signal.SIGTERM])
def test_a_handler_that_raises_during_a_submission_loses_nothing(monkeypatch, number):
    be, device = private_backend()
    x, submit = be.arange(3), device.gpu.queue.submit
    previous = signal.signal(number, lambda *_: 1 / 0)
    try:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(
                device.gpu.queue, "submit", lambda x: submit(x) or signal.raise_signal(number)
            )
            be.synchronize(x)
    finally:
        signal.signal(number, previous)
    assert be.to_numpy(x).tolist() == [0, 1, 2]


def test_an_array_never_leaves_its_device_silently(be, cpu):
    x = be.transpose(be.full((2, 3), 1, "bfloat16"))
    assert (x.shape, x.strides, x.dtype) == ((3, 2), (1, 3), "bfloat16")
    for leave in (np.asarray, bool, pickle.dumps, cpu.asarray):
        with pytest.raises(anyattn.ArgumentTypeError, match="to_numpy"):
            leave(x)
    assert be.owns(copy.deepcopy(x))


def test_parameters_as_uniforms_as_on_a_gpu():
    be, device = private_backend()
    device.is_software = False
    inputs = Normal((1, 2, 3, 8)), Normal((1, 1, 9, 8)), Normal((1, 1, 9, 8))
    check(be, call("attention", "uniforms", *inputs, causal=True).but(dtypes=("float32",)))


def test_a_pool_grows_up_to_the_largest_buffer():
    be, _ = private_backend(max_buffer_size=2**21, max_storage_buffer_binding_size=2**21)
    cache, k = be.create_cache(1, 1, 10**6, 128, value_dim=1), be.full((1, 1, 64, 128), 1)
    for _ in range(2**21 // (64 * 128 * 4)):
        be.update_cache(cache, k, be.slice(k, 3, 0, 1))
    with pytest.raises(anyattn.OutOfMemoryError):
        be.update_cache(cache, k, be.slice(k, 3, 0, 1))
    assert be.cache_length(cache) == 4096


def test_several_batches_are_sent_before_the_host_waits(monkeypatch):
    be, device = private_backend()
    x, waits, wait = be.full((4,), 0), [], device._wait
    be.synchronize(x)
    monkeypatch.setattr(device, "_wait", lambda: waits.append(1) or wait())
    for _ in range(12):
        x = be.add(x, 1)
        device.flush()
    assert len(waits) == 2 and (be.to_numpy(x) == 12).all()


def test_attention_needs_only_the_storage_buffers_that_webgpu_promises():
    """On a software adapter the parameters take one more."""
    be, device = private_backend()
    be, _ = private_backend(max_storage_buffers_per_shader_stage=8 + device.is_software)
    x, cache = be.full((1, 1, 20, 8), 1), be.create_cache(1, 1, 99, 8, codec="int8")
    be.update_cache(cache, x, x)
    one = be.full((1,), 0)
    options = {"mask": one, "bias": one, "alibi_slopes": one, "sinks": be.full((1,), -99)}
    for q in (x, be.slice(x, 2, 0, 1)):
        out, _ = be.as_strict().cache_attention(q, cache, return_lse=True, **options)
        np.testing.assert_allclose(be.to_numpy(out), 1, rtol=1e-5)


def test_key_centers_fall_back_where_storage_buffers_are_few():
    be, _ = private_backend(max_storage_buffers_per_shader_stage=9)
    plan = be.explain("cache_attention", be.full((1, 2, 1, 16), 1), centered_cache(be, 1, 16))
    assert "10 storage buffers" in plan.declined["decode"] and plan.kernel == "fallback"


def test_lengths_on_the_device_are_read_back_once():
    be, device = private_backend()
    x, lengths = be.full((2, 1, 3, 4), 1), be.asarray([1, 2], "int32")
    be.attention(x, x, x)  # The first call reads a probe's result back.
    before = device.read_backs
    for _ in range(3):
        be.attention(x, x, x, kv_lengths=lengths)
    be.to_numpy(lengths)[:] = 0
    assert be.to_numpy(lengths).tolist() == [1, 2] and device.read_backs == before + 1
