"""Runs tests on a model's code in the sandbox."""

import json
import re
import sys
from collections.abc import Sequence
from contextlib import suppress

from jaxagents.tools.sandbox import Limits, run_job


def run_tests(
    code: str,
    tests: Sequence[str],
    limits: Limits,
    *,
    setup: str = "",
    helpers: str = "",
    entries: Sequence[str] = (),
) -> list[str]:
    """Why each test failed; empty text for one that passed. The time limit is for them all.

    Args:
        code: The model's program.
        tests: Programs that raise on a failure. They may call what the code defines.
        limits: The sandbox's.
        setup: Runs before the tests, and may also use the code.
        helpers: Defines names for the tests that the code cannot replace.
        entries: Names that come from the code even if a helper or a built-in has them.
    """
    used = set(re.findall(r"\b(\w+)\.", "\n".join([setup, *tests])))
    # MBPP's tests count on the modules that its solutions import.
    imports = "".join(f"import {name}\n" for name in sorted(used & sys.stdlib_module_names))
    job = {"tests": tests, "setup": setup, "helpers": imports + helpers, "entries": entries}
    ran = run_job([{"code": code, "tested": True}, job], limits)
    verdicts = []
    with suppress(ValueError):  # The last line may be cut short.
        for line in ran.output.splitlines()[: len(tests)]:
            verdicts.append(str(json.loads(line)))
    return verdicts + [ran.failure or "the tests did not finish"] * (len(tests) - len(verdicts))
