"""A run that ends early still reports, and one fault on a device is one failure."""

import json
import os
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from helpers import ROOT, cli, load

from anyattn.conformance import cases, progress
from anyattn.conformance.runner import Run, Trial

BACKENDS = """
import os, pathlib, time
import anyattn
from anyattn.backends.cpu.primitives import NumpyPrimitives

def backend(run, primitives=None):
    with open("starts", "a") as starts:
        print(os.getpid(), file=starts)
    kernel = anyattn.Kernel(name="mine", op="relu", run=run)
    return anyattn.GenericBackend(primitives or NumpyPrimitives(), name="x", kernels=[kernel])

def is_second(call):
    return call.x.dtype == "float16"

def stalls():
    return backend(lambda call: time.sleep(600) if is_second(call) else call.x.clip(0))

def wrong():
    return backend(lambda call: abs(call.x))

def poisoning(primitives, dtype="float16"):
    def run(call):
        primitives.poisoned |= call.x.dtype == dtype
        primitives.check()
        return call.x.clip(0)
    return backend(run, primitives)

class Poisonable(NumpyPrimitives):
    poisoned = False
    def check(self):
        if self.poisoned:
            raise RuntimeError("an illegal memory access was encountered")

def poisons_its_kernel():
    return poisoning(Poisonable())

def poisons_its_kernel_at_once():
    return poisoning(Poisonable(), "float32")

def poisons_the_device():
    class Primitives(Poisonable):
        def from_numpy(self, x):
            self.check()
            return super().from_numpy(x)
    return poisoning(Primitives())

def cant_add():
    class Primitives(NumpyPrimitives):
        def add(self, a, b):
            raise RuntimeError("not written yet")
    return backend(lambda call: call.x, Primitives())

def loads_once():
    if pathlib.Path("starts").exists():
        raise RuntimeError("the device fell off the bus")
    return backend(lambda call: os._exit(9) if is_second(call) else call.x.clip(0))
"""
RELU = "-k", "ops/relu/middle", "--jobs", "1", "--json"
BEFORE_THE_SECOND = 2  # Of 8 runs: float32 comes first, on the kernel and on the fallback.


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine.py").write_text(BACKENDS)
    return tmp_path


def report_of(folder, factory, *args):
    return json.loads(cli("conformance", f"mine:{factory}", *args, cwd=folder, status=1).stdout)


def workers(folder):
    return [int(pid) for pid in (folder / "starts").read_text().split()]


@pytest.mark.parametrize(
    ("number", "send"),
    [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.killpg), (signal.SIGTERM, os.kill)],
    ids=["Ctrl-C", "timeout", "kill"],
)
def test_a_signal_gives_the_partial_report_and_leaves_no_worker(folder, number, send):
    os.mkfifo(folder / "log")
    command = "conformance", "mine:stalls", *RELU, "--jsonl", "log", "--junit", "out.xml"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(
            [sys.executable, "-m", "anyattn", *command], cwd=folder, start_new_session=True, **pipes
        ) as process,
        open(folder / "log") as log,
    ):
        # These lines can be read only if they are written as they come, since the next run stalls.
        early = [json.loads(log.readline()) for _ in range(BEFORE_THE_SECOND)]
        send(process.pid, number)
        printed, errors = process.communicate()
    report = json.loads(printed)
    assert process.returncode == 128 + number and "Traceback" not in errors
    assert report["runs"] == early and report["counts"]["passed"] == BEFORE_THE_SECOND
    assert number.name in report["stopped"] and report["not_run"] > 0
    suite = ElementTree.parse(folder / "out.xml").find("testsuite")
    assert suite.get("errors") == "1" and number.name in suite.find("testcase/error").get("message")
    with pytest.raises(ProcessLookupError):
        os.kill(*workers(folder), 0)


def test_a_time_limit_ends_a_run_that_would_go_on(folder):
    done = cli("conformance", "mine:stalls", *RELU[:2], "--max-seconds", 2, cwd=folder, status=1)
    assert "because the time limit was reached." in done.stdout and " 0 failed" in done.stdout


def test_x_stops_at_the_first_failure_and_support_refuses_the_part(folder):
    report = report_of(folder, "wrong", *RELU, "-x")
    assert [run["status"] for run in report["runs"]] == ["failed"]
    assert (report["stopped"], report["not_run"]) == ("a run failed", 7)
    with pytest.raises(ValueError, match="partial"):
        load("tools/support_table.py").updated((ROOT / "docs/support.md").read_text(), report)


@pytest.mark.parametrize(
    ("factory", "dtype"),
    [
        ("poisons_the_device", "float16"),
        ("poisons_its_kernel", "float16"),
        ("poisons_its_kernel_at_once", "float32"),
    ],
)
def test_a_poisoned_worker_is_replaced(folder, factory, dtype):
    report = report_of(folder, factory, *RELU)
    failed = [run["id"] for run in report["runs"] if run["status"] == "failed"]
    assert failed == [f"ops/relu/middle[{dtype}-mine]"]
    assert report["counts"]["passed"] == 7 and len(workers(folder)) == 2


def test_ordinary_failures_dont_each_cost_a_worker(folder):
    assert report_of(folder, "wrong", *RELU)["counts"]["failed"] == 4
    assert len(workers(folder)) == 2


def test_nor_do_they_where_even_the_simplest_run_fails(folder):
    report = report_of(folder, "cant_add", "-k", "primitives/add/", "--jobs", 1, "--json")
    assert report["counts"]["failed"] > 9 and len(workers(folder)) == 3


def test_a_worker_that_cant_be_replaced_ends_the_run_with_a_report(folder):
    report = report_of(folder, "loads_once", *RELU)
    assert "fell off the bus" in report["stopped"]
    assert (report["counts"]["passed"], report["counts"]["failed"]) == (BEFORE_THE_SECOND, 1)


def test_off_a_terminal_progress_comes_in_lines(capsys, monkeypatch):
    now = [0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    meter, run = progress.Progress(5), Run(cases()[0], "float32", "mine")
    meter.add(run, Trial("passed"))
    meter.add(run, Trial("failed"))
    for now[0] in (9, 10, 11, 25):
        meter.tick()
    lines = [f"2 of 5 runs done, 1 failed, after {seconds} s" for seconds in (10, 25)]
    assert capsys.readouterr().err.splitlines() == [f"failed: {run}", *lines]
