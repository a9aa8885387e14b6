"""The ops of a decode step, so small that the call is most of the cost, beside torch's."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np

from .timing import Measurement, Setup, race
from .workloads import Workload

Pair = tuple[Callable[[], Any], Callable[[], Any]]
"""Our call and torch's eager one, on the same values."""


def _layers(be: Any, work: Workload) -> dict[str, Pair]:
    import torch
    from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention

    rng, width = np.random.default_rng(0), work.q_heads * work.head_dim
    shapes = (work.batch, work.queries, width), (work.queries, width), (width, width), (width,)
    host = [*(rng.standard_normal(shape, np.float32) for shape in shapes), *work.inputs()]
    x, rows, weight, gain, q, k, v = map(be.asarray, host)
    tx, trows, tweight, tgain, tq, tk, tv = map(torch.from_numpy, host)
    grouped = work.q_heads != work.kv_heads
    return {
        "linear": (lambda: be.linear(x, weight), lambda: linear(tx, tweight)),
        "linear, 2-D": (lambda: be.linear(rows, weight), lambda: linear(trows, tweight)),
        "add": (lambda: be.add(x, x), lambda: torch.add(tx, tx)),
        "rms_norm": (lambda: be.rms_norm(x, gain), lambda: rms_norm(tx, (width,), tgain, 1e-6)),
        "attention": (
            lambda: be.attention(q, k, v),
            lambda: scaled_dot_product_attention(tq, tk, tv, enable_gqa=grouped),
        ),
    }


def _rope(be: Any, work: Workload) -> Pair:
    """transformers turns q and k in one call, by cosines and sines that it is given."""
    import torch
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    host, dim = work.inputs()[0], work.head_dim
    q, tq, positions = be.asarray(host), torch.from_numpy(host), np.arange(work.queries) + work.keys
    angles = np.tile(positions[None, :, None] * 1e4 ** -(np.arange(0, dim, 2) / dim), 2)
    cos, sin = (torch.from_numpy(f(angles)).float() for f in (np.cos, np.sin))
    return (
        lambda: (be.rope(q, positions), be.rope(q, positions))[0],
        lambda: apply_rotary_pos_emb(tq, tq, cos, sin)[0],
    )


def beside_torch(setup: Setup, work: Workload) -> Measurement:
    import torch

    torch.set_num_threads(setup.threads)
    be, ratios = setup.backend, {}
    pairs = _layers(be, work)
    if find_spec("transformers"):
        pairs["rope"] = _rope(be, work)
    for op, (ours, theirs) in pairs.items():
        np.testing.assert_allclose(be.to_numpy(ours()), theirs().numpy(), 1e-4, 1e-4, err_msg=op)
        seconds = race({"anyattn": ours, "torch": theirs}, setup.rounds)
        ratios[op] = seconds["anyattn"] / seconds["torch"]
    return Measurement({}, ratios)
