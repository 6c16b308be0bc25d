PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
export PATH := $(BIN):$(PATH)
# pip compiles nothing, so without a cache each of the tests' processes would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs install-dev test test-gpu test-slow lint

demo: $(VENV)/.installed
	$(BIN)/flower-raco demo

docs: $(VENV)/.installed
	$(BIN)/python docs/write_not_covered.py

install-dev: $(VENV)/.installed-dev

# Three workers fill two cores, since the tests of real sites often wait.
test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 3 --dist worksteal

test-gpu: $(VENV)/.installed-dev
	$(BIN)/pytest -m gpu
	$(BIN)/python -m simulations speed --device cuda

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -m slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[simulation]"
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev]"
	touch $(VENV)/.installed $@
