"""What a test does when a program that it needs is missing."""

import os
from pathlib import Path

import pytest

REQUIRED = "JAXAGENTS_REQUIRE_TEST_TOOLS"
"""CI sets this variable to 1, so that no test is skipped there for want of a program."""


def require(program, problem):
    """Skips the test if there is a `problem` with the program, or fails it under `REQUIRED`."""
    if problem:
        stop = pytest.fail if os.environ.get(REQUIRED) == "1" else pytest.skip
        stop(f"needs {program}, which `make test-tools` installs where it can: {problem}")


def python_of(name):
    """The Python of an environment that `make test-all` makes. Without it, the test is skipped."""
    python = Path(__file__).parents[1] / f".venv-{name}/bin/python"
    if not python.exists():
        pytest.skip(f"needs `make .venv-{name}/.installed`")
    return str(python)
