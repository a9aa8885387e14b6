"""Attention's backward pass on a GPU backend, beside its forward pass and the fallback."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..timing import Measurement, Setup, race
from ..workloads import Workload

Peer = Callable[[Any, Any, Any, Any], Callable[[], Any]]
"""Takes q, K, V and d_out, and gives a function that computes dq, dk and dv."""

_TOLERANCES = {"float32": 1e-4, "float16": 1e-2}  # of a gradient's largest entry


def measure(
    kernel: str, dtype: str, peers: Mapping[str, Peer], bench: Setup, work: Workload
) -> Measurement:
    """Each contender is first checked against the fallback's float32 gradients."""
    be, fallback = bench.backend, bench.backend.using("fallback")
    options: dict[str, Any] = {"causal": work.causal}
    arrays = [be.asarray(x) for x in (*work.inputs(dtype), work.inputs(dtype, seed=1)[0])]

    def arguments(on: Any, arrays: list[Any]) -> tuple[Any, ...]:
        return *arrays[:3], *on.attention(*arrays[:3], return_lse=True, **options), arrays[3]

    wide, given = [be.cast(x, "float32") for x in arrays], arguments(be, arrays)
    gradients = fallback.attention_vjp(*arguments(fallback, wide), **options)
    wanted = [be.to_numpy(x) for x in gradients[:3]]
    contenders: dict[str, Callable[[], Any]] = {
        "anyattn": partial(be.using(kernel).attention_vjp, *given, **options),
        "fallback": partial(fallback.attention_vjp, *given, **options),
        **{name: peer(*arrays) for name, peer in peers.items()},
    }
    for name, run in contenders.items():
        for got, right in zip(run()[:3], wanted, strict=True):
            error = np.abs(be.to_numpy(got) - right).max()
            if not error <= _TOLERANCES[dtype] * np.abs(right).max():
                raise AssertionError(f"{name} is off by {error:.3g}, so no time is given")

    def finish(run: Callable[[], Any]) -> None:
        for result in run()[:3]:
            be.synchronize(result)

    forward: Callable[[], Any] = partial(be.attention, *arrays[:3], return_lse=True, **options)
    runs = contenders | {"forward": forward}
    timed = {name: partial(finish, run) for name, run in runs.items()}
    seconds = race(timed, bench.rounds)
    ours = seconds["anyattn"]
    ratios = {f"speed over {name}": seconds[name] / ours for name in [*contenders][1:]}
    return Measurement(seconds, ratios | {"time over forward": ours / seconds["forward"]})
