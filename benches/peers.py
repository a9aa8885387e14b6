"""Other ways to do the same work on the CPU. Each function prepares a call to be timed."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

import numpy as np

from .workloads import Host

Prepared = Callable[[], Any]
Peer = Callable[[Host, Host, Host, bool, int], Prepared | None]


def as_tensor(x: Host) -> Any:
    import torch

    if x.dtype.name == "bfloat16":
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def as_floats(result: Any) -> Host:
    """A peer's result, as a NumPy array."""
    return np.asarray(result.float() if hasattr(result, "float") else result)


def torch_attention(q: Host, k: Host, v: Host, causal: bool, threads: int) -> Prepared:
    import torch

    torch.set_num_threads(threads)
    tq, tk, tv = map(as_tensor, (q, k, v))
    attention, grouped = torch.nn.functional.scaled_dot_product_attention, q.shape[1] != k.shape[1]
    return lambda: attention(tq, tk, tv, is_causal=causal, enable_gqa=grouped)


def onnxruntime_attention(q: Host, k: Host, v: Host, causal: bool, threads: int) -> Prepared:
    import onnxruntime
    from onnx import TensorProto, helper

    feeds = {"Q": q, "K": k, "V": v}
    graph = helper.make_graph(
        [helper.make_node("Attention", list(feeds), ["Y"], is_causal=int(causal))],
        "attention",
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_tensor_value_info("Y", TensorProto.FLOAT, q.shape)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads still spin within a call, but not on into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return lambda: session.run(None, feeds)[0]


def openvino_attention(q: Host, k: Host, v: Host, causal: bool, threads: int) -> Prepared | None:
    """Its operator has no groups, so it gets the heads repeated beforehand.

    It is given float32, and rounds that itself. None if it has no bfloat16 on this processor.
    """
    import openvino
    from openvino import opset13

    core, precision = openvino.Core(), "bf16" if q.dtype.name == "bfloat16" else "f32"
    if precision == "bf16" and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        return None
    inputs = [x.astype(np.float32).repeat(q.shape[1] // x.shape[1], 1) for x in (q, k, v)]
    parameters = [opset13.parameter(x.shape, np.float32) for x in inputs]
    model = openvino.Model(
        opset13.scaled_dot_product_attention(*parameters, causal=causal), parameters
    )
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    settings |= {"ENABLE_HYPER_THREADING": True, "ENABLE_CPU_PINNING": False}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def installed(dtype: str = "float32") -> dict[str, Peer]:
    peers: dict[str, Peer] = {}
    if find_spec("torch"):
        peers["torch"] = torch_attention
    if dtype == "float32" and find_spec("onnxruntime") and find_spec("onnx"):
        peers["onnxruntime"] = onnxruntime_attention
    if find_spec("openvino"):
        peers["OpenVINO"] = openvino_attention
    return peers


def unfused_causal_attention(q: Host, k: Host, v: Host) -> Prepared:
    """The whole score matrix, updated in place, with the mask made beforehand."""
    batch, heads, length, dim = q.shape
    hidden = np.triu(np.full((length, length), -np.inf, q.dtype), 1)

    def attend() -> Any:
        grouped = (q * dim**-0.5).reshape(batch, k.shape[1], -1, length, dim)
        scores = grouped @ k[:, :, None].mT
        scores += hidden
        scores -= scores.max(-1, keepdims=True)
        np.exp(scores, out=scores)
        out = scores @ v[:, :, None] / scores.sum(-1, keepdims=True)
        return out.reshape(batch, heads, length, -1)

    return attend


def readers(k: Host, v: Host, pool: ThreadPoolExecutor, threads: int) -> dict[str, Prepared]:
    """Ways of doing next to nothing with every byte of K and V. The fastest is the reading rate."""
    k, v = k.view(np.float32), v.view(np.float32)  # Only the bytes matter.
    shares = [part for x in (k, v) for part in np.array_split(x.ravel(), threads)]
    matrices = [x.reshape(-1, x.shape[1] * x.shape[3]) for x in (k, v)]
    ones = np.ones(matrices[0].shape[1], k.dtype)
    return {
        "read by max": lambda: list(pool.map(np.max, shares)),
        "read by gemv": lambda: [matrix @ ones for matrix in matrices],
    }
