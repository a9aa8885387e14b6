"""Updates docs/support.md from JSON reports of `anyattn conformance`: a column for each."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from anyattn import TensorOps
from anyattn.backend_api.ops import KERNEL_OPS

PAGE = Path(__file__).parent.parent / "docs/support.md"
HEADER = """\
# Support

This table shows what passes the quick tier of the [conformance kit](conformance.md), for each op
and backend. `make support` writes it, and `make test-all` checks it against the kit's results.

- A cell lists the op's kernels in the order in which they are tried. A kernel passes in every dtype
  that the fallback does, unless brackets name fewer.
- "fallback" is anyattn's generic code, which runs the calls that no kernel takes.
- "built in" marks a basic op that needs no kernel, because it uses the backend's own array
  operations directly. For example, `matmul` is NumPy's on `cpu`, torch's on `cuda`, MLX's on
  `metal` and a shader on `webgpu`.
"""


def _cell(op: str, runs: list[dict[str, Any]]) -> str:
    if any(run["status"] == "failed" for run in runs):
        return "**fails**"
    passed: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        dtypes = passed[run["kernel"]]
        if run["status"] == "passed":
            dtypes.add(run["dtype"])
    if op in vars(TensorOps) and op not in KERNEL_OPS and passed["fallback"]:
        return "built in"
    return ", ".join(
        kernel if dtypes == passed["fallback"] else f"{kernel} ({' '.join(sorted(dtypes))})"
        for kernel, dtypes in passed.items()
        if dtypes
    )


def _rows(page: str) -> list[list[str]]:
    lines = (line for line in page.splitlines() if line.startswith("| "))
    return [line[2:-2].split(" | ") for line in lines]


def updated(page: str, report: dict[str, Any]) -> str:
    """The page with one backend's column added or replaced."""
    if report.get("stopped"):
        raise ValueError(f"the report is partial, because {report['stopped']}")
    (_, *names), _, *body = _rows(page)
    columns = {name: {row[0]: row[i] for row in body} for i, name in enumerate(names, 1)}
    backend = report["backend"]
    heading = backend["name"]
    if backend["emulated"] and "emulated" not in heading:
        heading += " (emulated)"
    runs = [run for run in report["runs"] if run["kernel"] != "checks"]
    own = columns[heading.replace("|", "\\|")] = {
        f"`{op}`": _cell(op, [run for run in runs if run["op"] == op]).replace("|", "\\|")
        for op in backend["kernels"]
    }
    names = sorted(columns)
    rows = [["op", *names], ["---"] * (1 + len(names))]
    rows += [[op, *(columns[name].get(op, "not run") for name in names)] for op in own]
    return HEADER + "\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        PAGE.write_text(updated(PAGE.read_text(), json.loads(Path(path).read_text())))
