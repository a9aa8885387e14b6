"""Remembers each backend's failed runs in the working folder, for `--last-failed`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from .coverage import KERNELS
from .runner import FAILED, Run, Trial

FILE_NAME = ".anyattn-failures.json"


class LastFailed:
    """The file has, for each target, the tier of each run that failed when it last ran."""

    def __init__(self, folder: Path, target: str) -> None:
        self.path, self._target = folder / FILE_NAME, target
        self._failed = self._read().get(target, {})

    @property
    def tiers(self) -> set[str]:
        return set(self._failed.values())

    def among(self, runs: Iterable[Run]) -> list[Run]:
        return [run for run in runs if str(run) in self._failed]

    def update(self, trials: Mapping[Run, Trial]) -> None:
        """A failure stays until its run is made again. The file goes with the last failure."""
        every = self._read()
        made = set(map(str, trials))
        before = every.pop(self._target, {})
        failed = {name: tier for name, tier in before.items() if name not in made}
        failed |= {str(run): run.case.tier for run in _at_fault(trials)}
        if failed == before:
            return
        every |= {self._target: failed} if failed else {}
        if every:
            self.path.write_text(json.dumps(every, indent=2))
        else:
            self.path.unlink(missing_ok=True)

    def _read(self) -> dict[str, dict[str, str]]:
        """A file that is missing or spoilt counts as empty, and is written anew."""
        try:
            every = json.loads(self.path.read_bytes()).items()
            return {target: {run: str(x) for run, x in own.items()} for target, own in every}
        except (OSError, ValueError, AttributeError):
            return {}


def _at_fault(trials: Mapping[Run, Trial]) -> list[Run]:
    """The verdict that a kernel passed nothing is repeated by all the runs that it was offered."""
    failed = [run for run, trial in trials.items() if trial.status == FAILED]
    idle = {(run.case.op, run.kernel) for run in failed if run.case.stage == KERNELS}
    offered = [run for run in trials if (run.case.op, run.kernel) in idle]
    return [run for run in (*failed, *offered) if run.case.stage != KERNELS]
