"""Finds signs in a run's metrics that training has gone wrong."""

import math
from collections.abc import Callable, Iterator
from statistics import fmean

from jaxagents.runs.logs.reader import known
from jaxagents.runs.logs.signs import Lines, is_solved

# For each of a role's metrics: when its early and late means are alarming, and what that means.
_SIGNS: dict[str, tuple[Callable[[float, float], bool], str]] = {
    "entropy": (lambda early, late: late < early / 10, "it has almost stopped exploring"),
    "kl": (lambda early, late: late > 2, "it has moved far from its reference"),
    "reply_tokens": (
        lambda early, late: not early / 3 < late < early * 3,
        "its replies have changed length sharply",
    ),
    "cut": (lambda early, late: late > max(early + 0.2, 0.5), "most replies run out of tokens"),
    "valid": (lambda early, late: late < early - 0.2, "fewer of its replies are valid"),
}


def warnings_of(metrics: Lines) -> list[str]:
    """Returns a warning for each sign of collapse, from the first and last tenth of the steps."""
    if len(metrics) < 6:
        return []
    tenth = max(3, len(metrics) // 10)
    warnings = list(_role_warnings(metrics[:tenth], metrics[-tenth:]))
    rewards = [_mean(metrics[n : n + tenth], "reward") for n in range(0, len(metrics), tenth)]
    best = max(filter(math.isfinite, rewards), default=0)
    late = _mean(metrics[-tenth:], "reward")
    if best > 0 and late < best / 2:
        warnings.append(f"The reward fell from {best:.2f} to {late:.2f}.")
    if count := sum(known(metrics, "non_finite_updates")):
        warnings.append(f"{count} gradients were not finite, and were not applied.")
    return warnings


def _role_warnings(early: Lines, late: Lines) -> Iterator[str]:
    for name in sorted({name for line in early for name in line if name.startswith("roles/")}):
        role, _, kind = name.removeprefix("roles/").rpartition("/")
        before, after = _mean(early, name), _mean(late, name)
        is_trained = any(known(early, f"roles/{role}/{n}") for n in ("reward", "trained_tokens"))
        if kind not in _SIGNS or not is_trained or math.isnan(before + after):
            continue
        is_alarming, meaning = _SIGNS[kind]
        if is_alarming(before, after):
            label = kind.replace("_", " ")
            warning = f"{role}: {label} went from {before:.2f} to {after:.2f}, so {meaning}."
            if kind in ("entropy", "kl") and is_solved(early, late):
                warning += f" The reward has risen to {_mean(late, 'reward'):.2f},"
                warning += " so this may only mean that it has learned its job."
            yield warning


def _mean(lines: Lines, name: str) -> float:
    return fmean(known(lines, name) or [math.nan])
