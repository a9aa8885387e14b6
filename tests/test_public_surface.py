"""The public names and signatures equal a snapshot, and still hold all that was released.

To add to them on purpose, run `python tests/test_public_surface.py` and review the diff.
"""

import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest
from helpers import released_files

from anyattn.backend_api import calls
from anyattn.cli import main
from anyattn.tape.rule import RULES

SNAPSHOT = Path(__file__).parent / "data/public-surface.txt"
MODULES = (
    "",
    ".backend_api",
    ".conformance",
    ".distributed",
    ".flash_attn",
    ".mlx",
    ".torch",
    ".transformers",
)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def described(name, value):
    if inspect.isfunction(value):
        yield name + signature(value)
    elif not inspect.isclass(value):
        yield name
    elif issubclass(value, tuple):
        yield name + signature(value)
    else:
        bases = (base.__name__ for base in value.__bases__ if not base.__name__.endswith("Methods"))
        yield f"{name}: {', '.join(bases)}".rstrip()
        for member in sorted({*vars(value), *inspect.get_annotations(value)}):
            own = vars(value).get(member)
            is_constructor = member == "__init__" and not getattr(value, "_is_protocol", False)
            if is_constructor or not member.startswith("_"):
                yield from described(f"{name}.{member}", own)


def surface():
    seen = set()
    for suffix in MODULES:
        module = importlib.import_module(f"anyattn{suffix}")
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield from [path] if id(value) in seen else described(path, value)
            seen.add(id(value))
    for name, value in vars(calls).items():
        if inspect.isclass(value) and value.__module__ == calls.__name__:
            yield from described(f"{calls.__name__}.{name}", value)
    yield from (f"tape op {op}({', '.join(RULES[op].inputs)})" for op in sorted(RULES))
    for name, command in sorted(main.commands.items()):
        yield f"command {name} {' '.join(each.opts[0] for each in command.params)}"


def test_the_public_surface_is_the_snapshots():
    assert list(surface()) == SNAPSHOT.read_text().splitlines()


def released_object(path):
    parent, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(parent)
    if inspect.ismodule(owner):
        assert name in getattr(owner, "__all__", vars(owner))
    elif not hasattr(owner, name):  # A field, which only the instances have.
        assert any(name in inspect.get_annotations(base) for base in owner.__mro__)
        return None
    return getattr(owner, name)


def assert_accepts(function, released_signature):
    """Every call that was valid still is, and means the same."""
    names = {}
    exec(f"def released{released_signature}: pass", names)
    old = list(inspect.signature(names["released"]).parameters.values())
    new = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    positional = [x for x in old if x.kind <= x.VAR_POSITIONAL]
    assert new[: len(positional)] == positional
    assert [x for x in old if x not in new] == []
    added = [x for x in new if x not in old and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    assert [x for x in added if x.default is x.empty] == []


def assert_command_accepts(name, *released):
    parameters = main.commands[name].params
    assert set(released) <= {spelling for each in parameters for spelling in each.opts}
    arguments = [x for x in released if not x.startswith("-")]
    assert [each.opts[0] for each in parameters[: len(arguments)]] == arguments
    assert not [each.name for each in parameters if each.required and each.opts[0] not in released]


@pytest.mark.parametrize("line", released_files()["tests/data/public-surface.txt"].splitlines())
def test_what_was_released_still_holds(line):
    if line.startswith("command "):
        assert_command_accepts(*line.split()[1:])
    elif line.startswith("tape op "):
        op, inputs = line.removeprefix("tape op ").removesuffix(")").split("(")
        assert set(inputs.split(", ")) <= set(RULES[op].inputs)
    elif "(" in line:
        path, bracket, rest = line.partition("(")
        assert_accepts(released_object(path), bracket + rest)
    elif ":" in line:
        path, bases = line.split(":")
        ancestors = {base.__name__ for base in released_object(path).__mro__}
        assert set(bases.replace(",", " ").split()) <= ancestors
    else:
        released_object(line)


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in surface()))
