name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # .ci/installs installs from a git URL.
      - run: git config --global --add safe.directory '*'
      - run: .ci/run

  macos:
    runs-on: macos-15 # arm64, with a virtual GPU, so its timings would mean nothing
    timeout-minutes: 60
    env:
      # A kernel that fails its self-check would otherwise only decline.
      PYTHONWARNINGS: "error:anyattn's"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install ".[metal,examples]" mlx-lm==0.32.2 pytest hypothesis
      - run: anyattn info | tee /dev/stderr | grep -q "SIMD (neon)"
      - run: anyattn conformance cpu
      - run: anyattn conformance metal-emulated
        if: ${{ !cancelled() }}
      - run: anyattn conformance metal --full
        if: ${{ !cancelled() }}
      - run: pytest tests/backends/metal/test_metal.py tests/frontend/mlx
        if: ${{ !cancelled() }}

  windows:
    runs-on: windows-2025
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install .
      - run: anyattn info | grep "SIMD (avx"
      - run: anyattn conformance cpu
