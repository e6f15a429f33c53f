PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Compiling every module of every cloud SDK would take minutes.
PIP := -m pip install --quiet --no-compile
PIP_INSTALL := $(PIP) --constraint constraints.txt
# So each is compiled when it is first imported, and must not be again by every test and benchmark.
export PYTHONDONTWRITEBYTECODE :=
INSTALL := $(BIN)/python $(PIP_INSTALL)
PYTEST := $(BIN)/python -m pytest --numprocesses 2
HEAVY := slow or browser
# Apart, because TensorBoard behaves differently wherever TensorFlow is installed.
FRAMEWORKS := $(VENV)/frameworks
OLDEST := $(VENV)/oldest
NEWEST := $(VENV)/newest
QUICK := --numprocesses 2 -m "not ($(HEAVY) or cloud)"
CORE := $(addprefix tests/,api charts cli formats media read record server storage)
CORE += tests/released/test_runs.py tests/test_package.py
ON_A_DEVICE := tests/frameworks/torch tests/rules/test_non_finite.py
CORE_TOOLS := hypothesis pytest pytest-xdist safetensors
NEED_CHROMIUM := .ci/need chromium "$$CHROMIUM" chromium chromium-browser google-chrome
NEED_MNIST := test -d /usr/share/datasets/fashion-mnist || .ci/need dataset-fashion-mnist
WEB := $(VENV)/web
WEB_BIN := $(WEB)/node_modules/.bin

.PHONY: demo test test-all test-heavy test-cloud test-frameworks test-versions lint format gpu
.PHONY: bench bench-speed bench-scores

demo: $(VENV)/.base
	$(BIN)/stepscope demo $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(QUICK) $(ARGS)

test-all: test test-heavy test-cloud test-frameworks test-versions

test-heavy: $(VENV)/.all
	@$(NEED_CHROMIUM)
	@$(NEED_MNIST)
	$(PYTEST) -m "($(HEAVY)) and not cloud" $(ARGS)
	$(PYTEST) --simulate-device $(ON_A_DEVICE) $(ARGS)

test-cloud: $(VENV)/.all $(VENV)/.azurite $(FRAMEWORKS)/.all
	@.ci/need iproute2 ip
	@.ci/need slurmctld slurmctld /usr/sbin/slurmctld
	@.ci/need slurmd slurmd /usr/sbin/slurmd
	@.ci/need slurm-client sbatch
	@.ci/need munge munged /usr/sbin/munged
	@$(NEED_CHROMIUM)
	@$(NEED_MNIST)
	.ci/isolated $(PYTEST) --dist loadgroup -m cloud $(ARGS)

test-frameworks: $(FRAMEWORKS)/.all
	$(FRAMEWORKS)/bin/python -m pytest --numprocesses 2 tests/integrations $(ARGS)

test-versions: $(OLDEST)/.core $(NEWEST)/.core
	$(OLDEST)/bin/python -m pytest $(QUICK) $(CORE) $(ARGS)
	$(NEWEST)/bin/python -m pytest $(QUICK) $(CORE) $(ARGS)

lint: $(VENV)/.dev $(WEB)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(WEB_BIN)/biome ci --error-on-warnings
	$(WEB_BIN)/tsc

format: $(VENV)/.dev $(WEB)/.tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(WEB_BIN)/biome check --write

# With the machine's own Python, which has PyTorch for CUDA, pytest, hypothesis and the dependencies.
gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'there is no CUDA device'"
	PYTHONPATH=src $(PYTHON) -m pytest -m gpu tests/frameworks/torch $(ARGS)
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu_overhead

bench: bench-speed bench-scores

bench-speed: $(VENV)/.all $(FRAMEWORKS)/.all
	$(BIN)/python -m benchmarks.import_time
	$(FRAMEWORKS)/bin/python -m benchmarks.device_cost
	$(BIN)/python -m benchmarks.watch_overhead transformer
	$(BIN)/python -m benchmarks.watch_overhead transformer --variant compiled
	$(BIN)/python -m benchmarks.watch_overhead mlp-110k mlp-540k --steps 1000
	$(BIN)/python -m benchmarks.watch_overhead mlp-110k --steps 1000 --variant nan
	$(BIN)/python -m benchmarks.watch_overhead mlp-110k mlp-540k --incidents replay
	$(BIN)/python -m benchmarks.tensor_overhead
	$(BIN)/python -m benchmarks.writing
	$(BIN)/python -m benchmarks.reading
	$(BIN)/python -m benchmarks.traces
	$(BIN)/python -m benchmarks.logging_cost
	$(BIN)/python -m benchmarks.provenance
	.ci/isolated $(BIN)/python -m benchmarks.importing
	$(BIN)/python -m benchmarks.scale
	.ci/isolated $(BIN)/python -m benchmarks.starting
	$(BIN)/python -m benchmarks.faults
	.ci/isolated $(BIN)/python -m benchmarks.hangs
	$(BIN)/python -m benchmarks.dashboard
	.ci/isolated $(BIN)/python -m benchmarks.traffic

bench-scores: $(VENV)/.all
	$(BIN)/python -m benchmarks.diagnosis
	$(BIN)/python -m benchmarks.early_warnings
	$(BIN)/python -m benchmarks.parting

$(VENV)/.base: pyproject.toml constraints.txt $(wildcard src/stepscope/*/*.c)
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

$(VENV)/.azurite: | $(VENV)/.base
	@.ci/need npm npm
	npm install --prefix $(VENV) --no-audit --no-fund --ignore-scripts --silent azurite@3.35.0
	touch $@

$(WEB)/.tools: Makefile | $(VENV)/.base
	@.ci/need npm npm
	npm install --prefix $(WEB) --no-audit --no-fund --no-package-lock --ignore-scripts --silent \
		@biomejs/biome@2.6.11 typescript@7.1.2
	touch $@

$(FRAMEWORKS)/.all: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(FRAMEWORKS)
	$(FRAMEWORKS)/bin/python $(PIP_INSTALL) torch==2.13.0
	$(FRAMEWORKS)/bin/python $(PIP_INSTALL) --editable ".[test-frameworks]"
	touch $@

$(OLDEST)/.core: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python $(PIP) --editable . $$($(PYTHON) .ci/lowest) \
		$(CORE_TOOLS) matplotlib==3.8.4 tensorboard==2.16.2 torch==2.13.0
	touch $@

# Without PyTorch, whose builds for other Pythons are several gigabytes.
$(NEWEST)/.core: pyproject.toml
	$$(.ci/newest-python $(VENV)/python) -m venv $(NEWEST)
	$(NEWEST)/bin/python $(PIP) --editable . $(CORE_TOOLS) tensorboard
	touch $@
