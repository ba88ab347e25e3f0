PYTHON ?= python3
# The newest JAX needs Python 3.12 or later.
NEW_PYTHON ?= python3.13
VENV ?= .venv
CUDA_VENV ?= .venv-cuda
BIN := $(VENV)/bin
EXTRAS := .[images,onnx,plot,progress,tables,testing,text]
PYTEST := pytest -q -n auto --dist loadfile
OLDEST_JAX := $(shell sed -n 's/.*"jax>=\([0-9.]*\)".*/\1/p' pyproject.toml)

.PHONY: demo test test-models lint docs bench gpu gpu-check versions oldest newest install-check

demo: $(VENV)/.base
	$(BIN)/metrix demo

test: $(VENV)/.test
	$(MAKE) -j2 lint docs
	$(BIN)/$(PYTEST)

# This needs llama.cpp's programs on the PATH, and builds llama-cpp-python, which takes minutes.
test-models:
	$(MAKE) VENV=.venv-models .venv-models/.models
	.venv-models/bin/pytest -q tests/real_models

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.test
	$(BIN)/sphinx-build -q --fail-on-warning --fresh-env docs build/docs

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(SUITES)

# This installs nothing, since the right builds of JAX and PyTorch depend on the machine.
gpu:
	$(PYTHON) -m benchmarks.gpu $(OPTIONS)

gpu-check: $(CUDA_VENV)/.cuda
	JAX_PLATFORMS=cpu $(CUDA_VENV)/bin/python -m benchmarks.gpu_check

versions: oldest newest

oldest:
	$(MAKE) VENV=.venv-oldest PIN="jax==$(OLDEST_JAX)" .venv-oldest/.test
	.venv-oldest/bin/$(PYTEST)
	.venv-oldest/bin/python -m benchmarks kernels

newest:
	$(MAKE) VENV=.venv-newest PYTHON=$(NEW_PYTHON) PIN="--upgrade jax" .venv-newest/.test
	.venv-newest/bin/$(PYTEST)
	.venv-newest/bin/python -m benchmarks kernels

install-check:
	PYTHON=$(PYTHON) .ci/install-check

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "pip>=25.1"
	$(BIN)/pip install -q -e . $(PIN)
	touch $@

$(CUDA_VENV)/.cuda: pyproject.toml
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install -q "pip>=25.1"
	$(CUDA_VENV)/bin/pip install -q -e . --group gpu-check
	touch $@

# Most of what the test packages ship is never imported, so it is compiled on first use, and kept.
unexport PYTHONDONTWRITEBYTECODE
$(VENV)/.test $(VENV)/.bench $(VENV)/.models: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install -q --no-compile -e "$(EXTRAS)" --group $* $(PIN)
	touch $@
