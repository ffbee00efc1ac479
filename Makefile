PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)
# Without cached bytecode, each process that a test starts compiles its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: dev demo ui test lint test-live test-views test-services test-release test-versions bench soak reference

demo: $(VENV)/.base
	$(BIN)/python examples/refine.py

ui: $(VENV)/.serve
	$(BIN)/python examples/tour.py build/tour
	$(BIN)/loopwright ui examples/tour.py --store build/tour/runs.db --evaluations build/tour --open

dev: $(VENV)/.dev

test: $(VENV)/.test
	$(BIN)/python -m pytest -n auto $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-live: $(VENV)/.test
	scripts/test-live

test-views: $(VENV)/.dev
	scripts/test-views

# More workers than cores, since these tests mostly wait for their servers.
test-services: $(VENV)/.dev
	scripts/test-services -n 4 $(ARGS)

test-release: $(VENV)/.dev
	$(BIN)/python -m pytest -m release -n auto $(ARGS)

test-versions: $(VENV)/.dev
	scripts/test-versions

bench:
	@PYTHON=$(PYTHON) scripts/bench

soak: $(VENV)/.test
	$(BIN)/python -m benchmarks.soak

reference: $(VENV)/.test
	$(BIN)/python scripts/reference.py

$(VENV)/.base: pyproject.toml
	@PYTHON=$(PYTHON) scripts/install $(VENV) -e .
	@touch $@

$(VENV)/.serve: pyproject.toml
	@PYTHON=$(PYTHON) scripts/install $(VENV) -e '.[serve]'
	@touch $(VENV)/.base $@

$(VENV)/.test $(VENV)/.dev: $(VENV)/.%: pyproject.toml
	@PYTHON=$(PYTHON) scripts/install $(VENV) -e '.[$*]'
	@touch $(VENV)/.base $(VENV)/.serve $(VENV)/.test $@  # each holds the ones before it
