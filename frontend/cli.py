"""The `anyattn` command."""

import json
import os
import time
from contextlib import closing
from functools import partial
from importlib.metadata import version
from typing import IO, Any

import click
from tqdm import tqdm

from . import demo as demonstration
from .backend_api import AnyAttnError
from .benches import report as bench_report
from .benches.suites import SUITES, Bench
from .conformance import cases
from .conformance.isolation import IsolatedBackend
from .conformance.report import Report
from .conformance.runner import FAILED, PASSED, runs
from .registry import get_backend, list_backends
from .targets import load_target

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except AnyAttnError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands)
@click.version_option(package_name="anyattn")
def main() -> None:
    """Attention, KV caches and the tensor ops around them, on any backend."""


@main.command()
@json_option
def info(as_json: bool) -> None:
    """List the backends, and say why any can't be used."""
    backends, lines = [], [f"anyattn {version('anyattn')}"]
    for status in list_backends():
        facts: dict[str, Any] = {"reason": status.reason, "install": status.install}
        heading = "not usable"
        if status.usable:
            be = get_backend(status.name)
            heading = f"usable, on {be.device}{' (emulated)' if be.emulated else ''}"
            facts = {**be.details, "dtypes": sorted(be.dtypes), "kernels": be.kernels("attention")}
        backends.append(status._asdict() | facts)
        lines += ["", f"{status.name}: {heading}"]
        for name, fact in facts.items():
            if fact:
                lines.append(f"  {name}: {fact if isinstance(fact, str) else ', '.join(fact)}")
    data = {"version": version("anyattn"), "backends": backends}
    click.echo(json.dumps(data, indent=2) if as_json else "\n".join(lines))


@main.command()
@json_option
def demo(as_json: bool) -> None:
    """Run prefill and cached decode on each usable backend."""
    # With none usable, asking for the default one gives the reason.
    names = [status.name for status in list_backends() if status.usable] or [get_backend().name]
    stages = [stage for name in names for stage in demonstration.run(get_backend(name))]
    if as_json:
        click.echo(json.dumps([stage._asdict() for stage in stages], indent=2))
    else:
        click.echo(
            f"Causal attention over a KV cache: {demonstration.PROMPT} tokens, then one at a time\n"
        )
        click.echo(f"{'backend':16}{'stage':9}{'kernel':10}{'error vs float64':18}time")
        for backend, stage, kernel, error, seconds in stages:
            click.echo(f"{backend:16}{stage:9}{kernel:10}{error:<18.1e}{seconds * 1e3:.2f} ms")
    if wrong := [stage for stage in stages if not stage.error <= demonstration.TOLERANCE]:
        raise click.ClickException(f"{wrong[0].backend} gave a wrong {wrong[0].stage} result")


@main.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--backend", help="The backend to measure. The peers run on the CPU.")
@click.option(
    "--threads", type=click.IntRange(1), help="For every contender. Default: as `info` says."
)
@click.option(
    "--rounds", type=click.IntRange(1), default=7, show_default=True, help="Turns for each."
)
@json_option
def bench(
    suites: tuple[str, ...], backend: str | None, threads: int | None, rounds: int, as_json: bool
) -> None:
    """Time attention beside torch and onnxruntime. By default every suite runs."""
    if threads is not None:
        os.environ["ANYATTN_NUM_THREADS"] = str(threads)
    threads = int(get_backend("cpu").details["threads"])
    report = bench_report.run(Bench(get_backend(backend), threads, rounds), suites or list(SUITES))
    click.echo(json.dumps(report, indent=2) if as_json else bench_report.text(report))


@main.command()
@click.argument("target")
@click.option(
    "-k", "pattern", default="", metavar="TEXT", help="Only the runs whose name has TEXT."
)
@click.option("--full", is_flag=True, help="Add the slower cases.")
@click.option("--large", is_flag=True, help="Add the cases that need 10 GiB of memory.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=120,
    show_default=True,
    help="Seconds after which a run counts as hung.",
)
@click.option(
    "--jobs", type=click.IntRange(1, 64), default=2, show_default=True, help="Processes at once."
)
@click.option(
    "--junit", type=click.File("wb", lazy=False), help="Write JUnit XML to this file too."
)
@json_option
def conformance(
    target: str,
    pattern: str,
    full: bool,
    large: bool,
    timeout: float,
    jobs: int,
    junit: IO[bytes] | None,
    as_json: bool,
) -> None:
    """Prove a backend against float64. TARGET is its name, or module:factory."""
    started = time.perf_counter()
    with closing(IsolatedBackend(partial(load_target, target), timeout, jobs)) as backend:
        every = (
            run for case in cases(full=full, large=large) for run in runs(backend.profile, case)
        )
        chosen = [run for run in every if pattern in str(run)]
        if not chosen:
            raise click.UsageError(
                f"-k {pattern!r} matches nothing; runs have names like ops/relu/tails"
            )
        outcomes = dict(
            tqdm(backend.outcomes(chosen), total=len(chosen), unit="run", leave=False, disable=None)
        )
    report = Report(target, backend.profile, outcomes, time.perf_counter() - started)
    click.echo(json.dumps(report.data(), indent=2) if as_json else report.text())
    if junit is not None:
        junit.write(report.junit())
    if report.counts[FAILED] or not report.counts[PASSED]:
        raise SystemExit(1)
