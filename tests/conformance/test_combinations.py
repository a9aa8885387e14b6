"""The generated cases cover what they say, also on a kernel that takes only some of them."""

from itertools import combinations, product

import pytest
from mutating import attend, kernel

from anyattn.conformance import cases
from anyattn.conformance.covering import Space, covering
from anyattn.conformance.narrowing import narrowed
from anyattn.conformance.runner import Profile, Run, runs, trial
from anyattn.conformance.suites.combinations import FAMILIES


def pairs_cases(op):
    return [case for case in cases() if case.origin and case.op == op]


def unmet(space, rows, strength, levels=None):
    """The tuples of levels that could meet, but do in no row."""
    missing = []
    for names in combinations(space.factors, strength):
        met = {tuple(row[name] for name in names) for row in rows}
        for chosen in product(*((levels or {}).get(x, space.factors[x]) for x in names)):
            if chosen not in met and not space.clashes(dict(zip(names, chosen, strict=True))):
                missing.append((names, chosen))
    return missing


@pytest.mark.parametrize("op", FAMILIES)
def test_every_pair_meets_in_the_quick_tier(op):
    space, rows = FAMILIES[op].space, [case.origin[1] for case in pairs_cases(op)]
    assert not any(map(space.clashes, rows))
    assert unmet(space, rows, 2) == []


def test_every_triple_meets():
    space = FAMILIES["attention"].space
    assert unmet(space, covering(space, 3), 3) == []


def test_a_seed_decides_the_rows():
    space = Space({name: range(4) for name in "abcde"})
    assert covering(space, seed=1) == covering(space, seed=1) != covering(space, seed=2)


def test_a_level_meets_no_other_where_it_is_idle():
    factors = {"offset": (0, 1), "causal": (0, 1), "size": range(9)}
    rows = covering(Space(factors, idle=lambda row: () if row["causal"] else ["offset"]))
    active = {(row["offset"], row["size"]) for row in rows if row["causal"]}
    assert active == set(product((0, 1), range(9)))


def test_only_the_levels_that_a_row_is_built_around_may_pass_the_budget():
    factors = dict.fromkeys("abcd", (1, 10))
    rows = covering(Space(factors, costs=dict.fromkeys(factors, float), budget=10))
    assert max(sum(level == 10 for level in row.values()) for row in rows) == 2


OFF = {name: levels[:1] for name, levels in FAMILIES["attention"].space.factors.items()}
LIMITS = {
    "heads up to 256": {"head": FAMILIES["attention"].space.factors["head"][:-1]},
    "decode only": {"queries": (1, 2), "dtype": ("float32",)},
    "long half-precision prefill": {
        "dtype": ("float16", "bfloat16"),
        "queries": (64, 141),
        "head": ((128, 128), (256, 256)),
        **{name: OFF[name] for name in ("packed", "page_size", "mask", "bias", "window", "sinks")},
    },
    "pages only": {"page_size": (16, 256), "strides": OFF["strides"]},
}


@pytest.mark.parametrize("name", LIMITS)
def test_every_pair_that_a_kernel_takes_meets_on_it(name):
    family, limits = FAMILIES["attention"], LIMITS[name]

    def takes(row):
        return all(row[factor] in levels for factor, levels in limits.items())

    rows = [case.origin[1] for case in pairs_cases("attention")]
    rows = [row if takes(row) else narrowed(family, row, takes) for row in rows]
    assert all(map(takes, rows))
    assert unmet(family.space, rows, 2, limits) == []


def test_a_narrow_kernel_is_judged_on_a_pair_of_its_own_features():
    def check(call):
        return None if call.dtype == "float16" and call.sizes.queries <= 2 else "float16 decode"

    def run(call):
        return attend(call._replace(softcap=None) if call.sizes.head_dim == 80 else call)

    lacked = "mask", "bias", "extra_bias", "window", "sinks", "key_range", "dropout_p"
    _, be = kernel("attention", run, check=check, without=lacked)
    results = [trial(be, Run(case, case.dtypes[0], "mutant")) for case in pairs_cases("attention")]
    assert {result.status for result in results} == {"passed", "failed"}
    assert {result.dtype for result in results} <= {"float16", None}
    failure = next(result.message for result in results if result.status == "failed")
    assert "\ncall: attention(float16[" in failure and "softcap=1.5" in failure
    assert any(result.message.startswith("ran with ") for result in results)


def test_a_backend_without_a_cases_dtype_runs_it_in_another(boxed):
    profile = Profile.of(boxed)
    made = [run for case in pairs_cases("attention") for run in runs(profile, case)]
    assert {run.dtype for run in made} <= set(profile.dtypes) and "bfloat16" not in profile.dtypes
    assert {run.case for run in made} == set(pairs_cases("attention"))
