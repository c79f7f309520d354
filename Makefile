# Every target but `device` installs what it needs under .venv. ARGS goes to the benchmark or to pytest.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check

# triton-ascend replaces the `triton` package, so it cannot share an environment with it.
# ascendnpu-ir, whose uploader we could not confirm, is pinned and stays in there too.
ASCEND := $(VENV)/ascend

.PHONY: demo quick test stress lint docs windows arm ascend device clean

demo: $(VENV)/.bench
	$(BIN)/gradkernels bench --quick $(ARGS)

quick: $(VENV)/.dev
	$(BIN)/pytest --quiet @tests/quick.txt $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 $(ARGS)

stress: $(VENV)/.dev
	$(BIN)/pytest -m stress $(ARGS)
	PYTHON=$(PYTHON) .ci/wheel --oldest
	PYTHON=$(PYTHON) .ci/wheel --git

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . build/docs

windows arm: $(VENV)/.dev
	tools/emulate $@ $(ARGS)

ascend: $(ASCEND)/.installed
	$(ASCEND)/bin/python tools/lower_ascend.py $(ARGS)

# A card needs its own build of PyTorch. So this takes PYTHON as it is, if that has one.
device:
	@if $(PYTHON) -c 'import torch' 2>/dev/null; then $(PYTHON) tools/device_report.py $(ARGS); \
	else $(MAKE) $(VENV)/.dev && $(BIN)/python tools/device_report.py $(ARGS); fi

clean:
	rm -rf $(VENV) build dist

%/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gradkernels needs Python 3.11 or newer: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $*

# The release of PyTorch that the tests and the published figures were run with.
$(VENV)/.torch: | $(VENV)/pyvenv.cfg
	$(INSTALL) torch==2.13.0
	@touch $@

$(VENV)/.bench: pyproject.toml $(VENV)/.torch
	$(INSTALL) --quiet --editable '.[bench]'
	@touch $@

$(VENV)/.dev: pyproject.toml $(VENV)/.torch
	$(INSTALL) --quiet --editable '.[bench,gpu,flax,models,docs,dev]'
	@touch $@

$(ASCEND)/.installed: pyproject.toml Makefile | $(ASCEND)/pyvenv.cfg
	$(ASCEND)/bin/python -m pip install --disable-pip-version-check --quiet \
		triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11 --editable .
	@touch $@
