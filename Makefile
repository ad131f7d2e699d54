PYTHON ?= python3
NEWER_PYTHON ?= python3.12
VERSIONS ?= .venv-versions
WORKERS ?= 2
DATA ?= ../shared/data
BIN := .venv/bin
BASE := .venv/.base
INSTALLED := .venv/.installed
PARALLEL := -n $(WORKERS) --dist worksteal

# Installing compiles no bytecode, since most of it is never imported. So keep what is.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo federation lint check test test-versions test-lowest test-newest docs
.PHONY: bench bench-gpu bench-peers reproduce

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
	$(BIN)/pytest $(PARALLEL) -m "not slow"

test: lint
	$(BIN)/pytest $(PARALLEL)

# The quick tests at both ends of what pyproject.toml allows, each in a new environment.
test-versions: test-lowest test-newest

test-lowest:
	$(PYTHON) -m venv --clear $(VERSIONS)/lowest
	grep -oE '[a-z0-9-]+>=[0-9][0-9.]*' pyproject.toml | sed 's/>=/==/' > $(VERSIONS)/lowest/pins.txt
	$(call test_in,$(VERSIONS)/lowest,--constraint $(VERSIONS)/lowest/pins.txt)

test-newest:
	$(NEWER_PYTHON) -m venv --clear $(VERSIONS)/newest
	$(call test_in,$(VERSIONS)/newest)

# The quick tests import no framework, so a second command tries those that are installed.
define test_in
$(1)/bin/pip install --quiet --no-compile --editable ".[test]" $(2)
$(1)/bin/pytest $(PARALLEL) -m "not slow"
$(1)/bin/pytest tests/test_extras.py -m slow
endef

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
