PYTHON ?= python3
PYTHON312 ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin
# The pins were resolved on Python 3.11. Later Pythons get the newest jax that they support.
PINS := $(shell $(PYTHON) -c 'import sys; print("-c constraints.txt" * (sys.version_info < (3, 12)))')
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
# constraints.txt has the oldest JAX that pyproject.toml allows, and this is the newest.
NEWEST_JAX := 0.12.1
# What `check` and `bench` need, beyond the usual stack of JAX and transformers.
WHEELS := annotated-types bm25s frostwork ml-collections pydantic pydantic-core tenacity \
	tensorboardx typing-extensions typing-inspection w3lib

.PHONY: demo test test-all test-compile test-long test-newest test-tools lint wheels

demo: $(VENV)/.installed
	$(BIN)/jaxagents train mhgpo:demo --workdir runs/demo

test: $(VENV)/.installed-dev test-tools
	$(PYTEST) -m 'not long and not slow and not compiler'

test-long: $(VENV)/.installed-dev test-tools
	$(PYTEST) -m 'long and not slow'

test-all: $(VENV)/.installed-dev test-tools .venv-clients/.installed .venv-verifiers/.installed
	$(PYTEST) -m 'not compiler'

test-newest: .venv-newest/.installed
	.venv-newest/bin/pytest tests/backends/test_lowering.py

test-compile: .venv-compile/.installed
	.venv-compile/bin/pytest -m compiler tests/backends/test_cuda_compiler.py

test-tools:
	tests/install_tools.sh

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For a GPU machine with Python 3.12 and no network: pip install --no-index --no-deps .whl/*.whl
wheels: $(VENV)/.installed
	rm -rf .whl build
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir .whl .
	$(BIN)/pip freeze --exclude-editable > .whl/versions.txt
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --python-version 3.12 \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		--constraint .whl/versions.txt --dest .whl $(WHEELS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet $(PINS) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet $(PINS) --editable '.[dev]'
	touch $@ $(VENV)/.installed

.venv-newest/.installed: pyproject.toml Makefile
	$(PYTHON312) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --editable . 'jax==$(NEWEST_JAX)' pytest
	touch $@

# These two have pins that clash with ours, so their tests run them as child processes.
.venv-clients/.installed: Makefile
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --quiet autogen-agentchat==0.7.5 'autogen-ext[openai]==0.7.5' \
		dspy==3.5.1 smolagents==1.26.0
	touch $@

.venv-verifiers/.installed: Makefile
	$(PYTHON) -m venv .venv-verifiers
	.venv-verifiers/bin/pip install --quiet 'verifiers[openenv]==0.4.0' uv
	touch $@

.venv-compile/.installed: pyproject.toml
	$(PYTHON312) -m venv .venv-compile
	.venv-compile/bin/pip install --quiet --editable '.[compile]' pytest
	touch $@
