"""What a test does when a program that it needs is missing."""

import os

import pytest

REQUIRED = "JAXAGENTS_REQUIRE_TEST_TOOLS"
"""CI sets this variable to 1, so that no test is skipped there for want of a program."""


def require(program, problem):
    """Skips the test if there is a `problem` with the program, or fails it under `REQUIRED`."""
    if problem:
        stop = pytest.fail if os.environ.get(REQUIRED) == "1" else pytest.skip
        stop(f"needs {program}, which `make test-tools` installs where it can: {problem}")
