"""Every op is documented, and the API reference that `make api` builds holds them all."""

import inspect
import re

import pytest
from helpers import ROOT, python

from anyattn.backend_api.protocols import OPS


@pytest.mark.parametrize("op", OPS)
def test_a_docstring_names_each_argument(cpu, op):
    words = set(re.findall(r"\w+", inspect.getdoc(getattr(cpu, op))))
    parameters = inspect.signature(getattr(cpu, op)).parameters.values()
    assert {x.name for x in parameters if x.kind != x.VAR_KEYWORD} <= words


@pytest.mark.slow
def test_the_reference_has_every_method_of_a_backend(cpu, tmp_path):
    python(ROOT / "tools/api_reference.py", tmp_path)
    sections = (tmp_path / "anyattn.html").read_text("utf-8").split('<div id="')
    entry = re.compile(r'(?:\w+Ops|\w*Backend)\.(\w+)" class="classattr".*?"docstring"', re.DOTALL)
    documented = {found[1] for section in sections if (found := entry.match(section))}
    methods = {name for name in dir(type(cpu)) if not name.startswith("_")}
    assert set(OPS) <= methods <= documented
