"""Tests of the tests: backends with one realistic fault each, which the quick tier must fail."""

import functools

import behaviour_mutants
import combination_mutants
import layer_mutants
import meaning_mutants
import numpy as np
import pytest
import size_mutants
from mutating import attend, kernel, method, primitive, rightly

from anyattn.conformance import cases, judge, runner
from anyattn.conformance.runner import FAILED, Profile, outcome, runs

EARLY = {**meaning_mutants.MUTANTS, **layer_mutants.MUTANTS}
LATE = {**size_mutants.MUTANTS, **behaviour_mutants.MUTANTS, **combination_mutants.MUTANTS}
"""The cases for these come last in the tier, so going through it backward saves time."""


@pytest.fixture(scope="module", autouse=True)
def truths_computed_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "expectations", functools.cache(judge.expectations))
        yield


def failures(be, op=None, stage=None, order=iter):
    profile = Profile.of(be)
    for case in order(cases()):
        if op in (None, case.op) and stage in (None, case.stage):
            for run in runs(profile, case):
                if run.kernel != "fallback" or not profile.kernels.get(case.op):
                    status, message = outcome(be, run)
                    if status == FAILED:
                        yield f"{run}: {message}"


@pytest.mark.parametrize("fault", [*EARLY, *LATE])
def test_the_quick_tier_catches(fault):
    op, be = (EARLY | LATE)[fault]
    first = next(failures(be, op, order=reversed if fault in LATE else iter), None)
    assert first is not None
    assert "Traceback" not in first, "the mutant must be caught for its fault, not for a crash"


WRAPPED = {
    "attention": kernel("attention", attend),
    "cache_attention": kernel("cache_attention", attend),
    "fp8": size_mutants.fp8(attend),
}
"""The other mutants wrap the fallback, which passes as a part of `cpu`."""


@pytest.mark.parametrize("name", WRAPPED)
def test_the_kernels_that_mutants_wrap_pass(name):
    op, be = WRAPPED[name]
    assert list(failures(be, op)) == []


def test_a_false_claim_of_the_same_bits_is_caught():
    _, be = kernel("linear", lambda call: rightly("linear", call._replace(invariant=False)))
    assert "elements differ" in next(failures(be, "invariant"))


def test_a_broken_primitive_fails_before_the_ops_built_on_it():
    first = next(failures(primitive("exp", lambda x: np.asarray(np.exp2(x)))[1]))
    assert first.startswith("primitives/exp/")


def test_a_changed_default_is_caught_among_the_signatures():
    be = method("leaky_relu", lambda self, x, negative_slope=0.1: x)[1]
    assert "must take (x, negative_slope=0.01)" in next(failures(be, stage="signatures"))
