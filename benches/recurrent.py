"""The gated delta rule, beside transformers' torch code and onnxruntime's `LinearAttention`."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from ..backend_api.layers import DeltaLayer
from ..conformance.oracle import Oracle
from .memory import PeakMemory
from .timing import Measurement, Setup, race
from .workloads import Host

Contender = Callable[[], Sequence[Any]]
"""It gives arrays in the layouts of our ops."""


class DeltaWork(NamedTuple):
    kind: str  # "prefill", "step" or "training"
    tokens: int
    heads: int = 16
    dim: int = 128
    layers: int = 1

    def __str__(self) -> str:
        layers = f", {self.layers} layers" if self.layers > 1 else ""
        return f"{self.kind} of {self.tokens}, {self.heads} heads of {self.dim}{layers}"

    def inputs(self, seed: int = 0) -> list[Host]:
        """q, k, v, g and beta as `[1, T, H, ...]`. onnxruntime can't normalise, so none has to."""
        rng, shape = np.random.default_rng(seed), (1, self.tokens, self.heads)
        q, k, v = rng.standard_normal((3, *shape, self.dim), np.float32)
        q, k = (x / np.linalg.norm(x, axis=3, keepdims=True) for x in (q, k))
        return [q, k, v, -0.2 * rng.random(shape, np.float32), rng.random(shape, np.float32)]


WORKLOADS = DeltaWork("prefill", 2048), DeltaWork("step", 1, layers=18), DeltaWork("training", 2048)


def _check(name: str, found: Sequence[Any], right: Sequence[Host]) -> None:
    for x, y in zip(found, right, strict=True):
        if not (error := np.abs(np.asarray(x) - y).max()) <= 1e-4 * np.abs(y).max():
            raise AssertionError(f"{name} is off by {error:.3g}, so no time is given")


def _transformers(threads: int) -> Callable[..., Any]:
    import torch
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    torch.set_num_threads(threads)
    function: Callable[..., Any] = torch_chunk_gated_delta_rule
    return function


def _onnxruntime(work: DeltaWork, inputs: list[Host], threads: int) -> Callable[[Host], Any]:
    """From a state to the output and the next state."""
    import onnxruntime
    from onnx import TensorProto, helper

    names = "q", "k", "v", "g", "beta"
    feeds = {name: x.reshape(1, work.tokens, -1) for name, x in zip(names, inputs, strict=True)}
    given, results = ["q", "k", "v", "state", "g", "beta"], ["out", "last"]
    heads: dict[str, Any] = {"q_num_heads": work.heads, "kv_num_heads": work.heads}
    node = helper.make_node("LinearAttention", given, results, domain="com.microsoft", **heads)
    described = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in each]
        for each in (given, results)
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "delta", *described)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )

    def run(state: Host) -> Any:
        out, last = session.run(None, {**feeds, "state": state})
        return out.reshape(inputs[2].shape).swapaxes(1, 2), last

    return run


def _has(*packages: str) -> bool:
    return all(map(find_spec, packages))


def _by_head(bench: Setup, inputs: Sequence[Host]) -> list[Any]:
    return [bench.backend.transpose(bench.backend.asarray(x), 1, 2) for x in inputs]


def _prefill(bench: Setup, work: DeltaWork) -> dict[str, Contender]:
    inputs = work.inputs()
    arrays = _by_head(bench, inputs)
    contenders: dict[str, Contender] = {"anyattn": lambda: bench.backend.gated_delta_rule(*arrays)}
    if _has("torch", "transformers"):
        import torch

        rule, tensors = _transformers(bench.threads), [*map(torch.from_numpy, inputs)]

        def theirs() -> Any:
            out, state = rule(*tensors, output_final_state=True)
            return out.transpose(1, 2), state

        contenders["transformers"] = theirs
    if _has("onnx", "onnxruntime"):
        run = _onnxruntime(work, inputs, bench.threads)
        zeros = np.zeros((1, work.heads, work.dim, work.dim), np.float32)
        contenders["onnxruntime"] = lambda: run(zeros)
    return contenders


def _step(bench: Setup, work: DeltaWork) -> dict[str, Contender]:
    """Each call moves every layer's own state on by the same tokens."""
    be, inputs = bench.backend, work.inputs()
    arrays, layers = _by_head(bench, inputs), range(work.layers)
    cache = be.create_model_cache([DeltaLayer(work.heads, work.dim, work.dim)] * work.layers, 2**30)

    def ours() -> Any:
        with be.cache_step(cache, [work.tokens]) as step:
            return [step.gated_delta_rule(*arrays, layer=layer) for layer in layers][-1:]

    contenders: dict[str, Contender] = {"anyattn": ours}
    if _has("onnx", "onnxruntime"):
        run = _onnxruntime(work, inputs, bench.threads)
        states = [np.zeros((1, work.heads, work.dim, work.dim), np.float32) for _ in layers]

        def theirs() -> Any:
            for layer in layers:
                out, states[layer] = run(states[layer])
            return [out]

        contenders["onnxruntime"] = theirs
    return contenders


def _training(bench: Setup, work: DeltaWork) -> dict[str, Contender]:
    be, inputs, d_out = bench.backend, work.inputs(), work.inputs(seed=1)[2]
    *arrays, gradient = _by_head(bench, [*inputs, d_out])

    def ours() -> Any:
        q, k, v, g, beta = arrays
        out, _ = be.gated_delta_rule(q, k, v, g, beta)
        return out, *be.gated_delta_rule_vjp(q, k, v, g, beta, gradient)[:5]

    contenders: dict[str, Contender] = {"anyattn": ours}
    if _has("torch", "transformers"):
        import torch

        rule = _transformers(bench.threads)
        tensors = [torch.from_numpy(x).requires_grad_() for x in inputs]

        def theirs() -> Any:
            out, _ = rule(*tensors)
            gradients = torch.autograd.grad(out, tensors, torch.from_numpy(d_out))
            return [x.transpose(1, 2) for x in (out.detach(), *gradients)]

        contenders["transformers"] = theirs
    return contenders


def _answer(work: DeltaWork) -> Sequence[Host]:
    """For the first head. A step's is that of its second call, which reads a state."""
    oracle = Oracle()
    *inputs, d_out = (x.swapaxes(1, 2)[:, :1] for x in (*work.inputs(), work.inputs(seed=1)[2]))
    out, state = oracle.gated_delta_rule(*inputs)
    if work.kind == "training":
        return out, *oracle.gated_delta_rule_vjp(*inputs, d_out)[:5]
    return (
        (out, state)
        if work.kind == "prefill"
        else [oracle.gated_delta_rule(*inputs, state=state)[0]]
    )


def delta_rule(bench: Setup, work: DeltaWork) -> Measurement:
    """A peak of memory counts the results too."""
    be, right = bench.backend, _answer(work)
    contenders = {"prefill": _prefill, "step": _step, "training": _training}[work.kind](bench, work)
    found, figures = {}, {}
    for name, run in contenders.items():
        found[name], peak = PeakMemory().during(run)
        if work.kind == "step":
            found[name] = run()
        elif work.kind == "training":
            figures[f"{name} MiB"] = peak
    ours = [be.to_numpy(x) for x in found.pop("anyattn")]
    _check("anyattn", [x[:, :1] for x in ours], right)
    while found:
        _check(*found.popitem(), ours)
    own = contenders["anyattn"]
    seconds = race({**contenders, "anyattn": lambda: be.synchronize(own()[-1])}, bench.rounds)
    peers = [name for name in seconds if name != "anyattn"]
    return Measurement(
        seconds, {f"over {x}": seconds[x] / seconds["anyattn"] for x in peers}, figures
    )
