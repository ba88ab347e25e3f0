PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS := .[images,onnx,plot,progress,testing]

.PHONY: demo test lint bench

demo: $(VENV)/.base
	$(BIN)/metrix demo

test: lint
	$(BIN)/pytest -q -n auto --dist loadfile

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(SUITES)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "pip>=25.1"
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.test $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install -q -e "$(EXTRAS)" --group $*
	touch $@
