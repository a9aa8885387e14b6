"""Runs suites, and lays the results out as data or as Markdown tables."""

import platform
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits
from tqdm import tqdm

from ..backend_api import ArgumentError
from .suites import SUITES, Bench, Suite
from .workloads import Workload


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return found[1] if found else platform.processor() or platform.machine()


def catalogue(backend: str) -> tuple[Mapping[str, Suite], Sequence[str]]:
    """A backend's suites, and the packages that they use. A plug-in gets those of cpu."""
    family = backend.removesuffix("-emulated")
    if family not in ("cuda", "metal", "webgpu"):
        return SUITES, ("torch", "onnx", "onnxruntime")
    module = import_module(f".gpu.{family}", __package__)
    return module.SUITES, module.PACKAGES


def _workloads(name: str, suite: Suite, shapes: Sequence[Workload]) -> Sequence[Workload]:
    """The user's shapes, if there are any, in place of the suite's own."""
    if not suite.takes_shapes:
        if shapes:
            raise ArgumentError(f"{name} doesn't time attention, so it takes no --shape")
        return suite.workloads
    if all(work.causal for work in suite.workloads):
        shapes = [work._replace(causal=True) for work in shapes]
    if any(work.causal and work.queries != work.keys for work in shapes):
        raise ArgumentError(
            f"a causal shape for {name} must have L equal to S, since the peers align the "
            "mask top-left; one query sees every key without --causal"
        )
    return shapes or suite.workloads


def run(bench: Bench, names: Sequence[str], shapes: Sequence[Workload] = ()) -> dict[str, Any]:
    be = bench.backend
    suites, peers = catalogue(be.name)
    if unknown := [name for name in names if name not in suites]:
        raise ArgumentError(f"{be.name} has no suite {unknown[0]!r}; it has {', '.join(suites)}")
    packages = [name for name in ("anyattn", "numpy", *peers) if any(distributions(name=name))]
    if not names:  # The first suite is the plainest, and takes any shape.
        names = list(suites)[:1] if shapes else [name for name in suites if suites[name].by_default]
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    jobs = [(name, work) for name in rows for work in _workloads(name, suites[name], shapes)]
    with threadpool_limits(bench.threads):
        for name, work in tqdm(jobs, unit="shape", leave=False, disable=None):
            parts = suites[name].measure(bench, work)._asdict().items()
            rows[name].append({"work": str(work), **{key: dict(x) for key, x in parts}})
    return {
        "backend": {"name": be.name, "device": be.device, "emulated": be.emulated, **be.details},
        "processor": _processor(),
        "threads": bench.threads,
        "versions": {package: version(package) for package in packages},
        "missing": [name for name in peers if name not in packages],
        "titles": {name: suites[name].title for name in rows},
        "suites": rows,
    }


def _duration(seconds: float) -> str:
    if seconds >= 9.9995:
        return f"{seconds:.4g} s"
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-4 else f"{seconds * 1e3:.4g} ms"


def _table(rows: list[dict[str, Any]]) -> list[str]:
    forms: dict[str, Callable[[float], str]] = {
        "seconds": _duration,
        "ratios": "{:.2f}x".format,
        "figures": "{:.3g}".format,
    }
    # A peer may be unable to run some shapes.
    columns = list(dict.fromkeys((kind, x) for kind in forms for row in rows for x in row[kind]))
    is_attention = re.search(r"\d/\d+x\d", rows[0]["work"])
    heading = "work (Hq/Hkv x D, tokens)" if is_attention else "work"
    cells = [[heading, *(name for _, name in columns)]]
    for row in rows:
        own = (forms[kind](row[kind][x]) if x in row[kind] else "" for kind, x in columns)
        cells.append([row["work"], *own])
    means = [
        forms[kind](statistics.geometric_mean(row[kind][x] for row in rows if x in row[kind]))
        if kind == "ratios"
        else ""
        for kind, x in columns
    ]
    if any(means) and len(rows) > 1:
        cells.append(["geometric mean", *means])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells]


def text(report: dict[str, Any]) -> str:
    backend = report["backend"]
    lines = [
        f"{backend['name']} on {backend['device']}{' (emulated)' if backend['emulated'] else ''}",
        f"{report['processor']}, {report['threads']} threads",
        ", ".join(f"{package} {number}" for package, number in report["versions"].items()),
    ]
    if report["missing"]:
        lines.append(f"Peers are missing: pip install {' '.join(report['missing'])}")
    for name, rows in report["suites"].items():
        lines += ["", report["titles"][name], "", *_table(rows)]
    return "\n".join(lines)
