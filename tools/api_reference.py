"""Writes the API reference with pdoc, into the folder that its one argument names."""

import sys
from pathlib import Path

from pdoc import doc, render

import anyattn

MODULES = (
    "anyattn",
    "anyattn.backend_api",
    "anyattn.backend_api.calls",
    "anyattn.backend_api.protocols.cache",
    "anyattn.conformance",
    "anyattn.distributed",
    "anyattn.flash_attn",
    "anyattn.mlx",
    "anyattn.tape",
    "anyattn.torch",
    "anyattn.transformers",
)


def write(folder: Path) -> None:
    render.configure(docformat="google", show_source=False)
    # pdoc looks only in a module's dictionary, which lacks the names that are imported lazily.
    vars(anyattn).update({name: getattr(anyattn, name) for name in anyattn.__all__})
    modules = {name: doc.Module.from_name(name) for name in MODULES}
    pages = {
        f"{name.replace('.', '/')}.html": render.html_module(module, modules)
        for name, module in modules.items()
    }
    pages |= {"index.html": render.html_index(modules), "search.js": render.search_index(modules)}
    for path, text in pages.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, "utf-8")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
