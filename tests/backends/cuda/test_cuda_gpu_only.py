"""The host code that only a real GPU would run, against stand-ins for what it calls."""

import contextlib
import re
import subprocess
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
from cuda_helpers import Recorder, assert_close, exact, qkv
from helpers import ROOT, need, python

import anyattn
from anyattn.backends.cuda import assembly, attention, gpu, library
from anyattn.backends.cuda.emulator import Emulator, host_build, interpreter
from anyattn.backends.cuda.primitives import TorchPrimitives
from anyattn.conformance import cases
from anyattn.conformance.runner import Run, outcome

H100 = types.SimpleNamespace(
    name="H100", major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=232_448
)


def documented(op, top_left):
    """What one of torch's private ops means. Its meta kernel checks the call's form."""

    def attend(q, k, v, *args, scale):
        shapes = op(*(x.to("meta") for x in (q, k, v)), *args, scale=scale)
        k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = q.double() @ k.mT
        if args[-2]:  # is_causal
            diagonal = 0 if top_left else k.shape[2] - q.shape[2]
            scores.masked_fill_(torch.ones_like(scores).triu(diagonal + 1) > 0, -np.inf)
        lse = (scores * scale).logsumexp(-1).float()
        if not top_left:  # flash's mark of an empty or NaN row
            lse = lse.nan_to_num(np.inf, np.inf, np.inf)
        return ((scores * scale).softmax(-1) @ v).to(q.dtype), lse.reshape(shapes[1].shape)

    return attend


@pytest.fixture
def theirs(monkeypatch):
    for name, top_left in (("flash", False), ("cudnn", True)):
        op = f"_scaled_dot_product_{name}_attention"
        monkeypatch.setattr(torch.ops.aten, op, documented(getattr(torch.ops.aten, op), top_left))
        monkeypatch.setattr(library, f"can_use_{name}_attention", lambda params: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return with_library()


def with_library(triton=None):
    device = Recorder()
    kernels = library.kernels(device, triton or attention.kernels(device)[0])
    return anyattn.GenericBackend(TorchPrimitives(device), name="x", kernels=kernels)


@pytest.mark.parametrize("kernel", ["flash", "cudnn"])
def test_torchs_kernels_get_only_calls_that_they_would_get_right(theirs, kernel):
    runs = [Run(case, "float16", kernel) for case in cases() if case.op == "attention"]
    results = {str(run): outcome(theirs, run) for run in runs if run.case.stage == "ops"}
    assert not {name: text for name, (status, text) in results.items() if status == "failed"}
    assert sum(status == "passed" for status, _ in results.values()) >= 5


def test_each_library_kernel_takes_its_own_alignment_of_causal(theirs):
    q, k = theirs.full((1, 2, 64, 64), 0, "float16"), theirs.full((1, 1, 99, 64), 0, "float16")

    def chosen(**options):
        return theirs.explain("attention", q, k, k, **options).kernel

    assert chosen() == chosen(causal=True, q_offset=0) == "cudnn"
    assert chosen(causal=True) == "flash"
    assert chosen(causal=True, q_offset=9) == chosen(scale=-1) == "fallback"


@pytest.mark.parametrize(
    ("kernel", "keys", "offset"), [("flash", 90, 20), ("cudnn", 90, 0), ("cudnn", 60, 0)]
)
def test_a_hidden_key_is_taken_out_of_torchs_results(theirs, kernel, keys, offset):
    (q, k, v), options = qkv(70, keys, 16, (4, 2)), {"causal": True, "q_offset": offset}
    truth = exact(q, k, v, **options)
    v[:, 1, 50, 3] = k[:, 1, 55] = v[:, :, 70 + offset :] = np.inf
    unmended = with_library(
        anyattn.Kernel(name="broken", op="attention", run=print, check=lambda call: "it is broken")
    )
    for be in (theirs, theirs, unmended):
        out, first = be.using(kernel).attention(q, k, v, **options), 50 - offset
        assert_close(out[:, :2], truth[:, :2])
        assert_close(out[:, 2:, :first], truth[:, 2:, :first])
        assert not out[:, 2:, first:].isfinite().all(3).any()


@pytest.fixture
def pretended(monkeypatch):
    """torch.cuda, as it would answer on a machine with two H100s."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: 1,
        "get_device_properties": lambda index: H100,
        "device": lambda index: contextlib.nullcontext(),
        "set_device": lambda index: None,
        "is_current_stream_capturing": lambda: False,
        "current_stream": lambda index: f"stream of {index}",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 1, raising=False)
    raw_stream = answers["current_stream"]
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", raw_stream, raising=False)


def test_a_gpu_is_the_current_one_unless_named(pretended, monkeypatch):
    assert gpu.Gpu(None).where == torch.device("cuda:1")
    be = assembly.assembled("cuda", gpu.Gpu(0))
    assert (be.device, be.emulated) == ("H100 (cuda:0, sm_90)", False)
    assert be.kernels("attention") == ("cudnn", "flash", "triton")
    assert not be.owns(torch.ones(1))
    with pytest.raises(anyattn.ArgumentError, match="from 0 to 1"):
        gpu.Gpu(2)
    monkeypatch.setattr(H100, "major", 7)
    with pytest.raises(anyattn.BackendUnavailableError, match="sm_80"):
        gpu.Gpu(0)


def test_uploads_are_reused_on_a_stream_but_never_by_a_captured_graph(pretended, monkeypatch):
    device = gpu.Gpu(0)
    assert device.stream() == device.stream() != gpu.Gpu(1).stream()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert device.stream() != device.stream()


def test_what_would_go_stale_refuses_to_be_captured(pretended, monkeypatch):
    class Capturing(Emulator):
        index, is_on = 0, False
        stream = gpu.Gpu.stream

        def is_capturing(self):
            return self.is_on

        def upload(self, host, into=None):
            return (gpu.Gpu.upload if self.is_on else Emulator.upload)(self, host, into)

    device = Capturing("sm_90")
    be, (q, k, v) = assembly.assembled("cuda", device), qkv(1, 9, 16)
    cache = be.create_cache(1, 1, 99, 16, dtype="float16")
    stale = [
        lambda: be.update_cache(cache, k, v),
        lambda: be.cache_attention(q, cache),
        lambda: be.attention(q, k, v, kv_lengths=[5]),
        lambda: be.attention(q, k, v, dropout_p=0.1, seed=1),
    ]
    for call in stale:
        call()
    device.is_on = True
    for call in stale:
        with pytest.raises(anyattn.ArgumentError, match="CUDA graph"):
            call()
    assert_close(be.attention(q, k, v, causal=True), exact(q, k, v))
    assert cache.lengths[0] == 9


class Unproven(Recorder):
    """An emulator that passes for a GPU, and may spoil its first tensor of results."""

    is_faulty = False

    def __init__(self):
        super().__init__()
        self.emulated = False
        self.be = anyattn.GenericBackend(
            TorchPrimitives(self), name="x", kernels=attention.kernels(self)
        )

    def run_triton(self, kernel, launch, *args):
        super().run_triton(kernel, launch, *args)
        if self.is_faulty and kernel.__name__ == "forward":
            args[4][..., -1, :] = 9


def test_each_kind_of_call_is_checked_once_on_an_unproven_gpu():
    device, (q, k, v) = Unproven(), qkv(40, 40, 16)
    for launches in (2, 3):
        out, lse = device.be.attention(q, k, v, causal=True, return_lse=True)
        assert len(device.launches) == launches
    assert device.be.explain("attention_vjp", q, k, v, out, lse, q, causal=True).kernel == "triton"
    assert device.be.explain("attention_jvp", q, k, v, q, k, v).kernel == "triton"
    assert device.be.explain("flash_attention_fp8", q, k, v).kernel == "triton"

    device.is_faulty = True
    with pytest.warns(RuntimeWarning, match="Triton attention kernel failed its self-check"):
        assert_close(device.be.attention(q, k, v, softcap=5), exact(q, k, v, softcap=5))
    assert "self-check" in device.be.explain("attention", q, k, v, causal=True).declined["triton"]


@pytest.mark.parametrize(
    "error", [RuntimeError("no C compiler"), subprocess.CalledProcessError(1, "cc")]
)
def test_a_kernel_that_cannot_be_built_warns_once_and_the_fallback_runs(error, monkeypatch):
    device, (q, k, v) = Unproven(), qkv(4, 9, 16)
    monkeypatch.setattr(device, "run_triton", mock.Mock(side_effect=error))
    with pytest.warns(RuntimeWarning, match="can't be compiled") as warned:
        for softcap in (None, 5):
            out = device.be.attention(q, k, v, softcap=softcap)
            assert_close(out, exact(q, k, v, softcap=softcap))
    assert len(warned) == 1


@pytest.mark.parametrize(("op", "size"), [("attention", 100), ("flash_attention_fp8", 30)])
def test_large_key_channels_do_not_get_a_right_kernel_accused(op, size, request):
    torch.backends.cuda.matmul.allow_tf32 = True
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    device, (q, k, v) = Unproven(), qkv(40, 70, dtype=torch.float32)
    k[..., :4] += size
    q[..., :4] *= 8
    assert device.be.explain(op, q, k, v).kernel == "triton"
    assert sum(each.name == "forward" for each in device.launches) == 2, "once more, on noise"


def test_torchs_vjp_gets_only_calls_that_it_would_get_right(theirs, monkeypatch):
    name = "_scaled_dot_product_flash_attention_backward"
    real = getattr(torch.ops.aten, name)

    def backward(*args, scale):
        real(*(x.to("meta") if torch.is_tensor(x) else x for x in args), scale=scale)
        d_out, q, k, v, out, lse = (x.double() for x in args[:6])
        group = q.shape[1] // k.shape[1]
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
        weights = (q @ k.mT * scale - lse[..., None]).exp()
        weights = weights.tril(k.shape[2] - q.shape[2]) if args[11] else weights
        d_scores = weights * (d_out @ v.mT - (d_out * out).sum(-1, keepdim=True)) * scale
        dk, dv = (x.unflatten(1, (-1, group)).sum(2) for x in (d_scores.mT @ q, weights.mT @ d_out))
        return [x.to(args[1].dtype) for x in (d_scores @ k, dk, dv)]

    monkeypatch.setattr(torch.ops.aten, name, backward)
    runs = [Run(case, "float16", "flash") for case in cases() if case.op == "attention_vjp"]
    results = {str(run): outcome(theirs, run) for run in runs if run.case.stage == "ops"}
    assert not {name: text for name, (status, text) in results.items() if status == "failed"}
    assert sum(status == "passed" for status, _ in results.values()) >= 5


def test_tritons_real_launcher_takes_a_steps_prepared_launches():
    need("cc", "gcc")
    printed = python(ROOT / "tools/cuda_host_time.py", "--rounds", 1).stdout
    assert int(re.search(r"given (\d+) launches", printed)[1]) > 2 * 2 * 64 * 30


def test_a_decode_step_goes_through_the_gpus_launchers(pretended, monkeypatch):
    """They launch into the emulator, and CuPy's stand-in checks how it is handed its struct."""
    need("c++", "g++")
    entered, allocate = [], torch.empty

    @contextlib.contextmanager
    def enter(what):
        entered.append(what)
        yield

    def raw_kernel(source, name, options):
        def launch(grid, block, args):
            (struct,) = args
            assert f"void {name}(" in source
            assert struct.size == 1
            host_build.run(name, *grid, *block, struct["words"][0].tolist())

        launch.compile = lambda: None
        return launch

    def run(kernel, *args, grid, warmup, **options):
        interpreter.run(kernel, grid, args)

    cuda = types.SimpleNamespace(
        Device=enter,
        Stream=types.SimpleNamespace(from_external=lambda stream: stream),
    )
    fake = types.SimpleNamespace(cuda=cuda, RawKernel=raw_kernel)
    monkeypatch.setitem(sys.modules, "cupy", fake)
    monkeypatch.setattr(torch.cuda, "device", enter)
    monkeypatch.setattr(gpu, "_cupy_stream", lambda index, stream: enter(stream))
    for name in ("_cupy_kernel", "_lacks_cupy"):
        monkeypatch.setattr(gpu, name, getattr(gpu, name).__wrapped__)
    monkeypatch.setattr(interpreter.triton.JITFunction, "run", run)
    monkeypatch.setattr(torch, "empty", lambda *a, pin_memory=False, **k: allocate(*a, **k))
    device = gpu.Gpu(0)
    device.where = torch.device("cpu")
    be = assembly.assembled("cuda", device).as_strict()

    cache, v = be.create_cache(1, 1, 9, 2), be.asarray([[[[1.0, 2.0], [3.0, 6.0]]]])
    be.update_cache(cache, v * 0, v)
    assert entered[-2:] == [0, "stream of 0"]
    assert be.cache_attention(v[:, :, :1], cache).ravel().tolist() == [2, 4]

    monkeypatch.setitem(sys.modules, "cupy", None)
    assert "anyattn[cuda]" in be.explain("update_cache", cache, v, v).declined["cupy"]
