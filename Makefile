PYTHON ?= python3
DATA ?= ../shared/data
BIN := .venv/bin
BASE := .venv/.base
INSTALLED := .venv/.installed

# Installing compiles no bytecode, since most of it is never imported. So keep what is.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo federation lint check test docs bench bench-gpu bench-peers reproduce

setup: $(INSTALLED)

demo: $(BASE)
	$(BIN)/fedweave demo

federation: setup
	$(BIN)/python examples/federation/launch.py $(DATA)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Before each commit. tests/conftest.py says which tests are slow.
check: lint
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

# Builds the manual into site/. A broken link or reference fails it.
docs: setup
	$(BIN)/mkdocs build --strict

# `make bench NAMES="rounds chains"` runs only those.
bench: setup
	$(BIN)/python -m benchmarks $(NAMES)

bench-gpu: setup
	$(BIN)/python -m benchmarks.gpu

# `make bench-peers NAMES="mlp char" PEERS="pfl fedjax"` runs only those.
bench-peers: setup
	$(BIN)/python -m benchmarks.peers $(DATA) --names $(NAMES) --peers $(PEERS)

# docs/results.md says what belongs in DATA.
reproduce: setup
	$(BIN)/python -m reproductions $(DATA) $(NAMES)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The demo needs none of the frameworks that the tests do.
$(BASE): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

$(INSTALLED): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@
