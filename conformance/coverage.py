"""What each kernel really ran, and the failure of a kernel that passed nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .case import Case
from .catalogue import cases
from .pinning import CallSizes
from .runner import DECLINED, FAILED, PASSED, Profile, Run, Trial, failure, runs

KERNELS = "kernels"
"""The stage of a verdict on a kernel as a whole."""
_RULE = "A kernel that a backend lists must pass at least one run of its op."


@dataclass
class Coverage:
    """The runs that one kernel of one op took and passed."""

    passed: int = 0
    dtypes: set[str] = field(default_factory=set)
    sizes: set[CallSizes] = field(default_factory=set)

    def add(self, run: Run, trial: Trial) -> None:
        if trial.status == PASSED and trial.taken:
            self.passed += 1
            self.dtypes.add(trial.dtype or run.dtype)
            self.sizes |= trial.sizes

    def facts(self) -> dict[str, list[Any]]:
        """The distinct values of each size, in order."""
        return {
            "dtypes": sorted(self.dtypes),
            "head_sizes": sorted({(x.head_dim, x.value_dim) for x in self.sizes}),
            "groups": sorted({x.group for x in self.sizes}),
            "queries": sorted({x.queries for x in self.sizes}),
            "keys": sorted({x.keys for x in self.sizes}),
        }


def coverage(profile: Profile, trials: Mapping[Run, Trial]) -> dict[tuple[str, str], Coverage]:
    """By op and kernel, for each of the backend's own kernels that was offered a run."""
    found: dict[tuple[str, str], Coverage] = defaultdict(Coverage)
    for run, trial in trials.items():
        if profile.owns_kernel(run.case.op, run.kernel):
            found[run.case.op, run.kernel].add(run, trial)
    return dict(found)


def idle_kernels(profile: Profile, trials: Mapping[Run, Trial]) -> Iterator[tuple[Run, Trial]]:
    """A failure for each kernel that was offered all of its op's quick tier, and took none of it.

    After fewer runs nothing can be said, since those left out may be the ones that it takes.
    """
    for (op, kernel), own in coverage(profile, trials).items():
        if own.passed or f"{op}/{kernel}" in profile.unusable:
            continue
        due = [
            run
            for case in cases()
            if case.op == op
            for run in runs(profile, case)
            if run.kernel == kernel
        ]
        offered = [x for run, x in trials.items() if (run.case.op, run.kernel) == (op, kernel)]
        if all(run in trials for run in due) and not any(x.status == FAILED for x in offered):
            reasons = Counter(x.message for x in offered if x.status == DECLINED)
            commonest = "".join(f"; most often, {text}" for text, _ in reasons.most_common(1))
            verdict = Case(op, "passes-something", lambda s: None, stage=KERNELS, rule=_RULE)
            text = f"{kernel} passed none of its {len(offered)} runs of {op}{commonest}"
            yield Run(verdict, "any", kernel), failure(text, _RULE)
