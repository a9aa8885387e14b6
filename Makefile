PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
EXTENSION_SOURCES := $(wildcard backends/cpu/simd/*.* backends/cpu/simd/*/*)
PACKAGES := backend_api backends benches conformance fallback runtime

# Tests run in two processes, and idle BLAS and OpenMP threads would spin on each other's cores.
TEST_THREADS := OMP_NUM_THREADS=1 ANYATTN_NUM_THREADS=2
# tests/conftest.py puts the longest files first, and pytest-xdist must keep that order.
PYTEST := $(TEST_THREADS) $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# What a change usually needs. `make quick` leaves out those of them that are marked slow.
QUICK_TESTS := tests/backend_api tests/fallback tests/runtime tests/frontend/tape \
  tests/frontend/torch/test_torch.py tests/test_api_reference.py tests/test_public_surface.py \
  $(addprefix tests/conformance/,test_cpu_passes.py test_catalogue.py test_oracle.py)

.PHONY: run quick test test-all lint api bench support gpu-check

run: $(VENV)/.base
	$(BIN)/anyattn demo

quick: $(VENV)/.dev
	$(BIN)/python -m compileall -q frontend $(PACKAGES)
	$(PYTEST) -q -m 'not slow' $(QUICK_TESTS)

# Tests start hundreds of Pythons, which would each compile the source if told to keep no bytecode.
test: $(VENV)/.dev
	$(BIN)/python -c 'import anyattn; anyattn.get_backend("webgpu")' 2>/dev/null || sh tools/install_mesa.sh
	$(BIN)/python -m compileall -q frontend $(PACKAGES)
	$(PYTEST)

test-all:
	THOROUGH=1 $(MAKE) test

# mypy and import-linter can't follow the table that maps the folders into one package, so they
# are shown a tree of links.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint/anyattn
	ln -s $(abspath $(PACKAGES) $(filter-out %__pycache__,$(wildcard frontend/*))) build/lint/anyattn
	MYPYPATH=build/lint $(BIN)/mypy -p anyattn
	MYPYPATH=build/lint $(BIN)/mypy $(wildcard examples/*.py examples/plugin/*.py tools/*.py)
	PYTHONPATH=build/lint $(BIN)/lint-imports --no-cache

api: $(VENV)/.dev
	rm -rf build/api
	$(BIN)/python tools/api_reference.py build/api

bench: $(VENV)/.dev
	$(BIN)/anyattn bench

support: $(VENV)/.dev
	for name in cpu cuda-emulated metal-emulated webgpu; do \
	  $(BIN)/anyattn conformance $$name --json > $(VENV)/kit.json && \
	  $(BIN)/python tools/support_table.py $(VENV)/kit.json || exit; \
	done

# It installs nothing. Without a .venv, it runs on the packages that $(PYTHON) has.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) tools/gpu_check.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml setup.py $(EXTENSION_SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

# timm is kept apart, because it would bring in torchvision, and transformers would import both.
# So is the oldest Triton that we allow, with which a test compiles the kernels.
$(VENV)/.dev: pyproject.toml setup.py $(EXTENSION_SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/timm timm==1.0.32
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/oldest-triton 'triton==3.6.0; sys_platform == "linux"'
	touch $@ $(VENV)/.base
