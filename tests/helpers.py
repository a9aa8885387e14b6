"""What tests in several folders need: scripts, new processes and the kit's reports."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def load(path):
    """A script of the repository, as a module."""
    spec = importlib.util.spec_from_file_location(Path(path).stem, ROOT / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page, re.DOTALL)


def python(*args, cwd=None, status=0, **environment):
    """Run Python in a new process, and require this exit status unless it is None."""
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert status in (None, done.returncode), done.stdout[-3000:] + done.stderr[-5000:]
    return done


def script(source, *args, **options):
    return python("-c", textwrap.dedent(source), *args, **options).stdout


def cli(*args, **options):
    return python("-m", "anyattn", *args, **options)


IS_THOROUGH = bool(os.environ.get("THOROUGH"))
"""`make test-all` sets it. `make test` has time for only a part of the longest tests."""


def part(shards):
    """The kit's options for one of so many parts, or else for the whole."""
    return ("--shard", f"1/{1 if IS_THOROUGH else shards}")


def kit_report(name, *args, shards=1, **environment):
    """Run the quick tier on a backend. It must pass, as docs/support.md says that it does."""
    done = cli("conformance", name, "--json", *args, *part(shards), status=None, **environment)
    assert done.stdout, done.stderr[-5000:]
    report = json.loads(done.stdout)
    failed = [run for run in report["runs"] if run["status"] == "failed"]
    assert not failed, failed[:5]
    if shards == 1 or IS_THOROUGH:
        page = (ROOT / "docs/support.md").read_text()
        assert page == load("tools/support_table.py").updated(page, report), "run `make support`"
    return report


def need(program, package):
    """In CI a missing program is a failure."""
    if shutil.which(program) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"needs {program}: install {package}"
        )


def asan_environment():
    """Under these variables, Python can load a library that g++ built with ASan."""
    need("g++", "g++")
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
    }
