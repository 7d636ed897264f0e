"""Works out an evaluation's means, standard errors and gains from its items."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from jaxagents.types.tree import Episode, Tree

UNNAMED_METRIC = "reward"
"""This is the metric of an evaluation whose reward does not say what it measures."""


@dataclass(frozen=True)
class Evaluation:
    """Holds one set's results: a summary, an item for each task, and each episode's tree."""

    summary: dict[str, Any]
    items: list[dict[str, Any]]
    trees: list[Tree]

    def in_series(self, way: str) -> "Evaluation":
        """Returns the same results as part of another series of comparable scores."""
        items = [item | {"way": way} for item in self.items]
        return Evaluation(self.summary | {"way": way}, items, self.trees)


@dataclass(frozen=True)
class History:
    """Holds what finished episodes have earned so far. A failure must not score above any."""

    evals: Sequence[Mapping[str, Any]] = ()
    """These are the lines of earlier steps' evaluations."""
    in_training: float | None = None

    def lowest(self, way: str, now: float | None) -> float | None:
        """Returns the least that an episode has earned in a series, or failing that anywhere."""
        alike = [line["lowest_reward"] for line in self.evals if line["way"] == way]
        others = [line["lowest_reward"] for line in self.evals]
        for values in ([now, *alike], [self.in_training, *others]):
            if known := [value for value in values if value is not None]:
                return min(known)
        return None


def side_outcomes(episodes: Sequence[Episode]) -> dict[str, list[float]]:
    """Returns, in a game, each role's outcome in each episode."""
    roles = dict.fromkeys(role for episode in episodes for role in episode.reward.outcomes)
    return {role: [episode.reward.outcome_of(role) for episode in episodes] for role in roles}


def part_names(episodes: Iterable[Episode]) -> list[str]:
    """Returns the names of the parts that any of the episodes' rewards has."""
    return list(dict.fromkeys(name for episode in episodes for name in episode.reward.parts))


def part_values(episodes: Iterable[Episode], name: str) -> list[float]:
    """Returns one part's values. A failed episode has no parts, and counts as zero in each."""
    counted = (e for e in episodes if name in e.reward.parts or e.status == "failed")
    return [episode.reward.parts.get(name, 0.0) for episode in counted]


def summarise(items: Sequence[Mapping[str, Any]], samples: int) -> dict[str, Any]:
    """Returns the means over tasks. With k samples, `pass` is pass@k and `pass_all` pass^k."""
    measured = [item["measures"] for item in items]
    summary: dict[str, Any] = {"n": len(measured), "samples": samples}
    for name in dict.fromkeys(name for measures in measured for name in measures):
        values = [measures[name] for measures in measured if name in measures]
        summary[name], summary[f"{name}_se"] = mean_and_error(values)
    return summary


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    """Returns the mean and its standard error."""
    return fmean(values), stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0.0


def score_changes(items: Sequence[Mapping], before: Sequence[Mapping]) -> list[float]:
    """Returns the change in score of each task that both evaluations scored in the same way.

    Tasks are paired by their index in the set, as their text may have been masked. A failed
    episode gets the same score in both evaluations.
    """
    least = min((item["failure_reward"] for item in items), default=0)

    def scores(scored: Sequence[Mapping]) -> dict[tuple, float]:
        return {
            (item["way"], item["index"]): item["measures"]["score"]
            + item["failed_share"] * (least - item["failure_reward"])
            for item in scored
            if item["measures"]
        }

    old = scores(before)
    return [score - old[key] for key, score in scores(items).items() if key in old]


def is_no_change(changes: Sequence[float]) -> bool:
    """Returns whether every task kept its score, up to rounding."""
    return all(abs(change) < 1e-9 for change in changes)


def is_clear_change(changes: Sequence[float]) -> bool:
    """Returns whether the mean change is more than two standard errors from zero."""
    if is_no_change(changes):
        return False
    mean, error = mean_and_error(changes)
    return abs(mean) > 2 * error


def paired_gain(items: Sequence[Mapping], before: Sequence[Mapping]) -> dict[str, float]:
    """Returns the mean change in score as `gain` and `gain_se`, or nothing if no task is paired."""
    changes = score_changes(items, before)
    return dict(zip(("gain", "gain_se"), mean_and_error(changes), strict=True)) if changes else {}


def macro_mean(summaries: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Returns the mean over sets, in which every set weighs the same, whatever its size."""
    macro = {}
    for name in ("score", "em", "f1", "pass", "pass_all"):
        if all(name in summary for summary in summaries):
            macro[name] = fmean(summary[name] for summary in summaries)
            variance = sum(summary[f"{name}_se"] ** 2 for summary in summaries)
            macro[f"{name}_se"] = variance**0.5 / len(summaries)
    return macro
