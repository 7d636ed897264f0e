PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The pins were resolved on Python 3.11. Later Pythons get the newest jax that they support.
PINS := $(shell $(PYTHON) -c 'import sys; print("-c constraints.txt" * (sys.version_info < (3, 12)))')

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(BIN)/jaxagents train mhgpo:demo --workdir runs/demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet $(PINS) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet $(PINS) --editable '.[dev]'
	touch $@ $(VENV)/.installed
