"""A decline hides no fault, and the report says what each kernel really ran."""

from dataclasses import replace

import pytest

import anyattn
from anyattn.backend_api.ops import KERNEL_OPS
from anyattn.backends.cpu import blas_attention
from anyattn.backends.cpu.primitives import NumpyPrimitives
from anyattn.conformance import cases
from anyattn.conformance.coverage import coverage, idle_kernels
from anyattn.conformance.runner import Profile, Run, runs, trial

CASES = {str(case): case for case in cases()}


def backend(*kernels, **options):
    return anyattn.GenericBackend(NumpyPrimitives(), name="test", kernels=kernels, **options)


def mine(op="attention", run=blas_attention.attention, without=(), check=None):
    features = set(blas_attention.FEATURES) - set(without)
    return anyattn.Kernel(name="mine", op=op, run=run, features=features, check=check)


def wrong_if(condition):
    def run(call):
        out, lse = blas_attention.attention(call)
        return out + condition(call.sizes), lse

    return run


def tried(be, name):
    return trial(be, Run(CASES[name], "float32", "mine"))


def trials(be, op):
    profile = Profile.of(be)
    every = (run for case in cases() if case.op == op for run in runs(profile, case))
    return profile, {run: trial(be, run) for run in every if run.kernel == "mine"}


def test_a_kernel_without_lse_is_judged_on_cases_that_ask_for_it():
    be = backend(mine(run=wrong_if(lambda sizes: sizes.keys > 200), without=["return_lse"]))
    assert tried(be, "ops/attention/decode-on-129")[:2] == ("passed", "the kernel ran without lse")
    assert tried(be, "ops/attention/decode-on-2048").status == "failed"


def test_a_decline_gives_the_reason_that_is_left_without_lse():
    be = backend(mine(without=["return_lse"], check=lambda call: "too long"))
    status, message, *_ = tried(be, "ops/attention/decode-on-2048")
    assert status == "declined" and "too long" in message


def test_a_vjp_kernel_is_judged_though_its_forward_declines(cpu):
    def ignores_softcap(call):
        f = call.forward
        return cpu.attention_vjp(f.q, f.k, f.v, call.out, call.lse, call.d_out)

    vjp = mine("attention_vjp", ignores_softcap)
    be = backend(mine(without=["softcap"]), vjp)
    assert tried(be, "ops/attention_vjp/prefill").status == "passed"
    status, message, *_ = tried(be, "ops/attention_vjp/softcap-0")
    assert status == "failed" and "at index" in message


@pytest.mark.parametrize(("off_by", "status"), [(0, "passed"), (1, "failed")])
def test_a_decode_kernel_is_judged_on_the_steps_after_a_prefill(off_by, status):
    def only_decode(call):
        return None if call.sizes.queries == 1 else "decode only"

    be = backend(mine("cache_attention", wrong_if(lambda sizes: off_by), check=only_decode))
    result = tried(be, "ops/cache_attention/create_cache-value-dim")
    assert result.status == status
    if status == "passed":
        assert "decode only" in result.message
        assert result.sizes == {(16, 5, 2, 1, 71)}


@pytest.mark.parametrize("op", KERNEL_OPS)
def test_a_kernel_that_declines_everything_fails(op):
    never = anyattn.Kernel(name="mine", op=op, run=pytest.fail, check=lambda call: "not today")
    be = backend(never)
    be.dtypes = frozenset({"float32", "int32", "bool", "uint8"})
    ((run, result),) = idle_kernels(*trials(be, op))
    assert str(run) == f"kernels/{op}/passes-something[any-mine]"
    assert result.status == "failed" and "rule: " in result.message


def test_an_idle_kernel_isnt_failed_on_part_of_its_runs_or_where_it_is_said_to_be_unusable():
    never = anyattn.Kernel(name="mine", op="relu", run=pytest.fail, check=lambda call: "not today")
    profile, results = trials(backend(never), "relu")
    results.popitem()
    assert not list(idle_kernels(profile, results))
    excused = backend(never, details={"unusable kernels": "relu/mine"})
    assert not list(idle_kernels(*trials(excused, "relu")))


def test_a_namesake_of_another_op_doesnt_vouch_for_a_kernel():
    relu = anyattn.Kernel(name="mine", op="relu", run=lambda call: call.x.clip(0))
    be = backend(relu, replace(relu, op="silu", check=lambda call: "no"))
    profile, results = trials(be, "relu")
    results |= trials(be, "silu")[1]
    assert [run.case.op for run, _ in idle_kernels(profile, results)] == ["silu"]


def test_only_the_sizes_that_ran_are_reported():
    def check(call):
        return None if call.sizes.head_dim == 64 else "only 64"

    be = backend(mine(check=check))
    names = "head-64-33-for-19", "head-80-80-for-19", "decode-group-7"
    chosen = [Run(CASES[f"ops/attention/{name}"], "float16", "mine") for name in names]
    own = coverage(Profile.of(be), {run: trial(be, run) for run in chosen})["attention", "mine"]
    assert own.facts() == {
        "dtypes": ["float16"],
        "head_sizes": [(64, 33), (64, 64)],
        "groups": [2, 7],
        "queries": [1, 19],
        "keys": [67, 70],
    }


def test_a_failure_names_the_rule_that_was_broken():
    def scribbles(call):
        result = call.x.clip(0)
        call.x.flags.writeable = True
        call.x[...] = 0
        return result

    name = "ops/relu/middle"
    relu = anyattn.Kernel(name="mine", op="relu", run=lambda call: abs(call.x))
    assert tried(backend(relu), name).message.endswith(f"\nrule: {CASES[name].promise}")
    message = tried(backend(replace(relu, run=scribbles)), name).message
    fault, call, rule = message.split("\n")
    assert (fault, rule) == ("input 0 was changed", "rule: No op changes its inputs.")
    assert call.startswith("call: relu(float32[")
