"""Signs in a run's metrics that training has gone wrong."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from jaxagents.runs.logged import known
from jaxagents.runs.signs import is_solved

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


def warnings_of(metrics: Sequence[Mapping[str, Any]]) -> list[str]:
    """Compares the first and the last tenth of the steps."""
    if len(metrics) < 6:
        return []
    span = max(3, len(metrics) // 10)

    def mean(name: str, lines: Sequence[Mapping[str, Any]]) -> float:
        values = known(lines, name)
        return fmean(values) if values else float("nan")

    found, solved = [], is_solved(metrics[:span], metrics[-span:])
    for name in sorted({name for line in metrics[:span] for name in line}):
        owner, _, kind = name.rpartition("/")
        trained = any(known(metrics[:span], f"{owner}/{n}") for n in ("reward", "trained_tokens"))
        if owner.startswith("roles/") and kind in _SIGNS and trained:
            early, late = mean(name, metrics[:span]), mean(name, metrics[-span:])
            if not math.isnan(early + late) and _SIGNS[kind][0](early, late):
                found.append(
                    f"{owner.removeprefix('roles/')}: {kind.replace('_', ' ')} went from "
                    f"{early:.2f} to {late:.2f}, so {_SIGNS[kind][1]}."
                )
                if solved and kind in ("entropy", "kl"):
                    found[-1] += (
                        f" The reward has risen to {mean('reward', metrics[-span:]):.2f}, so this "
                        "may only mean that it has learned its job."
                    )
    rewards = [mean("reward", metrics[n : n + span]) for n in range(0, len(metrics), span)]
    best = max(filter(math.isfinite, rewards), default=0)
    late = mean("reward", metrics[-span:])
    if late < best - abs(best) / 2 and best > 0:
        found.append(f"The reward fell from {best:.2f} to {late:.2f}.")
    if count := sum(known(metrics, "non_finite_updates")):
        found.append(f"{count} gradients were not finite, and were not applied.")
    return found
