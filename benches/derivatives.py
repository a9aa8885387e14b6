"""The derivatives of attention, beside torch's on the CPU."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from .timing import Measurement, Setup, race
from .workloads import Answer, Host, Workload


def check_agree(ours: Sequence[Host], theirs: Sequence[Any]) -> None:
    """Two independent computations, of which the kit holds ours to float64."""
    for mine, other in zip(ours, theirs, strict=True):
        error = np.abs(mine - other.numpy()).max()
        if not error <= 1e-4 * np.abs(mine).max():
            raise AssertionError(f"anyattn and torch differ by {error:.3g}, so no time is given")


def torch_attention(bench: Setup, work: Workload) -> Any:
    import torch

    torch.set_num_threads(bench.threads)
    options = {"is_causal": work.causal, "enable_gqa": work.q_heads != work.kv_heads}
    return partial(torch.nn.functional.scaled_dot_product_attention, **options)


def _raced(bench: Setup, ours: Any, theirs: Any) -> Measurement:
    be = bench.backend
    check_agree([be.to_numpy(x) for x in ours()], theirs())
    seconds = race({"anyattn": lambda: be.synchronize(ours()[-1]), "torch": theirs}, bench.rounds)
    return Measurement(seconds, {"speed": seconds["torch"] / seconds["anyattn"]})


def backward(bench: Setup, work: Workload) -> Measurement:
    """The forward pass, and then the backward."""
    import torch

    be, inputs, seed = bench.backend, work.inputs(), work.inputs(seed=1)[0]
    q, k, v, d_out = map(be.asarray, (*inputs, seed))
    tensors = [torch.from_numpy(x).requires_grad_() for x in inputs]
    attend = torch_attention(bench, work)

    def ours() -> Any:
        out, lse = be.attention(q, k, v, causal=work.causal, return_lse=True)
        return be.attention_vjp(q, k, v, out, lse, d_out, causal=work.causal)[:3]

    return _raced(
        bench, ours, lambda: torch.autograd.grad(attend(*tensors), tensors, torch.from_numpy(seed))
    )


def bfloat16(bench: Setup, work: Workload) -> Measurement:
    """Both passes, on the same rounded inputs in either dtype."""
    be, inputs = bench.backend, [*work.inputs("bfloat16"), work.inputs("bfloat16", seed=1)[0]]

    def step(q: Any, k: Any, v: Any, d_out: Any) -> Any:
        out, lse = be.attention(q, k, v, causal=work.causal, return_lse=True)
        gradients = be.attention_vjp(q, k, v, out, lse, d_out, causal=work.causal)[:3]
        be.synchronize(gradients[-1])
        return gradients

    steps = {
        dtype: partial(step, *(be.asarray(x, dtype) for x in inputs))
        for dtype in ("bfloat16", "float32")
    }
    for half, right in zip(*(map(be.to_numpy, each()) for each in steps.values()), strict=True):
        if not (error := np.abs(half - right).max()) <= 2e-2 * np.abs(right).max():
            raise AssertionError(f"bfloat16 is off by {error:.3g}, so no time is given")
    seconds = race(steps, bench.rounds)
    return Measurement(seconds, {"speed": seconds["float32"] / seconds["bfloat16"]})


def jvp(bench: Setup, work: Workload) -> Measurement:
    """Only torch's math kernel has a forward mode."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    be, inputs, tangents = bench.backend, work.inputs(), work.inputs(seed=1)
    arrays = [be.asarray(x) for x in (*inputs, *tangents)]
    tensors = [tuple(map(torch.from_numpy, each)) for each in (inputs, tangents)]
    attend = torch_attention(bench, work)

    def ours() -> Any:
        return be.attention_jvp(*arrays, causal=work.causal)

    Answer(*inputs, causal=work.causal).check("anyattn", be.to_numpy(ours()[0]))
    with sdpa_kernel(SDPBackend.MATH):
        return _raced(bench, ours, lambda: torch.func.jvp(attend, *tensors))
