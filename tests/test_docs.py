"""The docs' Python blocks run, and the kernel in the guide passes the kit."""

import re

import pytest
from helpers import ROOT, python_blocks

from anyattn.conformance import cases
from anyattn.conformance.runner import FAILED, PASSED, Profile, outcome, runs


def run_blocks(page):
    names = {}
    for block in python_blocks(page.read_text()):
        exec(block, names)
    return names


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples/plugin")


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda x: x.name
)
def test_code_runs_and_links_lead_somewhere(page):
    run_blocks(page)
    for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
        assert (page.parent / link).exists(), link


def test_the_guides_kernel_passes_the_kit():
    """Only its own runs are made here. test_examples.py has the rest of the same backend."""
    be = run_blocks(ROOT / "docs/new-backend.md")["create"]()
    profile = Profile.of(be)
    own = [run for case in cases() for run in runs(profile, case) if run.kernel == "fused"]
    outcomes = {str(run): outcome(be, run) for run in own}
    assert not {name: x.message for name, x in outcomes.items() if x.status == FAILED}
    assert sum(x.status == PASSED for x in outcomes.values()) > 100
