"""The kit's cases cover every op, in a useful order."""

import unittest

import pytest

from anyattn.backend_api.protocols import OPS
from anyattn.conformance import cases, check, smoke

QUICK = cases()
EVERY = cases(full=True, large=True)


def test_every_op_has_cases_and_every_case_a_name_of_its_own():
    assert {case.op for case in QUICK if case.stage in ("primitives", "ops")} >= set(OPS)
    names = [str(case) for case in EVERY]
    assert len(set(names)) == len(names)


def test_root_causes_come_first():
    order = ["signatures", "primitives", "ops", "errors"]
    stages = [case.stage for case in QUICK]
    assert stages == sorted(stages, key=order.index)


def test_a_case_that_cant_run_is_a_skip_and_no_pass(boxed):
    case = next(case for case in QUICK if case.dtypes == ("bfloat16",) and not case.origin)
    with pytest.raises(unittest.SkipTest, match="no bfloat16"):
        check(boxed, case)


def test_every_case_has_a_rule_that_is_a_sentence():
    assert all(case.promise.endswith(".") for case in EVERY)
    assert all(case.rule for case in QUICK if case.stage == "ops" and "attention" in case.op)


def test_the_smoke_tier_has_every_primitive_and_each_case_that_it_names():
    chosen = smoke.smoke_cases()
    assert {case.op for case in chosen} >= {x.op for x in QUICK if x.stage == "primitives"}
    named = {f"ops/{name}" for name in smoke._OPS.split()}
    assert named == {str(case) for case in chosen if case.stage == "ops"}
