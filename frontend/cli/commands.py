"""The subcommands and their options."""

import json
import math
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from importlib import import_module
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import IO, Any

import click

from ..backend_api import AnyAttnError
from ..backend_api.kernels import FALLBACK
from ..benches import plot
from ..benches import report as bench_report
from ..benches.suites import Bench
from ..benches.workloads import Workload
from ..conformance import cases
from ..conformance.case import Case
from ..conformance.isolation import IsolatedBackend
from ..conformance.last_failed import LastFailed
from ..conformance.long_run import Stop, run_all
from ..conformance.report import Report
from ..conformance.runner import Profile, Run, runs
from ..conformance.smoke import smoke_cases
from ..runtime.registry import get_backend, list_backends
from . import demo as demonstration
from .targets import load_target

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")


def _shape(text: str) -> Workload:
    sizes = text.split(",")
    if len(sizes) != 6 or not all(x.strip().isdecimal() and 0 < int(x) < 2**31 for x in sizes):
        raise ValueError(f"{text!r} must be six positive whole numbers, such as 1,32,8,512,512,128")
    batch, q_heads, kv_heads, queries, keys, dim = map(int, sizes)
    if q_heads % kv_heads:
        raise ValueError(f"Hkv is {kv_heads}; it must divide Hq, {q_heads}")
    if batch * max(q_heads * queries, kv_heads * keys) * dim * 8 > sys.maxsize:
        raise ValueError(f"{text!r} has an input that is too large for any machine to allocate")
    return Workload("heads", q_heads, kv_heads, dim, queries, keys, batch=batch)


@contextmanager
def _without_usage() -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        raise click.UsageError(error.format_message()) from error


class _OneLineErrors(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _without_usage():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _without_usage():
            return super().invoke(ctx)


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


@main.command(cls=_OneLineErrors)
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
    except RuntimeError as error:
        # torch and MLX have no MemoryError, so only the text tells a shape that is too large.
        if not re.search("out of memory|allocate", str(error)):
            raise
        raise click.ClickException(" ".join(str(error).split())) from error
    click.echo(json.dumps(report, indent=2) if as_json else bench_report.text(report))


class _Seconds(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        seconds = super().convert(value, param, ctx)
        if math.isnan(seconds):  # It compares as within any range.
            self.fail("nan is not a number of seconds.", param, ctx)
        return seconds


def _chosen_runs(profile: Profile, tier: list[Case], pattern: str, kernel: str | None) -> list[Run]:
    names = dict.fromkeys([*chain(*profile.kernels.values()), FALLBACK])
    if kernel is not None and kernel not in names:
        raise click.UsageError(f"--kernel is {kernel!r}; {profile.name} has {', '.join(names)}")
    every = (run for case in tier for run in runs(profile, case))
    chosen = [run for run in every if pattern in str(run) and kernel in (None, run.kernel)]
    if not chosen:
        among = "" if kernel is None else f" that {kernel} runs"
        raise click.UsageError(
            f"-k {pattern!r} matches nothing{among}; runs have names like ops/relu/tails"
        )
    return chosen


def _shard(_: click.Context, __: click.Parameter, text: str) -> slice:
    found = re.fullmatch(r"(\d{1,4})/(\d{1,4})", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise click.BadParameter(f"{text!r} must be like 2/3, for the second of three")
    return slice(int(found[1]) - 1, None, int(found[2]))


def _dealt(chosen: list[Run], shard: slice) -> list[Run]:
    """Each kernel's runs of an op in a dtype are dealt in turn, so every shard has a mix."""
    groups = defaultdict(list)
    for index, run in enumerate(chosen):
        groups[run.case.op, run.kernel, run.dtype].append(index)
    return [chosen[index] for index in sorted(chain(*(x[shard] for x in groups.values())))]


def _remember(record: LastFailed, report: Report) -> None:
    try:
        record.update(report.outcomes)
    except OSError as error:  # A folder that can't be written must not cost the report.
        click.echo(f"The failures were not saved for --last-failed: {error}", err=True)


@main.command(cls=_OneLineErrors)
@click.argument("target")
@click.option(
    "-k", "pattern", default="", metavar="TEXT", help="Only the runs whose name has TEXT."
)
@click.option("--full", is_flag=True, help="Add the slower cases.")
@click.option("--large", is_flag=True, help="Add the cases that need 10 GiB of memory.")
@click.option(
    "--timeout",
    type=_Seconds(0, 86_400, min_open=True),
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
@click.option("--smoke", is_flag=True, help="Only about one case for each op, in one dtype.")
@click.option("--last-failed", is_flag=True, help="Only the runs that failed when they last ran.")
@click.option("--kernel", metavar="NAME", help="Only the runs of this kernel.")
@click.option("--shard", default="1/1", callback=_shard, metavar="I/N", help="Only part I of N.")
@click.option("-x", "at_first_failure", is_flag=True, help="Stop at the first failure.")
@click.option(
    "--max-seconds",
    type=_Seconds(0, min_open=True),
    help="Stop after this long, and report what has run.",
)
@click.option(
    "--jsonl",
    type=click.File("w", lazy=False),
    help="Write each result to this file as it comes, as a line of JSON.",
)
def conformance(
    target: str,
    pattern: str,
    full: bool,
    large: bool,
    timeout: float,
    jobs: int,
    junit: IO[bytes] | None,
    as_json: bool,
    smoke: bool,
    last_failed: bool,
    kernel: str | None,
    shard: slice,
    at_first_failure: bool,
    max_seconds: float | None,
    jsonl: IO[str] | None,
) -> None:
    """Prove a backend against float64. TARGET is its name, or module:factory."""
    if smoke and (full or large):
        raise click.UsageError("--smoke goes with neither --full nor --large")
    if last_failed and (smoke or full or large):
        raise click.UsageError("--last-failed goes with none of --smoke, --full and --large")
    record = LastFailed(Path.cwd(), target)
    if last_failed and not record.tiers:
        raise click.UsageError(f"--last-failed found no failure of {target} in {record.path}")
    started = time.monotonic()
    stop = Stop(started + (max_seconds or math.inf), at_first_failure)
    if last_failed:
        full, large = "full" in record.tiers, "large" in record.tiers
    tier = smoke_cases() if smoke else cases(full=full, large=large)
    backend = IsolatedBackend(partial(load_target, target), timeout, jobs)
    with closing(backend), stop.on_signals():
        chosen = _dealt(_chosen_runs(backend.profile, tier, pattern, kernel), shard)
        if last_failed and not (chosen := record.among(chosen)):
            raise click.UsageError("--last-failed found no failure among the chosen runs")
        try:
            report = run_all(target, backend, chosen, stop, jsonl, started)
            _remember(record, report)
            click.echo(json.dumps(report.data(), indent=2) if as_json else report.text())
            if junit is not None:
                junit.write(report.junit())
                junit.flush()
        except OSError as error:  # Such as a full disk.
            raise click.ClickException(str(error)) from error
    if not report.succeeded:
        raise SystemExit(1 if stop.received is None else 128 + stop.received)
