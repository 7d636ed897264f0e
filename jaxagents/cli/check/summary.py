"""Makes the results of `check`, and words them for a reader."""

from collections.abc import Callable, Sequence
from typing import Any

Result = dict[str, Any]
"""One check's outcome: its name as `check`, whether it `passed`, and its figures or `error`."""

Report = Callable[[Result], None]
"""What a stage calls with each result, as soon as it has it."""

TOLERANCE = {4: 1e-3, 2: 0.1}
"""How far two ways to compute a gradient or a log-prob may differ, by the compute type's bytes."""

_SHOWN_OF_STEPS = (
    *("workload", "tasks", "dtype", "fused_attention", "step_s", "tokens_per_s"),
    *("bandwidth_share", "mfu", "host_share", "peak_gb", "error"),
)
_LONGEST_VALUE = 300


def outcome(check: str, error: str = "", **figures: Any) -> Result:
    """Returns the result of a check, which has passed unless there is an `error`."""
    return {"check": check, "passed": not error, **figures, **({"error": error} if error else {})}


def one_line(result: Result) -> str:
    """Returns a result's verdict, name and main figures."""
    keys = _SHOWN_OF_STEPS if result["check"] == "steps" else result
    shown = [key for key in keys if key not in ("check", "passed", "at_s")]
    figures = [f"{key}={_short(result[key])}" for key in shown if result.get(key) is not None]
    return f"{'ok' if result['passed'] else 'FAILED':6} {result['check']}: {' '.join(figures)}"


def bug_report(results: Sequence[Result]) -> str:
    """Returns all the results as a block of Markdown."""
    passed = sum(result["passed"] for result in results)
    total = f"jaxagents check: {passed} of {len(results)} passed in {results[-1]['at_s']} s"
    lines = ["", "To report a bug or send us your figures, paste this:", "```", total]
    return "\n".join([*lines, *map(one_line, results), "```"])


def _short(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if value < 1000 else f"{value:.0f}"
    if isinstance(value, dict):
        return ",".join(f"{key}:{_short(item)}" for key, item in value.items())
    return " ".join(str(value).split())[:_LONGEST_VALUE]
