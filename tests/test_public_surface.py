"""The public names and signatures equal a snapshot.

To add to them on purpose, run `python tests/test_public_surface.py` and review the diff.
"""

import importlib
import inspect
from pathlib import Path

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
    ".flash_attn.bert_padding",
    ".flash_attn.flash_attn_interface",
    ".flash_attn.layers.rotary",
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


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in surface()))
