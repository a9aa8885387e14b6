"""What a decode step of many requests costs beside its kernels."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..backend_api import Backend, Kernel
from ..backend_api.calls import AttentionCall
from ..backend_api.plan import AttentionPlan
from .timing import Measurement, Setup
from .workloads import Workload

WORKLOADS = [Workload("SmolLM2-135M", 9, 3, 64, 1, 1024, batch=rows) for rows in (16, 256)]
_LAYERS = 30
_STEPS = 64
"""In these, each sequence starts one new page."""


def _without_attention(be: Backend[Any]) -> Backend[Any]:
    def bind(call: AttentionCall) -> Callable[[AttentionCall], tuple[Any, None]]:
        AttentionPlan(call)  # As every real kernel does.
        return lambda call: (call.q, None)

    features = AttentionCall._field_defaults
    idle = Kernel(name="idle", op="cache_attention", bind=bind, features=features, trusted=True)
    return be.with_kernels(idle)


def _without_stores(be: Backend[Any]) -> Backend[Any]:
    idle = Kernel(name="idle", op="update_cache", run=lambda call: call.planes, trusted=True)
    return be.with_kernels(idle)


def _seconds(work: Callable[[], object]) -> float:
    """The mean, so that the steps which take new pages count."""
    start = time.perf_counter()
    for _ in range(_STEPS):
        work()
    return (time.perf_counter() - start) / _STEPS


def _round(be: Backend[Any], work: Workload) -> dict[str, float]:
    """The sequences share a prompt of whole pages."""
    heads, dim, rows = work.kv_heads, work.head_dim, work.batch
    stores = _without_attention(be)
    idle = _without_stores(stores)
    padded = work._replace(keys=1).inputs()
    q, k, v = (be.asarray(x.swapaxes(0, 2)) for x in padded)
    prompt = be.full((1, heads, work.keys, dim), 0)
    pages = work.keys // 64 + 1 + rows * -(-(work.keys % 64 + _STEPS) // 64)
    layer_bytes = pages * 64 * heads * 2 * dim * 4

    def step(on: Backend[Any], caches: Any, count: int, *operands: Any) -> None:
        with on.cache_step(caches, count) as opened:
            for layer in range(_LAYERS):
                opened.attention(*operands, layer=layer)

    def steps(on: Backend[Any]) -> float:
        root = be.create_cache(
            1, heads, 2**15, dim, num_layers=_LAYERS, max_bytes=_LAYERS * layer_bytes
        )
        step(on, root, work.keys, prompt, prompt, prompt)
        for _ in range(2):  # The first time, the system has yet to map the pool's memory.
            requests = [be.clone_cache(root) for _ in range(rows)]
            seconds = _seconds(partial(step, on, requests, 1, q, k, v))
        held = be.to_numpy(be.get_cache(requests[-1], layer=_LAYERS - 1)[1])[0, :, work.keys :]
        if held.shape[1] != _STEPS or (on is stores and (held != padded[2][-1]).any()):
            raise AssertionError("the cache doesn't hold what the steps stored")
        return seconds

    def updates(on: Backend[Any]) -> float:
        cache = be.create_cache(1, heads, 2**15, dim, max_bytes=layer_bytes)
        on.update_cache(cache, prompt, prompt)
        on.reorder_cache(cache, np.zeros(rows, int))
        key, value = map(be.asarray, padded[1:])
        for _ in range(2):
            on.truncate_cache(cache, work.keys)
            seconds = _seconds(partial(on.update_cache, cache, key, value))
        return _LAYERS * seconds

    return {
        "step": steps(idle),
        f"{_LAYERS} updates": updates(idle),
        "step, storing": steps(stores),
        f"{_LAYERS} updates, storing": updates(stores),
    }


def bookkeeping(bench: Setup, work: Workload) -> Measurement:
    """Against one `update_cache` for each layer: with kernels that do nothing, and then with those
    that store K and V. Attention itself is left out of both.
    """
    rounds = [_round(bench.backend, work) for _ in range(bench.rounds)]
    seconds = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    step, updates, _, _ = seconds.values()
    return Measurement(seconds, {"speed": updates / step})
