"""The docs' Python blocks run, and the kernel in the guide passes the kit."""

import re

import pytest
from helpers import ROOT

from anyattn.conformance import cases, check


def run_blocks(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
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
    be = run_blocks(ROOT / "docs/new-backend.md")["create"]()
    chosen = [case for case in cases() if "attention" in case.op and "float32" in case.dtypes]
    assert len(chosen) > 300
    for case in chosen:
        check(be, case)
