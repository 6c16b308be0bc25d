PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
FLOORS := $(abspath $(VENV))/floors
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
ACTIVE_PATH := $(PATH)
export PATH := $(BIN):$(PATH)
# pip compiles nothing, so without a cache each of the tests' processes would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs install-dev test test-all test-floors test-gpu test-slow lint

demo: $(VENV)/.installed
	$(BIN)/flower-raco demo

docs: $(VENV)/.installed-dev
	$(BIN)/python docs/write_not_covered.py
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet docs docs/_build

install-dev: $(VENV)/.installed-dev

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not (slow or integration)"

# Three workers fill two cores, since the tests of real sites often wait.
test-all: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 3 --dist worksteal

# The first tier with the lowest version that pyproject.toml allows of each direct dependency.
# uv comes with Flower. The packages take about 6 GB, most of it for torch.
test-floors: $(VENV)/.installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(FLOORS)
	$(BIN)/uv pip install --quiet --python $(FLOORS) --resolution lowest-direct --only-binary :all: \
		--requirements pyproject.toml --extra dev --extra pretrained
	$(BIN)/uv pip install --quiet --python $(FLOORS) --no-deps --editable .
	PATH="$(FLOORS)/bin:$$PATH" pytest --numprocesses 2 --dist worksteal -m "not (slow or integration)"

# Runs in the active environment, since a machine with a GPU has its own torch, and often no internet.
test-gpu: export PATH := $(ACTIVE_PATH)
test-gpu: export HF_HUB_OFFLINE := 1
test-gpu:
	$(PYTHON) -m pytest --numprocesses 4 --dist worksteal -m gpu
	$(PYTHON) -m simulations speed --device cuda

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

# The published torchvision breaks transformers beside a CPU-only torch, so only timm's tests see it.
$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev]"
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --upgrade --constraint constraints.txt \
		--target $(VENV)/timm timm torchvision
	touch $(VENV)/.installed $@
