"""The benchmark suites at tiny sizes, and `make gpu-check`."""

import json
import time

import pytest
from helpers import ROOT, load, python

import anyattn
from anyattn.backend_api.calls import AttentionCall
from anyattn.benches.gpu import cuda
from anyattn.benches.suites import Bench
from anyattn.benches.workloads import Workload

SECONDS = {"triton": 2, "anyattn": 3, "bfloat16": 5, "flash": 7, "flex": 11, "unfused": 13}
SECONDS |= {"fp8": 17, "int8": 19, "copy": 23, "expanded": 29, "dense": 31}
"""Real times mean nothing here. These all differ, so a ratio of the wrong pair shows."""

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def measure(be, name):
    suite = cuda.SUITES[name]
    real = suite.workloads[-1]
    tiny = Workload("tiny", 2, 1, 32, min(real.queries, 48), 48, real.causal)
    return suite.measure(Bench(be, 1, 1), tiny)


# `step` has no ratio, and the test of tools/cuda_host_time.py runs it.
@pytest.mark.parametrize("name", [name for name in cuda.SUITES if name != "step"])
def test_each_suite_passes_its_checks_and_a_ratio_is_the_speed_that_it_names(name, monkeypatch):
    monkeypatch.setattr(cuda, "race", lambda contenders, _: {x: SECONDS[x] for x in contenders})
    ratios = measure(anyattn.get_backend("cuda-emulated"), name).ratios
    pairs = [label.split(" / ") for label in ratios if not label.endswith("bandwidth")]
    assert pairs
    for ours, peer in pairs:
        speed = SECONDS["flash" if peer == "torch" else peer] / SECONDS[ours]
        assert ratios[f"{ours} / {peer}"] == pytest.approx(speed)


@pytest.mark.parametrize("name", cuda.SUITES)
def test_a_wrong_kernel_is_never_timed(name, monkeypatch):
    def attend(call):
        return call.q[..., : call.sizes.value_dim], call.q[..., 0].float()

    runs = dict.fromkeys(("attention", "cache_attention", "flash_attention_fp8"), attend)
    runs["attention_vjp"] = lambda call: call.forward[:3]
    features = AttentionCall._field_defaults
    wrong = [anyattn.Kernel(name="triton", op=x, run=runs[x], features=features) for x in runs]
    primitives = anyattn.get_backend("cuda-emulated")._p
    be = anyattn.GenericBackend(primitives, name="wrong", kernels=wrong, emulated=True)
    monkeypatch.setattr(cuda, "race", lambda *args: pytest.fail("it was timed"))
    with pytest.raises(AssertionError, match=r"(triton|bfloat16|anyattn|traced) is off"):
        measure(be, name)


def test_a_wrong_peer_is_never_timed(monkeypatch):
    monkeypatch.setattr(cuda, "_unfused", lambda q, k, v, hidden: q)
    with pytest.raises(AssertionError, match="unfused is off"):
        measure(anyattn.get_backend("cuda-emulated"), "unfused")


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


def test_gpu_check_goes_on_from_where_it_was_cut_short(tmp_path):
    checker, ran = load("tools/gpu_check.py").Checker(tmp_path, tmp_path, resumes=True), []

    def child(deadline, *command):
        ran.append(suite := command[-1])
        report = {"titles": {suite: "t"}, "suites": {suite: []}}
        return (None, "stopped") if ran == ["a", "b"] else (report, "")

    checker.python = child
    for _ in range(2):
        checker.bench("cuda", 0, ["a", "b"])
    report = json.loads((tmp_path / "cuda-bench.json").read_text())
    assert (ran, report["suites"], report["errors"]) == (["a", "b", "b"], {"a": [], "b": []}, {})


def test_gpu_check_joins_the_suites_reports(tmp_path):
    checker = load("tools/gpu_check.py").Checker(tmp_path, tmp_path)
    row = {"work": "w", "seconds": {}, "ratios": {"speed": 2}, "figures": {}}

    def child(deadline, *command):
        return {"threads": 1, "titles": {command[-1]: "t"}, "suites": {command[-1]: [row]}}, ""

    checker.python = child
    checker.bench("cuda", 0, ["a", "b"])
    report = json.loads((tmp_path / "cuda-bench.json").read_text())
    assert (report["suites"], report["errors"]) == ({"a": [row], "b": [row]}, {})
