PYTHON ?= python$(shell cat .python-version)
# Only for Triton's Python backend. Without it, the server's tests are skipped.
TRITON_PYTHON ?= PYENV_VERSION=3.12 python3.12
# Without Node.js, the transformers.js tests are skipped.
OPTIONAL_INSTALLS = $(shell $(TRITON_PYTHON) -V >/dev/null 2>&1 && echo .venv/triton/installed) \
	$(shell command -v npm >/dev/null && echo .venv/node/installed)
BIN := .venv/bin
# Type checkers need a strict editable install, which links each file and so must be redone when one is added.
SOURCE_DIRECTORIES := $(shell find distill students eval recipes -type d -not -name __pycache__)

.PHONY: install demo test lint gpu-check

install: .venv/linked

demo: install
	$(BIN)/clip-distill demo --out runs/demo

test: install $(OPTIONAL_INSTALLS)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# Needs no network: GPU_PYTHON is any Python with the project and its dev and benchmarks extras installed.
GPU_PYTHON ?= $(BIN)/python
GPU_OUTPUT ?= runs/gpu-check
GPU_TEST_WORKERS ?= 8
gpu-check: SHELL := bash -o pipefail
gpu-check:
	mkdir -p $(GPU_OUTPUT)
	$(GPU_PYTHON) -c "import torch; print(torch.cuda.get_device_name())"
	$(GPU_PYTHON) -u -m pytest -n $(GPU_TEST_WORKERS) -v --tb=short 2>&1 | tee $(GPU_OUTPUT)/tests.log; status=$$?; \
	$(GPU_PYTHON) -u benchmarks/gpu.py $(GPU_OUTPUT) $(GPU_CASES) 2>&1 | tee $(GPU_OUTPUT)/benchmark.log && exit $$status

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/linked: .venv/installed $(SOURCE_DIRECTORIES)
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable . --config-settings editable_mode=strict
	touch $@

# Python 3.12's own pip predates dependency groups.
.venv/triton/installed: pyproject.toml | .venv/installed
	$(TRITON_PYTHON) -m venv $(@D)
	$(BIN)/pip --python $(@D) install --quiet --group triton
	$(BIN)/pip --python $(@D) install --quiet --no-deps 'nvidia-pytriton; sys_platform == "linux"'
	touch $@

# onnxruntime-node's install script only downloads its CUDA libraries.
.venv/node/installed: package.json | .venv/installed
	mkdir -p $(@D)
	cp package.json $(@D)
	npm install --prefix $(@D) --engine-strict --ignore-scripts --no-package-lock --no-audit --no-fund
	touch $@
