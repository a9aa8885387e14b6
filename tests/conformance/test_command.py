"""The kit's command does what it says."""

import json
import shlex
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from helpers import cli

from anyattn.cli import main

FAULTY = """
import os, signal, time, types
import numpy as np
import anyattn
from anyattn.backends.cpu.primitives import NumpyPrimitives

def backend(run, **options):
    print("noise on standard output")
    kernel = anyattn.Kernel(name="mine", op="relu", run=run)
    return anyattn.GenericBackend(NumpyPrimitives(), name="faulty", kernels=[kernel], **options)

def wrong():
    return backend(lambda call: np.abs(call.x), emulated=True, device="a <fake> & slow one")

def crashing():
    return backend(lambda call: os.kill(os.getpid(), signal.SIGSEGV))

def hanging():
    return backend(lambda call: time.sleep(600))

def raising():
    def run(call):
        raise RuntimeError("</failure> \\x00\\x1b & more")
    return backend(run)

def idle():
    kernel = anyattn.Kernel(name="mine", op="relu", run=abs, check=lambda call: "not today")
    return anyattn.get_backend("cpu").with_kernels(kernel)

def by_hand():
    inner = anyattn.get_backend("cpu")
    def wrapped(be):
        members = {x: getattr(be, x) for x in dir(be) if x[0] != "_"}
        members["using"] = lambda kernel: wrapped(be.using(kernel))
        return types.SimpleNamespace(**members)
    assert isinstance(wrapped(inner), anyattn.Backend)
    return wrapped(inner)

def mendable():
    def run(call):
        return np.abs(call.x) if os.path.exists("broken") else np.maximum(call.x, 0)
    return backend(run)

def without_steps():
    be = by_hand()
    del be.cache_step
    return be

def dying():
    os._exit(3)
"""


@pytest.fixture
def faulty(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    return lambda *args, status=1: cli("conformance", *args, cwd=tmp_path, status=status)


def test_a_failure_says_where_and_how_to_repeat_it(faulty):
    text = faulty("faulty:wrong", "-k", "ops/relu/middle[float32").stdout
    assert "a <fake> & slow one (emulated or software" in text
    assert "FAILED ops/relu/middle[float32-mine]" in text
    assert "at index (" in text and "but 0.0 is right" in text
    assert "\n  call: relu(float32[" in text
    assert "\n  rule: An activation is right" in text
    assert "1 passed, 1 failed" in text
    command = shlex.split(text.partition("repeat: ")[2].partition("\n")[0])
    assert "0 passed, 1 failed" in faulty(*command[2:]).stdout


@pytest.mark.parametrize(
    ("factory", "cause"), [("crashing", "crashed: Segmentation fault"), ("hanging", "hung")]
)
def test_a_crash_or_hang_fails_that_run_alone(faulty, factory, cause):
    done = faulty(f"faulty:{factory}", "-k", "ops/relu/middle[float32", "--timeout", 15, "--json")
    mine, fallback = json.loads(done.stdout)["runs"]
    assert mine["status"] == "failed" and cause in mine["message"]
    assert "\ncall: relu(float32[" in mine["message"]
    assert "rule: A call returns or raises" in mine["message"]
    assert fallback["status"] == "passed"


def test_last_failed_repeats_the_failures_until_they_pass(faulty, tmp_path):
    def made(*args, status):
        done = faulty("faulty:mendable", *args, "--json", "--jobs", 1, status=status)
        return {run["id"]: run["status"] for run in json.loads(done.stdout)["runs"]}

    (tmp_path / "broken").touch()
    (tmp_path / ".anyattn-failures.json").write_text("[half a file")
    first = made("-k", "ops/relu/middle[float", status=1)
    failed = {name: status for name, status in first.items() if status == "failed"}
    assert 1 < len(failed) < len(first) and made("--last-failed", status=1) == failed
    assert "no failure of cpu" in faulty("cpu", "--last-failed", status=2).stderr

    (tmp_path / "broken").unlink()
    mended = made("--last-failed", "-k", "float32", status=0)
    assert set(made("--last-failed", status=0)) == set(failed) - set(mended)
    assert not (tmp_path / ".anyattn-failures.json").exists()


def test_a_backend_that_lacks_an_op_fails(faulty):
    text = faulty("faulty:without_steps", "-k", "signatures/", "--jobs", 1).stdout
    assert "the backend has no cache_step" in text


def test_junit_keeps_a_backends_words_as_text(faulty, tmp_path):
    faulty("faulty:raising", "-k", "ops/relu/middle[float32", "--junit", "out.xml")
    suite = ElementTree.parse(tmp_path / "out.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert "</failure> \ufffd\ufffd & more" in suite.find("testcase/failure").get("message")


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        (["nowhere"], 1, "no backend called 'nowhere'"),
        (["nowhere:create"], 1, "No module named 'nowhere'"),
        (["faulty:absent"], 1, "no attribute 'absent'"),
        (["faulty:dying"], 1, "crashed: exit status 3"),
        (["cpu", "-k", "no such case"], 2, "matches nothing"),
        (["cpu", "--kernel", "absent"], 2, "simd"),
        (["cpu", "--kernel", "blas", "-k", "relu"], 2, "matches nothing that blas runs"),
        (["cpu", "-k", "relu/middle[float32", "--jsonl", "/dev/full"], 1, "No space left"),
        (["cpu", "-k", "relu/middle[float32", "--junit", "/dev/full"], 1, "No space left"),
    ],
)
def test_bad_arguments_get_a_plain_error(faulty, args, status, words):
    done = faulty(*args, status=status)
    assert words in done.stderr and len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    "args",
    [
        *(f"--timeout {x}" for x in ("nan", "inf", "0", "-1", "soon", "")),
        *(f"--max-seconds {x}" for x in ("nan", "0", "-inf", "soon")),
        *(f"--jobs {x}" for x in ("0", "65", "1.5")),
        *(f"--{x} no/such/folder" for x in ("junit", "jsonl")),
        "--jsonl .",
        "--smoke --full",
        "--smoke --large",
        "--last-failed",
        "--last-failed --full",
        "--absent",
    ],
)
def test_a_bad_flag_gets_one_line_that_names_it(args, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(main, ["conformance", "cpu", *args.split()])
    (line,) = done.stderr.splitlines()
    assert done.exit_code == 2 and args.split()[0] in line


def test_a_kernel_that_passed_nothing_fails_in_every_report(faulty, tmp_path):
    report = json.loads(
        faulty("faulty:idle", "-k", "/relu/", "--jobs", 1, "--json", "--junit", "out.xml").stdout
    )
    (failed,) = (run for run in report["runs"] if run["status"] == "failed")
    assert report["counts"]["failed"] == 1 and "not today" in failed["message"]
    assert ElementTree.parse(tmp_path / "out.xml").find("testsuite").get("failures") == "1"
    again = faulty(*shlex.split(failed["repeat"])[2:]).stdout
    assert "FAILED kernels/relu/passes-something[any-mine]" in again
    again = faulty("faulty:idle", "--last-failed", "--jobs", 1).stdout
    assert "FAILED kernels/relu/passes-something[any-mine]" in again


def test_a_kernel_that_passed_none_of_a_few_runs_is_only_named(faulty):
    assert (
        "relu on mine passed nothing"
        in faulty("faulty:idle", "-k", "/relu/middle", status=0).stdout
    )


def test_the_smoke_tier_passes_on_a_backend_written_by_hand(faulty):
    report = json.loads(faulty("faulty:by_hand", "--smoke", "--json", status=0).stdout)
    assert {run["stage"] for run in report["runs"]} == {"signatures", "primitives", "ops"}
    assert {"attention", "cache_attention"} < {x["op"] for x in report["coverage"] if x["passed"]}
    assert report["stopped"] is None


def test_one_kernel_can_be_chosen_and_its_sizes_are_told():
    text = cli("conformance", "cpu", "--kernel", "blas", "-k", "decode-group-7[float32").stdout
    assert "1 passed, 0 failed, 0 declined" in text
    sizes = "in float32\n  head sizes 64\n  groups of 7; queries 1; keys 70"
    assert f"attention on blas passed {sizes}" in text


def test_a_selection_in_which_nothing_passes_is_no_success():
    cli("conformance", "cpu", "-k", "attention/prefill[float64-simd]", status=1)


def test_shards_share_out_the_runs():
    def names(*args):
        report = json.loads(cli("conformance", "cpu", "-k", "ops/relu/", "--json", *args).stdout)
        return [run["id"] for run in report["runs"]]

    first, second = names("--shard", "1/2"), names("--shard", "2/2")
    assert second and sorted(first + second) == sorted(names())
    assert "like 2/3" in CliRunner().invoke(main, ["conformance", "cpu", "--shard", "3/2"]).output
