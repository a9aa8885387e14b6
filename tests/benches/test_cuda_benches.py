"""The benchmark suites at tiny sizes, and `make gpu-check`."""

import json
import math
import time

import pytest
from helpers import ROOT, load, python

import anyattn
from anyattn.benches.gpu import cuda
from anyattn.benches.suites import Bench
from anyattn.benches.workloads import Workload


@pytest.fixture
def bench(monkeypatch):
    """Times mean nothing here, so each contender runs once."""

    def race(contenders, rounds):
        for work in contenders.values():
            work()
        return dict.fromkeys(contenders, 1.0)

    monkeypatch.setattr(cuda, "race", race)
    return Bench(anyattn.get_backend("cuda-emulated"), 1, 1)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", cuda.SUITES)
def test_each_suite_checks_and_measures(bench, name):
    suite = cuda.SUITES[name]
    real = suite.workloads[-1]
    tiny = Workload("tiny", 2, 1, 32, min(real.queries, 48), 48, real.causal)
    seconds, ratios, _ = suite.measure(bench, tiny)
    assert len(seconds) >= 2
    assert ratios
    assert all(0 < ratio < math.inf for ratio in ratios.values())


def test_a_wrong_result_is_not_timed(bench, monkeypatch):
    monkeypatch.setattr(cuda, "_unfused", lambda q, k, v, hidden: q)
    with pytest.raises(AssertionError, match="unfused is off"):
        cuda.unfused(bench, Workload("tiny", 1, 1, 16, 8, 8, True))


def test_gpu_check_runs_from_a_checkout_that_is_not_installed(tmp_path):
    """-S hides the installed anyattn, and its dependencies are put back by hand."""
    load("tools/gpu_check.py").stage(tmp_path)
    packages = ROOT.joinpath(pytest.__file__).parent.parent
    code = "import anyattn; print(anyattn.__file__, anyattn.get_backend('cpu').name)"
    done = python("-S", "-c", code, cwd=tmp_path, PYTHONPATH=f"{tmp_path}:{packages}")
    assert done.stdout.split() == [str(tmp_path / "anyattn/__init__.py"), "cpu"]


def test_gpu_check_saves_both_reports_though_a_suite_fails(tmp_path):
    arguments = "cpu", "--out", tmp_path, "-k", "relu/middle[float32", "--suites", "none"
    done = python(ROOT / "tools/gpu_check.py", *arguments, status=1)
    assert "FAILED bench none" in done.stdout
    kit, bench = (
        json.loads((tmp_path / f"cpu-{part}.json").read_text()) for part in ("conformance", "bench")
    )
    assert kit["counts"]["passed"] > 0
    assert "has no suite" in bench["errors"]["none"]


def test_gpu_check_stops_a_child_at_its_deadline(tmp_path):
    checker = load("tools/gpu_check.py").Checker(tmp_path, tmp_path)
    answer = checker.python(time.monotonic() + 0.1, "-c", "import time; time.sleep(600)")
    assert answer == (None, "stopped after 0 s")


def test_gpu_check_joins_the_suites_reports(tmp_path):
    checker = load("tools/gpu_check.py").Checker(tmp_path, tmp_path)
    row = {"work": "w", "seconds": {}, "ratios": {"speed": 2}, "figures": {}}

    def child(deadline, *command):
        return {"threads": 1, "titles": {command[-1]: "t"}, "suites": {command[-1]: [row]}}, ""

    checker.python = child
    checker.bench("cuda", 0, ["a", "b"])
    report = json.loads((tmp_path / "cuda-bench.json").read_text())
    assert (report["suites"], report["errors"]) == ({"a": [row], "b": [row]}, {})
