"""What `check_attention` found."""

import re
import textwrap
from collections import Counter
from collections.abc import Collection, Mapping

from .coverage import Coverage
from .report import sizes_text
from .runner import DECLINED, FAILED, PASSED, Run, Trial

_FAILURES_SHOWN = 5
_REASON = re.compile(r"\(fn: (.*)\); without strict")


class FunctionReport:
    """It prints as a table, and is true only if something passed and nothing failed."""

    def __init__(self, trials: Mapping[Run, Trial], by_convention: Collection[Run]) -> None:
        self.numerics: list[str] = []
        """The failures on ordinary inputs, each with its case, values and rule."""
        self.conventions: list[str] = []
        """Those due only to empty rows or arrays, to NaN, or to a scale of zero or less."""
        self._counts: dict[str, Counter[str]] = {}
        self._declines: Counter[str] = Counter()
        self._covered = Coverage()
        for run, trial in trials.items():
            column, dtype = trial.status, trial.dtype or run.dtype
            if trial.status == FAILED:
                column = "conventions" if run in by_convention else "numerics"
                getattr(self, column).append(f"{run.case.label}[{dtype}]: {trial.message}")
            elif trial.status == DECLINED:
                reason = _REASON.search(trial.message)
                self._declines[reason[1] if reason else trial.message] += 1
            self._covered.add(run, trial)
            self._counts.setdefault(dtype, Counter())[column] += 1
        if not (self.passed or self.numerics):
            self.numerics.append("no case passed, so nothing shows that the function is right")

    @property
    def passed(self) -> int:
        return self._covered.passed

    def __bool__(self) -> bool:
        return not (self.numerics or self.conventions)

    def __repr__(self) -> str:
        columns = PASSED, "numerics", "conventions", DECLINED
        headings = "passed", "wrong numerics", "other conventions", "not run"
        lines = ["dtype   " + "".join(f"{heading:>19}" for heading in headings)]
        for dtype, counts in self._counts.items():
            lines.append(f"{dtype:8}" + "".join(f"{counts[each]:>19}" for each in columns))
        lines += sizes_text({("attention", "fn"): self._covered})
        for heading, failures in (("Numerics", self.numerics), ("Conventions", self.conventions)):
            if failures:
                shown = failures[:_FAILURES_SHOWN]
                lines += ["", f"{heading}, {len(shown)} of {len(failures)}:"]
                lines += [textwrap.indent(text, "    ")[2:] for text in shown]
        if self._declines:
            lines += ["", "Not run, and not counted as passed:"]
            lines += [f"{count:>6}  {text}" for text, count in self._declines.items()]
        return "\n".join(lines)
