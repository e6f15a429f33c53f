PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses 2

.PHONY: demo test test-all lint format bench chromium

demo: $(VENV)/.base
	$(BIN)/stepscope demo $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) -m "not slow and not browser" $(ARGS)

test-all: $(VENV)/.all chromium
	$(PYTEST) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.import_time
	$(BIN)/python -m benchmarks.watch_overhead

chromium:
	@.ci/need chromium "$$CHROMIUM" chromium chromium-browser google-chrome

$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) --editable ".[dev]"
	touch $@

$(VENV)/.all: $(VENV)/.dev
	$(INSTALL) --editable ".[test-all]"
	touch $@
