name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  # PyPI's build for Linux would bring gigabytes of CUDA.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  everything:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run

  sample:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, windows-latest, macos-latest]
        versions:
          - { python: "3.11", torch: "torch==2.11.*" }
          - { python: "3.13", torch: torch }
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.versions.python }}
      - run: python -m pip install ".[bench,models]" "$TORCH" pytest pytest-xdist hypothesis
        env:
          TORCH: ${{ matrix.versions.torch }}
      - run: gradkernels info
      - run: python -W error tests/safety/standalone.py
      - run: python -m pytest --numprocesses=auto @tests/sample.txt
