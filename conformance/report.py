"""The results of a suite, as text, as data for JSON, and as JUnit XML."""

import re
import shlex
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from .coverage import KERNELS, Coverage, coverage
from .runner import DECLINED, FAILED, PASSED, STATUSES, UNSUPPORTED, Profile, Run, Trial

_FAILURES_SHOWN = 10
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def command(target: str, run: Run) -> str:
    """What repeats one run alone."""
    words = ["anyattn", "conformance", target]
    if run.case.stage == KERNELS:
        return shlex.join([*words, "-k", f"/{run.case.op}/", "--kernel", run.kernel])
    tier = [] if run.case.tier == "quick" else [f"--{run.case.tier}"]
    return shlex.join([*words, *tier, "-k", str(run)])


def entry(target: str, run: Run, trial: Trial) -> dict[str, Any]:
    """One run's result, for JSON."""
    facts = {"id": str(run), "stage": run.case.stage, "op": run.case.op}
    facts |= {"dtype": trial.dtype or run.dtype, "kernel": run.kernel}
    facts |= {"status": trial.status, "message": trial.message}
    return facts | ({"repeat": command(target, run)} if trial.status == FAILED else {})


def _span(rising: list[int]) -> str:
    return str(rising[0]) if len(rising) == 1 else f"{rising[0]} to {rising[-1]}"


def sizes_text(by_kernel: dict[tuple[str, str], Coverage]) -> list[str]:
    """The sizes at which each attention kernel passed, and any kernel that passed nothing."""
    lines = []
    for (op, kernel), own in by_kernel.items():
        if not own.passed:
            lines.append(f"{op} on {kernel} passed nothing")
        elif own.sizes:
            facts = own.facts()
            heads = (str(a) if a == b else f"{a}/{b}" for a, b in facts["head_sizes"])
            groups = ", ".join(map(str, facts["groups"]))
            lengths = f"queries {_span(facts['queries'])}; keys {_span(facts['keys'])}"
            lines += [
                f"{op} on {kernel} passed in {', '.join(facts['dtypes'])}",
                f"  head sizes {', '.join(heads)}",
                f"  groups of {groups}; {lengths}",
            ]
    return ["", *lines] if lines else []


@dataclass(frozen=True)
class Report:
    target: str
    profile: Profile
    outcomes: dict[Run, Trial]
    seconds: float
    stopped: str | None = None
    """Why the runs ended early, if they did."""
    not_run: int = 0

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter(outcome.status for outcome in self.outcomes.values())
        return {status: counts[status] for status in STATUSES}

    @property
    def succeeded(self) -> bool:
        return bool(self.counts[PASSED]) and not self.counts[FAILED] and self.stopped is None

    def text(self) -> str:
        profile = self.profile
        lines = [f"{profile.name} on {profile.device}"]
        if profile.emulated:
            lines[0] += " (emulated or software: this proves nothing about real hardware)"

        failures = self._with_status(FAILED)
        for run, message in failures[:_FAILURES_SHOWN]:
            indented = message.replace("\n", "\n  ")
            lines += [
                "",
                f"FAILED {run}",
                f"  {indented}",
                f"  repeat: {command(self.target, run)}",
            ]
        if len(failures) > _FAILURES_SHOWN:
            lines += [
                "",
                f"{len(failures) - _FAILURES_SHOWN} more failed. The first is the likely cause.",
            ]

        by_kernel: dict[str, Counter[str]] = defaultdict(Counter)
        for run, outcome in self.outcomes.items():
            by_kernel[run.kernel][outcome.status] += 1
        width = max(map(len, ["kernel", *by_kernel]))
        lines += ["", "kernel".ljust(width) + "".join(f"{status:>13}" for status in STATUSES)]
        for kernel, counts in by_kernel.items():
            lines.append(kernel.ljust(width) + "".join(f"{counts[s]:>13}" for s in STATUSES))

        lines += sizes_text(coverage(profile, self.outcomes))

        gaps = Counter(
            text for _, text in self._with_status(DECLINED) + self._with_status(UNSUPPORTED)
        )
        if gaps:
            lines += ["", "Not run, and not counted as passed:"]
            lines += [f"{count:>6}  {text}" for text, count in gaps.items()]
        if self.stopped is not None:
            lines += ["", self._why_partial()]
        totals = ", ".join(f"{count} {status}" for status, count in self.counts.items())
        return "\n".join([*lines, "", f"{totals} in {self.seconds:.1f} s"])

    def data(self) -> dict[str, Any]:
        return {
            "backend": self.profile._asdict(),
            "counts": self.counts,
            "seconds": self.seconds,
            "stopped": self.stopped,
            "not_run": self.not_run,
            "coverage": [
                {"op": op, "kernel": kernel, "passed": own.passed, **own.facts()}
                for (op, kernel), own in coverage(self.profile, self.outcomes).items()
            ],
            "runs": [entry(self.target, *item) for item in self.outcomes.items()],
        }

    def junit(self) -> bytes:
        def element(parent: ElementTree.Element, tag: str, /, **attributes: object) -> Any:
            # ElementTree escapes markup, but lets through characters that no XML file may hold.
            texts = {name: _NOT_XML.sub("\ufffd", str(x)) for name, x in attributes.items()}
            return ElementTree.SubElement(parent, tag, texts)

        counts, root = self.counts, ElementTree.Element("testsuites")
        errors = int(self.stopped is not None)
        suite = element(
            root,
            "testsuite",
            name=f"anyattn conformance {self.target}",
            tests=len(self.outcomes) + errors,
            failures=counts[FAILED],
            errors=errors,
            skipped=counts[DECLINED] + counts[UNSUPPORTED],
            time=round(self.seconds, 3),
        )
        properties = element(suite, "properties")
        element(properties, "property", name="device", value=self.profile.device)
        element(properties, "property", name="emulated", value=self.profile.emulated)
        for run, (status, message, *_) in self.outcomes.items():
            test = element(suite, "testcase", classname=f"{run.case.stage}.{run.case.op}", name=run)
            if status == FAILED:
                element(test, "failure", message=f"{message}\nrepeat: {command(self.target, run)}")
            elif status != PASSED:
                element(test, "skipped", message=message)
        if errors:  # Else a program would take the part that ran for a success.
            test = element(suite, "testcase", classname="conformance", name="finishes")
            element(test, "error", message=self._why_partial())
        document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
        return document

    def _why_partial(self) -> str:
        return f"Stopped with {self.not_run} runs left, because {self.stopped}."

    def _with_status(self, status: str) -> list[tuple[Run, str]]:
        return [(run, text) for run, (own, text, *_) in self.outcomes.items() if own == status]
