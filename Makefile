PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST = $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(PYTEST_ARGS)

.PHONY: demo test test-all benchmark reproduce

demo: $(VENV)/installed-gymnasium
	$(BIN)/lsvi-jax run river-swim --episodes 2000 --seeds 256 --bonus-scale 0.3 1 3 --ridge 0.001 --out demo

test: $(VENV)/installed-test
	$(PYTEST) -m 'not slow'

test-all: $(VENV)/installed-test
	$(PYTEST)

benchmark: $(VENV)/installed-benchmarks
	$(BIN)/python benchmarks/speed.py

reproduce: $(VENV)/installed-test
	$(BIN)/python benchmarks/published/reproduce.py $(REPRODUCE_ARGS)

# Installs the package with one extra.
$(VENV)/installed-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
