"""The built-in backends pass the kit, and the kit's command does what it says."""

import json
import shlex
import unittest
from xml.etree import ElementTree

import pytest
from conftest import cli, kit_report

from anyattn.backend_api.protocols import OPS
from anyattn.backends.cpu import _simd
from anyattn.conformance import cases, check

QUICK = cases()
FULL_ONLY = [case for case in cases(full=True) if case.tier == "full"]


def test_cpu_passes_the_quick_tier_on_all_three_paths():
    report = kit_report("cpu")
    assert report["counts"]["failed"] == report["counts"]["unsupported"] == 0
    declined = [run for run in report["runs"] if run["status"] == "declined"]
    assert {run["kernel"] for run in declined} == {"simd"}
    assert {run["dtype"] for run in declined if run["op"].endswith("attention")} == {"float64"}
    partly_fused = {"attention_jvp", "attention_vjp", "linear", "rope"}
    assert {run["op"] for run in declined if run["dtype"] != "float64"} == partly_fused
    attention = [
        run for run in report["runs"] if run["op"] == "attention" and run["status"] == "passed"
    ]
    assert {run["kernel"] for run in attention} == {"simd", "blas", "fallback", "checks"}


@pytest.mark.parametrize("case", FULL_ONLY, ids=str)
def test_cpu_passes_the_full_tier(cpu, case):
    check(cpu, case)


@pytest.mark.parametrize("build", _simd.builds().split()[1:])
def test_the_slower_simd_builds_pass(build):
    cli("conformance", "cpu", "--full", "-k", "-simd]", ANYATTN_SIMD=build)


@pytest.mark.parametrize("threads", [1, 7])
def test_simd_passes_with_other_thread_counts(threads):
    cli("conformance", "cpu", "--full", "-k", "float32-simd]", ANYATTN_NUM_THREADS=threads)


def test_every_op_has_cases_and_every_case_a_name_of_its_own():
    assert {case.op for case in QUICK if case.stage in ("primitives", "ops")} >= set(OPS)
    names = [str(case) for case in cases(full=True, large=True)]
    assert len(set(names)) == len(names)


def test_root_causes_come_first():
    order = ["signatures", "primitives", "ops", "errors"]
    stages = [case.stage for case in QUICK]
    assert stages == sorted(stages, key=order.index)


def test_a_case_that_cant_run_is_a_skip_and_no_pass(boxed):
    case = next(case for case in QUICK if case.dtypes == ("bfloat16",))
    with pytest.raises(unittest.SkipTest, match="no bfloat16"):
        check(boxed, case)


FAULTY = """
import os, signal, time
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
    assert fallback["status"] == "passed"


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
        (["cpu", "--junit", "no/such/folder.xml"], 2, "no/such/folder.xml"),
    ],
)
def test_bad_arguments_get_a_plain_error(faulty, args, status, words):
    done = faulty(*args, status=status)
    assert words in done.stderr and "Traceback" not in done.stderr


def test_a_selection_in_which_nothing_passes_is_no_success():
    cli("conformance", "cpu", "-k", "attention/prefill[float64-simd]", status=1)
