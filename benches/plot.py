"""Speed and memory against length, as a picture."""

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from ..backend_api import Backend
from . import peers, report
from .memory import PeakMemory
from .suites import SUITES, Bench
from .timing import race
from .workloads import Host, Workload

MODEL = Workload("SmolLM2-135M", 9, 3, 64, 8192, 8192, causal=True)
_MATMUL_DTYPES = {"cuda": "bfloat16", "metal": "float16"}  # As their first suites have it.

Factory = Callable[[], Backend[Any]]


def _operations(work: Workload) -> float:
    """Of the two matmuls, over the scores that are visible."""
    scores = work.queries * (work.keys + 1) / 2 if work.causal else work.queries * work.keys
    return 4 * work.batch * work.q_heads * work.head_dim * scores


def _matmul_rate(bench: Bench, size: int) -> float:
    """The most that this machine is seen to do, in operations a second."""
    be = bench.backend
    x = np.random.default_rng(0).standard_normal((size, size), np.float32)
    matrix = be.asarray(x, _MATMUL_DTYPES.get(be.name, "float32"))
    products = {  # On cpu they are different kernels, and BLAS may not know a new processor.
        "matmul": lambda: be.synchronize(be.matmul(matrix, matrix)),
        "linear": lambda: be.synchronize(be.linear(matrix, matrix)),
    }
    with threadpool_limits(bench.threads):
        return 2 * size**3 / min(min(race(products, 1).values()) for _ in range(2 * bench.rounds))


def _memory(factory: Factory, who: str, threads: int, sweep: Sequence[Workload]) -> list[float]:
    """MiB for each length, the output included. It needs a fresh process, with no spare heap."""

    def prepared(q: Host, k: Host, v: Host) -> Callable[[], Any]:
        causal = sweep[0].causal
        if who != "anyattn":
            attend = peers.installed()[who](q, k, v, causal, threads)
            assert attend is not None  # Every peer has float32.
            return attend
        be = factory()
        return partial(be.attention, *map(be.asarray, (q, k, v)), causal=causal)

    inputs = [work.inputs() for work in sweep]  # Kept, since freeing any would hide a later rise.
    calls = [prepared(*each) for each in inputs]
    prepared(*sweep[0]._replace(queries=16, keys=16).inputs())()  # Threads and kernels load here.
    memory, peaks = PeakMemory(), []
    while calls:  # A peer's arena goes with its call.
        peaks.append(memory.during(calls.pop(0))[1])
    return peaks


def measure(bench: Bench, factory: Factory, longest: Workload) -> dict[str, Any]:
    """The report of the backend's first suite at halving lengths, with what else `draw` needs."""
    lengths = sorted({max(1, longest.keys >> n) for n in range(6)})
    sweep = [longest._replace(queries=min(n, longest.queries), keys=n) for n in lengths]
    suites, _ = report.catalogue(bench.backend.name)
    result = report.run(bench, list(suites)[:1], sweep)
    (rows,) = result["suites"].values()
    rates = {
        who: [
            _operations(work) / row["seconds"][who] for work, row in zip(sweep, rows, strict=True)
        ]
        for who in rows[0]["seconds"]
        if all(who in row["seconds"] for row in rows)
    }
    memory = {}
    for who in tqdm(rates if suites is SUITES else (), "memory", leave=False, disable=None):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            memory[who] = fresh.submit(_memory, factory, who, bench.threads, sweep).result()
    limit = _matmul_rate(bench, min(max(longest.keys // 4, 256), 8192))
    plot = {"work": str(longest), "lengths": lengths, "rates": rates, "limit": limit}
    return result | {"plot": plot | {"MiB": memory}}


def draw(result: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    plot, backend = result["plot"], result["backend"]
    lengths, panels = plot["lengths"], 2 if plot["MiB"] else 1
    figure = Figure(figsize=(max(7, 5 * panels), 4), layout="constrained")
    speed, *others = axes = figure.subplots(1, panels, squeeze=False)[0]
    for who, rates in plot["rates"].items():
        speed.plot(lengths, np.divide(rates, 1e9), "o-", label=who)
    speed.axhline(plot["limit"] / 1e9, color="gray", linestyle="--", label="a large matmul")
    speed.set(title="Speed (higher is better)", ylabel="GFLOP/s")
    speed.set_ylim(0, speed.get_ylim()[1] * 1.3)  # Room for the legend.
    speed.legend(loc="upper left", ncols=2, fontsize="small")
    for memory in others:
        for who, peaks in plot["MiB"].items():
            memory.plot(lengths, np.maximum(peaks, 1), "o-", label=who)  # Less is noise.
        memory.set(title="Peak memory, with the output (lower is better)", ylabel="MiB, at least 1")
        memory.set_yscale("log")
        memory.yaxis.set_major_formatter("{x:g}")
        memory.legend(fontsize="small")
    for each in axes:
        each.set_xscale("log", base=2)
        each.set_xticks(lengths, map(str, lengths))
        each.set_xlabel("tokens")
        each.grid(alpha=0.3)
    device = f"{result['processor']}, {result['threads']} threads"
    device = device if backend["device"] == "cpu" else backend["device"]
    where = f"{backend['name']}{' (emulated)' if backend['emulated'] else ''} on {device}"
    figure.suptitle(f"{plot['work']}\n{where}", fontsize="medium", parse_math=False)
    figure.savefig(path, dpi=110)
