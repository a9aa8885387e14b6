"""The host's time for one layer of a decode step, which bounds a GPU's tokens a second.

All three GPU backends use this suite. Each gives it a `Rig`, which says what stands in for the GPU.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...backend_api import Backend
from ..suites import Bench, Suite
from ..timing import Measurement
from ..workloads import Answer, Workload

WORKLOADS = [Workload("SmolLM2-135M", 9, 3, 64, 1, 1024, batch=rows) for rows in (1, 128)]
LAYERS = 30
_DTYPE = "bfloat16"
_PAGE_SIZE = 64
_STEPS = _PAGE_SIZE
"""In these, each sequence starts one new page."""


class Rig(NamedTuple):
    backend: Backend[Any]
    """The one that is timed. Its kernels need compute nothing."""
    send: Callable[[Any], object] = lambda out: None
    """Given a step's last output, does whatever host work the backend has put off. It is timed."""


RigFor = Callable[[Backend[Any]], AbstractContextManager[Rig]]


def _model(step: Any, layers: int, q: Any, k: Any, v: Any) -> Any:
    for layer in range(layers):
        out = step.attention(q, k, v, layer=layer)
    return out


def _step(be: Backend[Any], model: Any, caches: Any, count: int, *arguments: Any) -> Any:
    with be.cache_step(caches, count) as step:
        return model(step, *arguments)


def _check(be: Backend[Any], work: Workload) -> None:
    """Two short requests through one layer, so that an emulator can do it too."""
    keys = _PAGE_SIZE + 1
    q, k, v = work._replace(batch=2, keys=keys).inputs(_DTYPE)
    cache = be.create_cache(2, work.kv_heads, keys, work.head_dim, dtype=_DTYPE)
    be.update_cache(cache, be.asarray(k[:, :, :-1]), be.asarray(v[:, :, :-1]))
    newest = [be.asarray(x[:, :, -1:].swapaxes(0, 2)) for x in (q, k, v)]
    compiled = be.compile(_model)
    for name in ("traced", "replayed"):  # The trace runs each op as an eager call does.
        out = _step(be, compiled, be.clone_cache(cache), 1, 1, *newest)
        Answer(q, k, v).check(name, be.to_numpy(out).swapaxes(0, 2))


def decoder(rig: Rig, work: Workload) -> Callable[..., Callable[[], None]]:
    """Calling the result starts a set of requests, and gives a function that takes one step.
    With `is_replayed`, that runs the layers under `be.compile`.

    The requests share a prompt, of which each keeps a different length, from all of it to a few
    tokens. So in a large batch some request starts a page at every step.
    """
    be, heads, dim = rig.backend, work.kv_heads, work.head_dim
    page_bytes = LAYERS * _PAGE_SIZE * heads * 2 * dim * 2
    max_bytes = (work.keys // _PAGE_SIZE + 2 * work.batch + 2) * page_bytes
    root = be.create_cache(
        1, heads, work.keys + _STEPS, dim, dtype=_DTYPE, num_layers=LAYERS, max_bytes=max_bytes
    )
    prompt = be.full((1, heads, work.keys, dim), 0, _DTYPE)
    rig.send(_step(be, _model, root, work.keys, LAYERS, prompt, prompt, prompt))
    newest = work._replace(keys=1).inputs(_DTYPE)
    q, k, v = (be.asarray(np.ascontiguousarray(x.swapaxes(0, 2))) for x in newest)
    requests: list[Any] = []
    compiled = be.compile(_model)

    def start(is_replayed: bool = False) -> Callable[[], None]:
        def step() -> None:
            rig.send(_step(be, compiled if is_replayed else _model, requests, 1, LAYERS, q, k, v))

        requests[:] = [be.clone_cache(root) for _ in range(work.batch)]
        lengths = np.linspace(work.keys, 8, work.batch).astype(int).tolist()
        for request, length in zip(requests, lengths, strict=True):
            be.truncate_cache(request, length)
        step()  # This one copies each request's last page, as only a first step does.
        return step

    return start


def _measure(rig_for: RigFor, bench: Bench, work: Workload) -> Measurement:
    """The calling thread's CPU time. A layer's share of opening and closing the step counts."""
    _check(bench.backend, work)
    rounds: dict[bool, list[float]] = {False: [], True: []}
    with rig_for(bench.backend) as rig:
        start = decoder(rig, work)
        for _ in range(bench.rounds + 1):
            for is_replayed, times in rounds.items():
                step, began = start(is_replayed), time.thread_time()
                for _ in range(_STEPS - 1):
                    step()
                times.append((time.thread_time() - began) / (_STEPS - 1))
    eager, replayed = (statistics.median(times[1:]) for times in rounds.values())
    seconds = {"a step": eager, "a layer": eager / LAYERS, "a layer, replayed": replayed / LAYERS}
    return Measurement(seconds, {})


def suite(rig_for: RigFor, stand_in: str) -> Suite:
    """`rig_for(backend)` is a context manager. `stand_in` names what it does, for the title."""
    title = f"Host time to store and attend in a bfloat16 step of {LAYERS} layers, {stand_in}"
    return Suite(title, WORKLOADS, partial(_measure, rig_for))
