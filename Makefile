PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
EXTENSION_SOURCES := $(wildcard backends/cpu/simd/*.* backends/cpu/simd/*/*)
PACKAGES := backend_api backends benches conformance fallback runtime

# Tests run in two processes, and idle BLAS and OpenMP threads would spin on each other's cores.
TEST_THREADS := OMP_NUM_THREADS=1 ANYATTN_NUM_THREADS=2
# tests/conftest.py puts the longest files first, and pytest-xdist must keep that order.
PYTEST := $(TEST_THREADS) $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# What a change usually needs. The tests left out of these folders take many seconds each.
QUICK_TESTS := tests/conformance/test_cpu_passes.py::test_cpu_passes_the_quick_tier_on_all_three_paths \
  tests/backend_api tests/fallback tests/runtime tests/frontend/tape tests/frontend/torch/test_torch.py \
  tests/conformance/test_catalogue.py tests/conformance/test_oracle.py tests/test_public_surface.py \
  tests/test_api_reference.py::test_a_docstring_names_each_argument \
  --deselect tests/fallback/test_quantization.py::test_fp8_attention_errs_at_most_half \
  --deselect tests/frontend/torch/test_torch.py::test_compile \
  --deselect tests/runtime/test_cache_memory.py::test_100_000_steps \
  --deselect 'tests/runtime/test_properties.py::test_cache_against_a_list[blas' \
  --deselect 'tests/runtime/test_properties.py::test_cache_against_a_list[boxed' \
  --ignore tests/runtime/test_cache_peaks.py --ignore tests/runtime/test_fork.py \
  --deselect tests/runtime/test_interrupts.py::test_real_signals \
  --deselect tests/runtime/test_selection.py::test_a_broken_plugin

.PHONY: run quick test lint api bench support gpu-check

run: $(VENV)/.base
	$(BIN)/anyattn demo

quick: $(VENV)/.dev
	$(BIN)/python -m compileall -q frontend $(PACKAGES)
	$(PYTEST) -q $(QUICK_TESTS)

# Tests start hundreds of Pythons, which would each compile the source if told to keep no bytecode.
test: $(VENV)/.dev
	$(BIN)/python -c 'import anyattn; anyattn.get_backend("webgpu")' 2>/dev/null || sh tools/install_mesa.sh
	$(BIN)/python -m compileall -q frontend $(PACKAGES)
	$(PYTEST)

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
$(VENV)/.dev: pyproject.toml setup.py $(EXTENSION_SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/timm timm==1.0.32
	touch $@ $(VENV)/.base
