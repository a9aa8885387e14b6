"""`anyattn bench` checks what it times, and takes the user's shapes. No speed is asserted."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import cli, script
from PIL import Image

import anyattn
from anyattn.benches import ops, report
from anyattn.benches.suites import SUITES, Bench
from anyattn.benches.workloads import Workload
from anyattn.cli import main

SMALL = Workload("small", 4, 2, 16, 70, 70, causal=True)


def test_a_plot_of_the_users_shape(tmp_path):
    args = "--shape", "1,4,2,8,8,16", "--causal", "--rounds", 1, "--threads", 1, "--json"
    result = json.loads(cli("bench", *args, "--plot", tmp_path / "speed.png").stdout)
    assert result["threads"] == 1 and result["backend"]["threads"] == "1"
    assert result["processor"] and {"torch", "onnxruntime"} <= set(result["versions"])
    last = result["suites"]["prefill"][-1]
    ours, *peers = last["seconds"].values()
    assert (
        last["work"] == "heads 4/2x16, 8, causal" and last["ratios"]["speed"] == min(peers) / ours
    )
    plot = result["plot"]
    assert plot["lengths"] == [1, 2, 4, 8] and list(plot["MiB"]) == list(last["seconds"])
    assert plot["rates"]["anyattn"][-1] == pytest.approx(4 * 4 * 16 * 36 / ours)
    assert Image.open(tmp_path / "speed.png").size == (1100, 440)


def test_the_plots_memory_counts_each_output():
    source = """
        import anyattn
        from anyattn.benches import plot

        sweep = [plot.MODEL._replace(queries=n, keys=n) for n in (1024, 2048, 4096)]
        print(plot._memory(lambda: anyattn.get_backend("cpu"), "anyattn", 2, sweep))
    """
    assert json.loads(script(source)) == pytest.approx([2.25, 4.5, 9], abs=1.5)


@pytest.mark.parametrize("name", [name for name in SUITES if SUITES[name].takes_shapes])
def test_every_suite_runs(cpu, name):
    work = (
        SMALL
        if all(x.causal for x in SUITES[name].workloads)
        else SMALL._replace(queries=1, causal=False)
    )
    lines = report.text(report.run(Bench(cpu, threads=1, rounds=1), [name], [work])).splitlines()
    assert SUITES[name].title in lines and lines[-1].startswith("| small 4/2x16")


@pytest.mark.parametrize("name", ["prefill", "backward", "jvp", "mapped", "packed", "block_table"])
def test_a_wrong_result_is_never_timed(cpu, name):
    kernels = [
        anyattn.Kernel(name="wrong", op=op, run=run, features={"causal", "return_lse"})
        for op, run in {
            "attention": lambda call: (call.q, call.q[..., 0].astype("float32")),
            "attention_jvp": lambda call: (call.dq, call.dq),
        }.items()
    ]
    be = anyattn.GenericBackend(cpu._p, name="wrong", kernels=kernels)
    with pytest.raises(AssertionError, match=r"anyattn (is off|and torch differ) by"):
        SUITES[name].measure(Bench(be, threads=1, rounds=1), SMALL)


def test_each_op_agrees_with_torch_and_a_wrong_one_is_never_timed(cpu, monkeypatch):
    def shrunk(work):
        """The first axis of x, and of any input like it, is cut down."""
        x = work.inputs[0]
        small = (min(x[0], 8 if len(x) == 2 else 1), *x[1:]) if type(x) is tuple else x
        return work._replace(inputs=[small if each == x else each for each in work.inputs])

    works = [shrunk(work) for work in ops.WORKLOADS if work.dtype == "float32"]
    for work in {work.op: work for work in reversed(works)}.values():
        assert list(ops.contenders(cpu, work)) == ["anyattn", "torch"]
    monkeypatch.setitem(SUITES, "ops", SUITES["ops"]._replace(workloads=works[:1]))
    assert "| relu, float32" in report.text(report.run(Bench(cpu, threads=1, rounds=1), ["ops"]))
    wrong = cpu.with_kernels(anyattn.Kernel(name="wrong", op="relu", run=lambda call: call.x))
    with pytest.raises(AssertionError, match="anyattn and torch differ"):
        ops.contenders(wrong, works[0])


def test_packed_sequences_of_unlike_lengths(cpu):
    work = SMALL._replace(queries=20, lengths=((20, 70), (1, 9), (1, 33)))
    seconds, ratios, _ = SUITES["packed"].measure(Bench(cpu, threads=1, rounds=1), work)
    assert list(seconds) == ["packed", "looping", "padding", "masking"]
    assert ratios["speed"] == min(list(seconds.values())[1:]) / seconds["packed"]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["prefil"], "no suite 'prefil'; it has prefill"),
        (["--shape", "1,2,3"], "six positive"),
        (["--shape", "1,4,3,8,8,8"], "must divide"),
        (["--shape", "1,4,2,8,9,8", "--causal"], "L equal to S"),
        (["--shape", "9999,999,999,99999,8,9999"], "allocate"),
        (["--shape", "1,1,1,2000000000,2000000000,2000000000"], "too large"),
        (["ops", "--shape", "1,4,2,8,8,8"], "takes no --shape"),
        (["--causal"], "goes with --shape"),
        (["--plot", "no/such/folder.png"], "folder that exists"),
        (["--plot", "speed.txt"], ".png"),
        (["tiny", "--plot", "speed.png"], "no SUITES"),
    ],
)
def test_bad_arguments_get_a_plain_error(args, words):
    done = CliRunner().invoke(main, ["bench", *args])
    assert isinstance(done.exception, SystemExit) and done.exit_code and words in done.stderr


@pytest.mark.parametrize("work", SUITES["delta_rule"].workloads, ids=lambda work: work.kind)
def test_the_delta_rule_agrees_with_its_peers_and_a_wrong_one_is_never_timed(cpu, work):
    measure, work = SUITES["delta_rule"].measure, work._replace(tokens=3, heads=2, dim=8)
    assert measure(Bench(cpu, threads=1, rounds=1), work).ratios
    wrong = anyattn.Kernel(
        name="wrong",
        op="gated_delta_rule",
        run=lambda call: (
            call.v,
            np.zeros((1, 2, 8, 8), np.float32) if call.slots is None else call.state,
        ),
        features={"cu_seqlens", "slots"},
    )
    with pytest.raises(AssertionError, match="no time is given"):
        measure(Bench(cpu.with_kernels(wrong), threads=1, rounds=1), work)
