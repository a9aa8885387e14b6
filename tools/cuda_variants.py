"""Counts the Triton compilations that the conformance kit would cause on an H100.

Nothing is compiled or run: each launch is only noted, with what Triton would specialise it for.
"""

import argparse
import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from anyattn import AnyAttnError
from anyattn.backends.cuda.assembly import assembled
from anyattn.backends.cuda.device import Launch
from anyattn.backends.cuda.emulator import Emulator
from anyattn.conformance import case, cases, runner
from anyattn.conformance.inputs import Session
from anyattn.conformance.pinning import Pinned

_H100_PROCESSORS = 132


class Counting(Emulator):
    """Its Triton kernels leave their results unwritten."""

    def __init__(self) -> None:
        super().__init__("sm_90")
        self.card = self.card._replace(processors=_H100_PROCESSORS)
        self.variants: dict[tuple[str, str, object], Any] = {}
        self._compiler = make_backend(GPUTarget("cuda", self.card.capability, 32))
        self._binders: dict[str, Any] = {}

    def run_triton(self, kernel: Any, launch: Launch, *args: Any) -> None:
        name = kernel.__name__
        if name not in self._binders:
            self._binders[name] = create_function_from_signature(
                kernel.signature, kernel.params, self._compiler
            )
        specialisation = self._binders[name](*args)[1]
        by_parameter = dict(zip(kernel.arg_names, specialisation, strict=True))
        self.variants[name, repr(specialisation), launch[1:]] = by_parameter


@contextlib.contextmanager
def _without_judging() -> Iterator[None]:
    """A case that judges itself would stop at its first wrong result, and launch no more."""
    require = case.require
    with contextlib.ExitStack() as patches:
        for module in list(sys.modules.values()):
            if module.__name__.startswith("anyattn.") and vars(module).get("require") is require:
                patches.enter_context(mock.patch.object(module, "require", lambda *args: None))
        yield


def count(full: bool = False) -> tuple[Counting, list[str]]:
    """The device with its variants, and the runs that ended early for want of real results."""
    device, cut_short = Counting(), []
    be = assembled("counting", device)
    profile, chosen = runner.Profile.of(be), cases(full=full)
    with _without_judging(), np.errstate(all="ignore"):
        for run in (run for each in chosen for run in runner.runs(profile, each)):
            if run.kernel not in ("triton", runner.CHECKS) or run.dtype not in be.dtypes:
                continue
            view: Any = Pinned(be, run.case.op, run.kernel) if run.kernel == "triton" else be
            try:
                run.case.program(Session(view, run.dtype, str(run.case)))
            except AnyAttnError:
                pass  # A decline or a refusal, as on a GPU.
            except Exception as error:
                cut_short.append(f"{run}: {error!r}")
    return device, cut_short


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="count the full tier")
    device, cut_short = count(parser.parse_args().full)
    for name, variants in Counter(name for name, *_ in device.variants).most_common():
        print(f"{variants:6}  {name}")
    print(f"{len(device.variants):6}  compilations in all")
    for run in cut_short:
        print(f"This run may need more, since it ended early: {run}")


if __name__ == "__main__":
    main()
