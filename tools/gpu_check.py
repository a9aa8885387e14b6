"""Runs the conformance kit and then the benchmarks on each real GPU backend, and saves the JSON.

It needs no network, and anyattn need not be installed: the checkout is used as it stands.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
FAMILIES = "cuda", "metal", "webgpu"
KIT_SHARE = 0.6
"""Of a backend's time, the most that the kit may take."""
MOST_JOBS = 14

_SURVEY = """
import json, sys, anyattn, anyattn.benches.report
try:
    be = anyattn.get_backend(sys.argv[1])
except anyattn.BackendUnavailableError as error:
    sys.exit(str(error))
suites, _ = anyattn.benches.report.catalogue(be.name)
names = [name for name, suite in suites.items() if suite.by_default]
print(json.dumps({"device": be.device, "emulated": be.emulated, "suites": names}))
"""


def stage(folder: Path) -> None:
    """Make `folder` look as if the checkout were installed in it, by links."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, package = settings["project"], folder / "anyattn"
    package.mkdir()
    for name, source in settings["tool"]["setuptools"]["package-dir"].items():
        for path in (ROOT / source).iterdir() if name == "anyattn" else [ROOT / source]:
            (package / path.name).symlink_to(path)
    record = folder / f"anyattn-{project['version']}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: anyattn\nVersion: {project['version']}\n"
    )
    backends = project["entry-points"]["anyattn.backends"]
    lines = (f"{name} = {factory}\n" for name, factory in backends.items())
    (record / "entry_points.txt").write_text("[anyattn.backends]\n" + "".join(lines))


class Checker:
    def __init__(self, staged: Path, out: Path, resumes: bool = False) -> None:
        self.staged, self.out, self.resumes, self.faults = staged, out, resumes, 0

    def python(self, deadline: float, *args: str) -> tuple[Any, str]:
        """The JSON that a child prints, or else None and what went wrong."""
        if (seconds := deadline - time.monotonic()) <= 0:
            return None, "no time was left"
        paths = filter(None, (str(self.staged), os.environ.get("PYTHONPATH")))
        # The kit's processes would each start a BLAS thread for every core.
        environment = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(paths)}
        # A kernel that fails its check on first use only warns, and the fallback would then pass.
        environment.setdefault("PYTHONWARNINGS", "error:anyattn's")
        environment.setdefault("MLX_ENABLE_TF32", "0")  # Or an M5 would round float32 products.
        with tempfile.TemporaryFile("w+") as printed, tempfile.TemporaryFile("w+") as errors:
            child = subprocess.Popen(
                [sys.executable, *args],
                cwd=self.staged,
                env=environment,
                stdout=printed,
                stderr=errors,
                start_new_session=True,
            )
            try:
                child.wait(seconds)
            except subprocess.TimeoutExpired:
                return None, f"stopped after {seconds:.0f} s"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)  # With the processes that it started.
                child.wait()
            printed.seek(0)
            errors.seek(0)
            try:
                return json.load(printed), ""
            except json.JSONDecodeError:
                return None, errors.read()[-3000:].strip() or f"exit status {child.returncode}"

    def save(self, name: str, data: Any) -> None:
        self.out.mkdir(parents=True, exist_ok=True)
        draft = self.out / f"{name}.partial"  # So that being killed never leaves half a report.
        draft.write_text(json.dumps(data, indent=2))
        draft.replace(self.out / name)

    def fault(self, what: str) -> None:
        self.faults += 1
        print(f"  FAILED {what}", flush=True)

    def conformance(self, name: str, deadline: float, pattern: str) -> None:
        # Much of the time goes on compiling kernels, which processes share through a disk cache.
        jobs = str(min(os.cpu_count() or 1, MOST_JOBS))
        command = "-m", "anyattn", "conformance", name, "--json", "--jobs", jobs, "-k", pattern
        # The kit stops itself a little early, so that what has run is still reported.
        limit = f"{max(0.9 * (deadline - time.monotonic()), 0.1):.1f}"
        report, error = self.python(deadline, *command, "--max-seconds", limit)
        self.save(f"{name}-conformance.json", report or {"error": error})
        if report is None:
            return self.fault(f"conformance: {error}")
        print(f"  conformance in {report['seconds']:.0f} s: {report['counts']}", flush=True)
        if report["stopped"]:
            self.fault(f"conformance: {report['not_run']} runs were left, as {report['stopped']}")
        for run in [run for run in report["runs"] if run["status"] == "failed"][:20]:
            self.fault(f"{run['id']}: {run['message'][-500:]}")

    def bench(self, name: str, deadline: float, suites: list[str]) -> None:
        """Each suite has a process, so one that fails or runs out of time loses no other's rows."""
        whole: dict[str, Any] = {"titles": {}, "suites": {}, "errors": {}}
        if self.resumes and (earlier := self.out / f"{name}-bench.json").exists():
            whole = json.loads(earlier.read_text()) | {"errors": {}}
        for suite in [suite for suite in suites if suite not in whole["suites"]]:
            command = "-m", "anyattn", "bench", "--backend", name, "--json", "--rounds", "3", suite
            started = time.monotonic()
            report, error = self.python(deadline, *command)
            if report is None:
                whole["errors"][suite] = error
                self.fault(f"bench {suite}: {error}")
            else:
                whole |= report | {key: whole[key] | report[key] for key in ("titles", "suites")}
                print(f"  bench {suite} in {time.monotonic() - started:.0f} s", flush=True)
                for row in report["suites"][suite]:
                    numbers = (row["ratios"] | row["figures"]).items()
                    listed = ", ".join(f"{key} {x:.3g}" for key, x in numbers)
                    print(f"    {row['work']}: {listed}", flush=True)
            self.save(f"{name}-bench.json", whole)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", help="by default, every real GPU backend here")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--seconds", type=float, default=570, help="for everything together")
    parser.add_argument("-k", default="", metavar="TEXT", help="only the kit's runs with TEXT")
    parser.add_argument("--suites", nargs="*", help="only these benchmark suites")
    parser.add_argument("--no-kit", action="store_true", help="only the benchmarks")
    parser.add_argument("--no-bench", action="store_true", help="only the kit, with all the time")
    parser.add_argument("--resume", action="store_true", help="keep the suites saved in --out")
    options = parser.parse_args()
    end = time.monotonic() + options.seconds

    with tempfile.TemporaryDirectory() as folder:
        stage(Path(folder))
        checker, usable = Checker(Path(folder), options.out, options.resume), {}
        for name in options.backends or FAMILIES:
            facts, error = checker.python(end, "-c", _SURVEY, name)
            if facts is None and options.backends:
                checker.fault(f"{name}: {error}")
            elif facts is None or (facts["emulated"] and not options.backends):
                print(f"{name} is left out: {error or facts['device'] + ' is no real GPU'}")
            else:
                usable[name] = facts
        for done, (name, facts) in enumerate(usable.items()):
            print(f"{name} on {facts['device']}", flush=True)
            now = time.monotonic()
            # cuda has the most to compile, so it gets a triple share.
            shares = [3 if each == "cuda" else 1 for each in list(usable)[done:]]
            seconds = (end - now) * shares[0] / sum(shares)
            if not options.no_kit:
                share = 1 if options.no_bench else KIT_SHARE
                checker.conformance(name, now + seconds * share, options.k)
            suites = facts["suites"] if options.suites is None else options.suites
            if not options.no_bench:
                checker.bench(name, now + seconds, suites)
    print(f"The reports are in {options.out}" if usable else "There is no GPU backend to check")
    return 0 if usable and not checker.faults else 1


if __name__ == "__main__":
    sys.exit(main())
