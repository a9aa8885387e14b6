"""The versions of transformers that the import accepts."""

import runpy
import tomllib

import pytest
from helpers import ROOT

from anyattn.transformers import versions


@pytest.mark.parametrize("version", ["4.57.1", "5.3.0", "5.24.0.dev0", "6.0.0rc1"])
def test_another_version_is_told_which_ones_work(version, monkeypatch):
    monkeypatch.setattr("transformers.__version__", version)
    with pytest.raises(ImportError, match=rf"{version}; pip install .transformers>=5.27,<6"):
        runpy.run_path(versions.__file__)


def test_the_extra_requires_the_same_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert versions.REQUIREMENT in project["optional-dependencies"]["transformers"]
