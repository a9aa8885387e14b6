PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
EXTENSION_SOURCES := $(wildcard backends/cpu/simd/*)
PACKAGES := backend_api backends benches conformance fallback

.PHONY: run test lint bench support

run: $(VENV)/.base
	$(BIN)/anyattn demo

test: $(VENV)/.dev
	$(BIN)/pytest

# mypy and import-linter can't follow the table that maps the folders into one package, so they
# are shown a tree of links.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint/anyattn
	ln -s $(abspath $(PACKAGES) $(wildcard frontend/*.py) frontend/py.typed) build/lint/anyattn
	MYPYPATH=build/lint $(BIN)/mypy -p anyattn
	MYPYPATH=build/lint $(BIN)/mypy $(wildcard examples/*.py examples/plugin/*.py tools/*.py)
	PYTHONPATH=build/lint $(BIN)/lint-imports --no-cache

bench: $(VENV)/.dev
	$(BIN)/anyattn bench

support: $(VENV)/.base
	$(BIN)/anyattn conformance cpu --json > $(VENV)/cpu.json
	$(BIN)/python tools/support_table.py $(VENV)/cpu.json > docs/support.md

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml setup.py $(EXTENSION_SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml setup.py $(EXTENSION_SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.base
