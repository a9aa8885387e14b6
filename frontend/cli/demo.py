"""A prefill and some cached decode steps on random data, checked against float64."""

import time
from typing import Any, NamedTuple

import numpy as np

from ..backend_api import Backend
from ..conformance.oracle import Oracle

Q_HEADS, KV_HEADS, HEAD_DIM, PROMPT, STEPS = 8, 2, 64, 512, 16
TOLERANCE = 1e-4


class Stage(NamedTuple):
    backend: str
    stage: str
    kernel: str
    error: float
    seconds: float
    emulated: bool


def run(be: Backend[Any]) -> list[Stage]:
    rng = np.random.default_rng(0)
    shapes = ((1, heads, PROMPT + STEPS, HEAD_DIM) for heads in (Q_HEADS, KV_HEADS, KV_HEADS))
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    cache = be.create_cache(1, KV_HEADS, PROMPT + STEPS, HEAD_DIM)

    def step(start: int, stop: int) -> tuple[Any, float]:
        q, k, v = (be.asarray(x[:, :, start:stop]) for x in inputs)
        began = time.perf_counter()
        be.update_cache(cache, k, v, position=start)
        out = be.cache_attention(q, cache)
        be.synchronize(out)
        return be.to_numpy(out), time.perf_counter() - began

    def kernel(queries: int) -> str:
        return be.explain("cache_attention", be.asarray(inputs[0][:, :, :queries]), cache).kernel

    step(0, PROMPT)  # The first call starts threads and, on a GPU, compiles kernels.
    prefill, prefill_seconds = step(0, PROMPT)
    decoded, seconds = zip(*(step(i, i + 1) for i in range(PROMPT, PROMPT + STEPS)), strict=True)
    truth = Oracle().attention(*inputs, causal=True)
    errors = np.abs(np.concatenate([prefill, *decoded], 2) - truth).max((0, 1, 3))
    stages = (
        ("prefill", kernel(PROMPT), float(errors[:PROMPT].max()), prefill_seconds),
        ("decode", kernel(1), float(errors[PROMPT:].max()), float(np.median(seconds))),
    )
    return [Stage(be.name, *stage, be.emulated) for stage in stages]
