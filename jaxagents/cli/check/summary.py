"""Words the results of `check` for a reader."""

from collections.abc import Callable, Sequence
from typing import Any

Result = dict[str, Any]
"""One check's outcome: its name as `check`, whether it `passed`, and its figures or `error`."""

Report = Callable[[Result], None]
"""What a stage calls with each result, as soon as it has it."""

_SHOWN = {
    "steps": (
        *("workload", "tasks", "dtype", "fused_attention", "step_s", "tokens_per_s"),
        *("bandwidth_share", "mfu", "host_share", "peak_gb", "error"),
    )
}
_LONGEST_VALUE = 300


def one_line(result: Result) -> str:
    """Returns a result's verdict, name and main figures."""
    keys = _SHOWN.get(result["check"], [key for key in result if key not in ("check", "passed")])
    figures = (
        f"{k}={_short(result[k])}" for k in keys if k != "at_s" and result.get(k) is not None
    )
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
