"""Writes docs/support.md from the JSON reports of `anyattn conformance`, one for each backend."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

HEADER = """\
# Support

What passes the quick tier of the [conformance kit](conformance.md), for each op and backend.
Kernels stand in the order tried. A kernel passes in every dtype that the fallback does, unless
brackets name fewer. `make support` writes this page, and a test holds it to the kit's results.
"""


def _cell(runs: list[dict[str, Any]]) -> str:
    if any(run["status"] == "failed" for run in runs):
        return "**fails**"
    passed: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        dtypes = passed[run["kernel"]]
        if run["status"] == "passed":
            dtypes.add(run["dtype"])
    return ", ".join(
        kernel if dtypes == passed["fallback"] else f"{kernel} ({' '.join(sorted(dtypes))})"
        for kernel, dtypes in passed.items()
        if dtypes
    )


def page(reports: list[dict[str, Any]]) -> str:
    backends = [report["backend"] for report in reports]
    rows = [["op", *(each["name"] + " (emulated)" * each["emulated"] for each in backends)]]
    rows.append(["---"] * len(rows[0]))
    for op in backends[0]["kernels"]:
        by_backend = (
            [run for run in report["runs"] if run["op"] == op and run["kernel"] != "checks"]
            for report in reports
        )
        rows.append([f"`{op}`", *map(_cell, by_backend)])
    escaped = ([cell.replace("|", "\\|") for cell in row] for row in rows)
    return HEADER + "\n" + "".join(f"| {' | '.join(row)} |\n" for row in escaped)


if __name__ == "__main__":
    sys.stdout.write(page([json.loads(Path(path).read_text()) for path in sys.argv[1:]]))
