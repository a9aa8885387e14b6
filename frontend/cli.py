"""The `anyattn` command."""

import json
import os
import time
from contextlib import closing
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import click
from tqdm import tqdm

from . import demo as demonstration
from .backend_api import AnyAttnError
from .benches import plot
from .benches import report as bench_report
from .benches.suites import Bench
from .benches.workloads import Workload
from .conformance import cases
from .conformance.coverage import idle_kernels
from .conformance.isolation import IsolatedBackend
from .conformance.report import Report
from .conformance.runner import FAILED, PASSED, runs
from .registry import get_backend, list_backends
from .targets import load_target

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")


def _shape(text: str) -> Workload:
    sizes = text.split(",")
    if len(sizes) != 6 or not all(x.strip().isdecimal() and 0 < int(x) < 2**31 for x in sizes):
        raise ValueError(f"{text!r} must be six positive whole numbers, such as 1,32,8,512,512,128")
    batch, q_heads, kv_heads, queries, keys, dim = map(int, sizes)
    if q_heads % kv_heads:
        raise ValueError(f"Hkv is {kv_heads}; it must divide Hq, {q_heads}")
    return Workload("heads", q_heads, kv_heads, dim, queries, keys, batch=batch)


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
@click.argument("backends", nargs=-1)
@json_option
def demo(backends: tuple[str, ...], as_json: bool) -> None:
    """Try prefill and decode on BACKENDS, or on each usable one."""
    # cpu is always asked for, so that a bad setting of its own is reported.
    names = backends or [x.name for x in list_backends() if x.usable or x.name == "cpu"]
    chosen = [get_backend(name) for name in names]
    stages = [stage for be in chosen for stage in demonstration.run(be)]
    if as_json:
        click.echo(json.dumps([stage._asdict() for stage in stages], indent=2))
    else:
        click.echo(
            f"Causal attention over a KV cache: {demonstration.PROMPT} tokens, then one at a time\n"
        )
        click.echo(f"{'backend':15} {'stage':8} {'kernel':12} {'error vs float64':17} time")
        for backend, stage, kernel, error, seconds, emulated in stages:
            timed = f"{seconds * 1e3:.2f} ms{' (emulated)' if emulated else ''}"
            click.echo(f"{backend:15} {stage:8} {kernel:12} {error:<17.1e} {timed}")
    if wrong := [stage for stage in stages if not stage.error <= demonstration.TOLERANCE]:
        raise click.ClickException(f"{wrong[0].backend} gave a wrong {wrong[0].stage} result")


@main.command()
@click.argument("suites", nargs=-1)
@click.option("--backend", help="The backend to measure, which decides the suites and peers.")
@click.option(
    "--threads", type=click.IntRange(1), help="For every contender. Default: as `info` says."
)
@click.option(
    "--rounds", type=click.IntRange(1), default=7, show_default=True, help="Turns for each."
)
@click.option(
    "--shape",
    "shapes",
    type=_shape,
    multiple=True,
    metavar="B,Hq,Hkv,L,S,D",
    help="Your own sizes, in place of a suite's. It can be given several times.",
)
@click.option("--causal", is_flag=True, help="Your shapes have a causal mask.")
@click.option(
    "--plot",
    "picture",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Draw speed and memory against length, up to your shape's, into a .png, .svg or .pdf.",
)
@json_option
def bench(
    suites: tuple[str, ...],
    backend: str | None,
    threads: int | None,
    rounds: int,
    shapes: tuple[Workload, ...],
    causal: bool,
    picture: Path | None,
    as_json: bool,
) -> None:
    """Time attention beside its peers. With no SUITES, all the usual ones run."""
    if causal and not shapes:
        raise click.UsageError("--causal goes with --shape")
    if picture is not None:
        if suites or len(shapes) > 1:
            raise click.UsageError("--plot takes no SUITES, and at most one --shape")
        if picture.suffix not in (".png", ".svg", ".pdf") or not picture.parent.is_dir():
            raise click.UsageError("--plot needs a .png, .svg or .pdf in a folder that exists")
    if threads is not None:
        os.environ["ANYATTN_NUM_THREADS"] = str(threads)
    runner = Bench(get_backend(backend), int(get_backend("cpu").details["threads"]), rounds)
    own = [work._replace(causal=causal) for work in shapes]
    try:
        if picture is None:
            report = bench_report.run(runner, suites, own)
        else:
            import_module("matplotlib")  # Before the minutes of measuring, not after.
            report = plot.measure(runner, partial(get_backend, backend), (own or [plot.MODEL])[0])
            plot.draw(report, picture)
    except ModuleNotFoundError as error:
        raise click.ClickException(f'{error}; in a checkout, pip install ".[bench]"') from error
    except (AssertionError, MemoryError, OSError) as error:
        raise click.ClickException(str(error) or "out of memory") from error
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
    outcomes |= dict(idle_kernels(backend.profile, outcomes))
    report = Report(target, backend.profile, outcomes, time.perf_counter() - started)
    click.echo(json.dumps(report.data(), indent=2) if as_json else report.text())
    if junit is not None:
        junit.write(report.junit())
    if report.counts[FAILED] or not report.counts[PASSED]:
        raise SystemExit(1)
