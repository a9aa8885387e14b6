"""Other ways to do the same work on the CPU. Each function prepares a call to be timed."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

import numpy as np

from .workloads import Host

Prepared = Callable[[], Any]
Peer = Callable[[Host, Host, Host, bool, int], Prepared]


def torch_attention(q: Host, k: Host, v: Host, causal: bool, threads: int) -> Prepared:
    import torch

    torch.set_num_threads(threads)
    tq, tk, tv = map(torch.from_numpy, (q, k, v))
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


def installed() -> dict[str, Peer]:
    peers: dict[str, Peer] = {}
    if find_spec("torch"):
        peers["torch"] = torch_attention
    if find_spec("onnxruntime") and find_spec("onnx"):
        peers["onnxruntime"] = onnxruntime_attention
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
    shares = [part for x in (k, v) for part in np.array_split(x.ravel(), threads)]
    matrices = [x.reshape(-1, x.shape[1] * x.shape[3]) for x in (k, v)]
    ones = np.ones(matrices[0].shape[1], k.dtype)
    return {
        "read by max": lambda: list(pool.map(np.max, shares)),
        "read by gemv": lambda: [matrix @ ones for matrix in matrices],
    }
