"""Runs suites, and lays the results out as data or as Markdown tables."""

import platform
import re
import statistics
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits
from tqdm import tqdm

from . import peers
from .suites import SUITES, Bench


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return found[1] if found else platform.processor() or platform.machine()


def run(bench: Bench, names: Sequence[str]) -> dict[str, Any]:
    be = bench.backend
    packages = "anyattn", "numpy", *peers.installed()
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    jobs = [(name, work) for name in rows for work in SUITES[name].workloads]
    with threadpool_limits(bench.threads):
        for name, work in tqdm(jobs, unit="shape", leave=False, disable=None):
            rows[name].append({"work": str(work), **SUITES[name].measure(bench, work)._asdict()})
    return {
        "backend": {"name": be.name, "device": be.device, "emulated": be.emulated, **be.details},
        "processor": _processor(),
        "threads": bench.threads,
        "versions": {package: version(package) for package in packages},
        "suites": rows,
    }


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-4 else f"{seconds * 1e3:.4g} ms"


def _table(rows: list[dict[str, Any]]) -> list[str]:
    times, ratios = list(rows[0]["seconds"]), list(rows[0]["ratios"])
    cells = [["work (Hq/Hkv x D, tokens)", *times, *ratios]]
    for row in rows:
        figures = [f"{ratio:.2f}x" for ratio in row["ratios"].values()]
        cells.append([row["work"], *map(_duration, row["seconds"].values()), *figures])
    if ratios and len(rows) > 1:
        means = (statistics.geometric_mean(row["ratios"][name] for row in rows) for name in ratios)
        cells.append(["geometric mean", *[""] * len(times), *(f"{mean:.2f}x" for mean in means)])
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
    if not {"torch", "onnxruntime"} <= set(report["versions"]):
        lines.append('Peers are missing. In a checkout: pip install ".[bench]"')
    for name, rows in report["suites"].items():
        lines += ["", SUITES[name].title, "", *_table(rows)]
    return "\n".join(lines)
