"""Mods on the CPU, beside torch's compiled FlexAttention and our own plain call."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .. import mods
from .derivatives import check_agree
from .memory import PeakMemory
from .timing import Measurement, Setup, race
from .workloads import Workload

RELATIVE = (Workload("a relative bias", 8, 8, 64, 4096, 4096),)
SPARSE = (
    Workload("NATTEN", 8, 8, 64, 16384, 16384),
    Workload("a dilated window", 8, 8, 64, 16384, 16384),
)
_REACH, _NEIGHBOURS, _WINDOW, _DILATION = 128, 13, 512, 4


def _relative(score: Any, b: Any, h: Any, i: Any, j: Any, table: Any) -> Any:
    return score + table[h, mods.clamp(i - j, -_REACH, _REACH) + _REACH]


def _compiled_flex(bench: Setup, inputs: list[Any], **options: Any) -> Callable[[], Any]:
    import torch
    from torch.nn.attention.flex_attention import flex_attention

    torch.set_num_threads(bench.threads)
    compiled = torch.compile(flex_attention, dynamic=False)
    return partial(compiled, *map(torch.from_numpy, inputs), enable_gqa=True, **options)


def relative(bench: Setup, work: Workload) -> Measurement:
    """Our table gets its gradient. FlexAttention has no backward pass on the CPU."""
    import torch

    be, inputs = bench.backend, work.inputs()
    table = np.random.default_rng(1).standard_normal((work.q_heads, 2 * _REACH + 1), np.float32)
    q, k, v, d_out = map(be.asarray, (*inputs, work.inputs(seed=1)[0]))
    options: dict[str, Any] = {
        "score_mod": _relative,
        "q_offset": 0,
        "mod_arrays": (be.asarray(table),),
    }
    first = be.slice(q, 2, 0, 1)
    start = time.perf_counter()
    be.attention(
        first,
        first,
        first,
        score_mod=lambda *x: _relative(*x) * 1,
        mod_arrays=options["mod_arrays"],
    )
    first_call = time.perf_counter() - start

    def both_passes(**given: Any) -> Any:
        out, lse = be.attention(q, k, v, return_lse=True, **given)
        return be.synchronize(be.attention_vjp(q, k, v, out, lse, d_out, **given).dq)

    def theirs(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return score + tensor[h, (i - j).clamp(-_REACH, _REACH) + _REACH]

    tensor, flex = torch.from_numpy(table), _compiled_flex(bench, inputs, score_mod=theirs)
    check_agree([be.to_numpy(be.attention(q, k, v, **options))], [flex()])
    peak = PeakMemory().during(partial(both_passes, **options))[1]
    contenders: dict[str, Callable[[], Any]] = {
        "anyattn": lambda: be.synchronize(be.attention(q, k, v, **options)),
        "FlexAttention": flex,
        "plain": lambda: be.synchronize(be.attention(q, k, v)),
        "with backward": partial(both_passes, **options),
        "plain with backward": both_passes,
    }
    seconds = race(contenders, bench.rounds)
    ratios = {
        "speed": seconds["FlexAttention"] / seconds["anyattn"],
        "time over plain": seconds["anyattn"] / seconds["plain"],
        "the same with backward": seconds["with backward"] / seconds["plain with backward"],
    }
    figures = {
        "peak MiB": peak,
        "first call, ms": 1e3 * first_call,
    }
    return Measurement(seconds, ratios, figures)


def _neighbourhood(side: int, b: Any, h: Any, i: Any, j: Any) -> Any:
    """As in NATTEN, a window near the image's edge moves inward."""
    half = _NEIGHBOURS // 2
    row, column = (x.clamp(half, side - 1 - half) for x in (i // side, i % side))
    return ((row - j // side).abs() <= half) & ((column - j % side).abs() <= half)


def _dilated(b: Any, h: Any, i: Any, j: Any) -> Any:
    return ((i - j).abs() <= _WINDOW) & ((i - j) % _DILATION == 0)


def sparse(bench: Setup, work: Workload) -> Measurement:
    """Both get the same `BlockMask`, through FlexAttention's interface."""
    import torch

    from ..torch import create_block_mask, flex_attention

    side, inputs = round(work.keys**0.5), work.inputs()
    mask_mod = (
        (lambda b, h, i, j: _neighbourhood(side, b, h, i, j))
        if work.model == "NATTEN"
        else _dilated
    )
    mask = create_block_mask(mask_mod, 1, 1, work.queries, work.keys, "cpu")
    q, k, v = map(torch.from_numpy, inputs)
    ours = partial(flex_attention, q, k, v, block_mask=mask, enable_gqa=True)
    flex = _compiled_flex(bench, inputs, block_mask=mask)
    check_agree([ours().numpy()], [flex()])
    seconds = race({"anyattn": ours, "FlexAttention": flex}, bench.rounds)
    return Measurement(seconds, {"speed": seconds["FlexAttention"] / seconds["anyattn"]})
