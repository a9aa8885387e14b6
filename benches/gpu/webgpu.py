"""The webgpu backend beside its own fallback, tinygrad and onnxruntime, in float32.

The peers choose their own adapter, the fastest, so compare only with the default device.
"""

import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from ..peers import Prepared
from ..suites import Bench, Suite
from ..timing import Measurement, race
from ..workloads import Answer, Host, Workload
from . import backward, host_time

PACKAGES = ("wgpu", "tinygrad", "dawn-python", "onnx", "onnxruntime", "onnxruntime-ep-webgpu")

_BATCHED_OPS = 500
_DISPATCH = "wgpuComputePassEncoderDispatchWorkgroups"

PREFILL = (
    Workload("BERT-base", 12, 12, 64, 512, 512),
    Workload("SmolLM2-135M", 9, 3, 64, 1024, 1024, causal=True),
    Workload("Qwen2.5-1.5B", 12, 2, 128, 577, 577, causal=True),
)
LONG_PREFILL = (
    Workload("Llama-3.2-1B", 32, 8, 64, 2048, 2048, causal=True),
    Workload("Qwen2.5-1.5B", 12, 2, 128, 4096, 4096, causal=True),
)
DECODE = (
    Workload("GPT-2", 12, 12, 64, 1, 1024),
    Workload("SmolLM2-135M", 9, 3, 64, 1, 8192),
    Workload("Qwen2.5-7B", 28, 4, 128, 1, 4001),
    Workload("Llama-3-8B", 32, 8, 128, 1, 16384),
)
LATENT = (
    Workload("DeepSeek-V2-Lite", 16, 1, 576, 1, 4096),
    Workload("DeepSeek-V3", 128, 1, 576, 1, 4096),
)
CHOSEN = (Workload("Llama-3-8B", 32, 8, 128, 1, 32768), LATENT[0]._replace(keys=32768))
_LATENT_VALUES, _CHOSEN_KEYS = 512, 2048


def _tinygrad(q: Host, k: Host, v: Host, causal: bool) -> Prepared | None:
    """Under its JIT, which leaves out its Python."""
    dawn = find_spec("pydawn")
    if find_spec("tinygrad") is None or dawn is None or dawn.origin is None:
        return None
    suffix = {"linux": "so", "darwin": "dylib"}.get(sys.platform)
    name = f"libwebgpu_dawn_{platform.machine()}.{suffix}" if suffix else "libwebgpu_dawn.dll"
    os.environ.setdefault("WEBGPU_PATH", str(Path(dawn.origin).parent / "lib" / name))
    os.environ.setdefault("PARALLEL", "0")  # Or it starts a pool of processes to compile in.
    tinygrad = import_module("tinygrad")
    arrays = [tinygrad.Tensor(x, device="WEBGPU").realize() for x in (q, k, v)]
    options = {"is_causal": causal, "enable_gqa": q.shape[1] != k.shape[1]}
    attend = tinygrad.TinyJit(
        lambda q, k, v: q.scaled_dot_product_attention(k, v, **options).realize()
    )

    def run() -> Any:
        out = attend(*arrays)
        tinygrad.Device["WEBGPU"].synchronize()
        return out

    run(), run()  # The JIT replays from the third call on.
    return run


@cache
def _onnxruntime_device() -> Any:
    """None where the provider is missing."""
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxruntime_ep_webgpu"))):
        return None
    ort, provider = import_module("onnxruntime"), import_module("onnxruntime_ep_webgpu")
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    ort.register_execution_provider_library("webgpu", provider.get_library_path())
    return next((x for x in ort.get_ep_devices() if x.ep_name == provider.get_ep_name()), None)


def _onnxruntime(q: Host, k: Host, v: Host) -> Callable[[], Host] | None:
    """One token of GroupQueryAttention on a cache that stays on the device, as its LLMs run."""
    device = _onnxruntime_device()
    if device is None:
        return None
    ort, helper = import_module("onnxruntime"), import_module("onnx.helper")
    batch, kv_heads, keys, _ = k.shape
    feeds = {
        "query": q.reshape(batch, 1, -1),
        "key": k[:, :, -1].reshape(batch, 1, -1),
        "value": v[:, :, -1].reshape(batch, 1, -1),
        "past_key": k,
        "past_value": v,
        "seqlens_k": np.full(batch, keys - 1, np.int32),
        "total_sequence_length": np.array([keys], np.int32),
    }
    results = {"output": feeds["query"], "present_key": k, "present_value": v}
    heads = {"num_heads": q.shape[1], "kv_num_heads": kv_heads}
    node = helper.make_node("GroupQueryAttention", feeds, results, domain="com.microsoft", **heads)
    inputs, outputs = (
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        for arrays in (feeds, results)
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "decode", inputs, outputs)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = ort.SessionOptions()
    options.add_provider_for_devices([device], {})
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = ort.InferenceSession(model.SerializeToString(), options)

    binding, held = session.io_binding(), []
    binding.bind_output("output")
    for name, x in feeds.items():
        if name.startswith("past"):
            memory = device.memory_info(ort.OrtDeviceMemoryType.DEFAULT)
            held.append(
                ort.OrtValue.ortvalue_from_shape_and_type(x.shape, x.dtype, memory_info=memory)
            )
            ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(x)], held[-1:])
            binding.bind_ortvalue_input(name, held[-1])
            binding.bind_ortvalue_output(name.replace("past", "present"), held[-1])
        else:
            binding.bind_cpu_input(name, x)

    def run(keep_alive: Any = (held, feeds)) -> Host:
        session.run_with_iobinding(binding)
        out: Host = binding.get_outputs()[0].numpy().reshape(q.shape)
        return out

    return run


def _against_ours(seconds: dict[str, float], *others: str) -> dict[str, float]:
    return {f"speed over {x}": seconds[x] / seconds["anyattn"] for x in others if x in seconds}


def _prefill(bench: Bench, work: Workload, with_peers: bool = True) -> Measurement:
    be, inputs = bench.backend, work.inputs()
    q, k, v = map(be.asarray, inputs)
    answer = Answer(*inputs, causal=work.causal)
    contenders: dict[str, Prepared] = {}
    for name, kernel in {
        "anyattn": "flash",
        **({"fallback": "fallback"} if with_peers else {}),
    }.items():
        attend = partial(be.using(kernel).attention, q, k, v, causal=work.causal)
        answer.check(name, be.to_numpy(attend()))
        contenders[name] = partial(lambda attend: be.synchronize(attend()), attend)
    rival = _tinygrad(inputs[0], inputs[1], inputs[2], work.causal) if with_peers else None
    if rival is not None:
        answer.check("tinygrad", rival().numpy())
        contenders["tinygrad"] = rival
    seconds = race(contenders, bench.rounds)
    scores = work.batch * work.q_heads * work.queries * work.keys / (1 + work.causal)
    rate = {"GFLOP/s": 4 * scores * work.head_dim / seconds["anyattn"] / 1e9}
    return Measurement(seconds, _against_ours(seconds, "fallback", "tinygrad"), rate)


def _decode(bench: Bench, work: Workload) -> Measurement:
    """Both take a token's q, K and V from the host, and give back the output."""
    be, (q, k, v) = bench.backend, work.inputs()
    held = be.create_cache(work.batch, work.kv_heads, work.keys, work.head_dim)
    be.update_cache(held, be.asarray(k), be.asarray(v))
    decoder = be.using("decode")

    def ours() -> Host:
        key, value = (be.asarray(x[:, :, -1:]) for x in (k, v))
        be.truncate_cache(held, work.keys - 1)
        be.update_cache(held, key, value)
        return be.to_numpy(decoder.cache_attention(be.asarray(q), held))

    rival = _onnxruntime(q, k, v)
    contenders = {"anyattn": ours, **({"onnxruntime": rival} if rival else {})}
    answer = Answer(q, k, v)
    for name, attend in contenders.items():
        answer.check(name, attend())
    seconds = race(contenders, bench.rounds)
    rate = {"GB/s": (k.nbytes + v.nbytes) / seconds["anyattn"] / 1e9}
    return Measurement(seconds, _against_ours(seconds, "onnxruntime"), rate)


def _raced(bench: Bench, contenders: dict[str, tuple[Callable[[], Any], Answer]]) -> Measurement:
    """The first is ours, and each has its own right answer."""
    be, prepared = bench.backend, {}
    for name, (attend, answer) in contenders.items():
        answer.check(name, be.to_numpy(attend()))
        prepared[name] = partial(lambda attend: be.synchronize(attend()), attend)
    seconds = race(prepared, bench.rounds)
    return Measurement(seconds, _against_ours(seconds, *[*contenders][1:]))


def _decode_inputs(be: Any, work: Workload) -> tuple[list[Host], list[Any]]:
    """On the host and on the device. A latent's V is a view of its K."""
    q, k, v = work.inputs()
    if work.head_dim <= _LATENT_VALUES:
        return [q, k, v], [be.asarray(x) for x in (q, k, v)]
    latent = be.asarray(k)
    arrays = [be.asarray(q), latent, be.slice(latent, 3, 0, _LATENT_VALUES)]
    return [q, k, k[..., :_LATENT_VALUES]], arrays


def _latent(bench: Bench, work: Workload) -> Measurement:
    inputs, arrays = _decode_inputs(bench.backend, work)
    answer, kernels = Answer(*inputs), {"anyattn": "decode", "flash": "flash"}
    return _raced(
        bench,
        {
            name: (partial(bench.backend.using(kernel).attention, *arrays), answer)
            for name, kernel in kernels.items()
        },
    )


def _chosen(bench: Bench, work: Workload) -> Measurement:
    be = bench.backend
    (q, k, v), arrays = _decode_inputs(be, work)
    keys = np.random.default_rng(0).permutation(work.keys)[:_CHOSEN_KEYS]
    dense = partial(be.using("decode").attention, *arrays)
    chosen = partial(dense, key_indices=be.asarray(keys, "int32"))
    answers = Answer(q, k[:, :, keys], v[:, :, keys]), Answer(q, k, v)
    return _raced(bench, {"anyattn": (chosen, answers[0]), "dense": (dense, answers[1])})


def _halves(bench: Bench, work: Workload) -> Measurement:
    be, contenders = bench.backend, {}
    for dtype in ("float16", "float32"):
        inputs = work.inputs(dtype)
        attend = partial(be.attention, *map(be.asarray, inputs), causal=work.causal)
        Answer(*inputs, causal=work.causal).check(dtype, be.to_numpy(attend()))
        contenders[dtype] = partial(lambda attend: be.synchronize(attend()), attend)
    seconds = race(contenders, bench.rounds)
    return Measurement(seconds, {"speed": seconds["float32"] / seconds["float16"]})


@contextmanager
def _step_rig(be: Any) -> Iterator[host_time.Rig]:
    """A software adapter would compute for minutes, so there each dispatch has no workgroups."""
    native = import_module("wgpu.backends.wgpu_native")
    calls = {name: getattr(native.lib, name) for name in dir(native.lib) if "ComputePass" in name}
    dispatch = calls[_DISPATCH]
    calls[_DISPATCH] = lambda encoder, x, y, z: dispatch(encoder, 0, y, z)
    empty = mock.patch.object(native, "lib", SimpleNamespace(**calls))
    with empty if be.emulated else nullcontext():
        yield host_time.Rig(be, be.synchronize)


def _host_time(bench: Bench, work: Workload) -> Measurement:
    """The calling thread's CPU time for an op: its checks, and its share of the submission."""
    be, inputs = bench.backend, work.inputs()
    q, k, v = map(be.asarray, inputs)
    Answer(*inputs).check("anyattn", be.to_numpy(be.attention(q, k, v)))
    weight = be.asarray(inputs[1][0, 0])
    held, growing = (be.create_cache(work.batch, work.kv_heads, 2**16, work.head_dim) for _ in "ab")
    be.update_cache(held, k, v)
    ops = {
        "add": partial(be.add, q, q),
        "silu": partial(be.silu, q),
        "rms_norm": partial(be.rms_norm, q),
        "linear": partial(be.linear, be.slice(q, 1, 0, 1), weight),
        "rope": partial(be.rope, q, [7]),
        "attention": partial(be.attention, q, k, v),
        "cache_attention": partial(be.cache_attention, q, held),
        "update_cache": partial(be.update_cache, growing, q, q),
    }

    def each(op: Callable[[], Any]) -> float:
        be.clear_cache(growing)
        start = time.thread_time()
        for _ in range(_BATCHED_OPS):
            op()
        be.synchronize(q)  # It waits for the whole device.
        return (time.thread_time() - start) / _BATCHED_OPS

    rounds = [{name: each(op) for name, op in ops.items()} for _ in range(bench.rounds + 1)][1:]
    return Measurement({name: statistics.median(x[name] for x in rounds) for name in ops}, {})


SUITES = {
    "prefill": Suite("float32 prefill, against the fallback and tinygrad", PREFILL, _prefill),
    "long": Suite("Longer float32 prefill", LONG_PREFILL, partial(_prefill, with_peers=False)),
    "backward": Suite(
        "The float32 backward pass, against the fallback and the forward pass",
        PREFILL,
        partial(backward.measure, "flash", "float32", {}),
    ),
    "decode": Suite("Decoding a token in float32, against onnxruntime", DECODE, _decode),
    "latent": Suite("float32 decoding on one latent head, against flash", LATENT, _latent),
    "chosen": Suite(f"float32 decoding on {_CHOSEN_KEYS} listed keys", CHOSEN, _chosen),
    "float16": Suite("float16 attention, against float32", (*PREFILL, *DECODE), _halves),
    "step": host_time.suite(_step_rig, "with its submission"),
    "host": Suite("Host time of a batched op", [Workload("GPT-2", 12, 12, 64, 1, 16)], _host_time),
}
