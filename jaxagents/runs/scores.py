"""An evaluation's items, and their means, standard errors and gains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from jaxagents.types.tree import Tree


@dataclass(frozen=True)
class Evaluation:
    summary: dict[str, Any]
    items: list[dict[str, Any]]
    trees: list[Tree]
    """The first run of each task."""


def summarise(items: Sequence[Mapping[str, Any]], samples: int) -> dict[str, Any]:
    """Means over tasks. With k samples, `score` is avg@k and `pass` is pass@k."""
    measured = [item["measures"] for item in items if item["measures"]]
    summary: dict[str, Any] = {"n": len(measured), "samples": samples}
    for name in dict.fromkeys(name for measures in measured for name in measures):
        values = [measures[name] for measures in measured if name in measures]
        summary[name], summary[f"{name}_se"] = mean_and_error(values)
    return summary


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    return fmean(values), stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0.0


def paired_gain(items: Sequence[Mapping], before: Sequence[Mapping]) -> dict[str, float]:
    """The mean change in score over the tasks that both evaluations scored."""

    def scores(some: Sequence[Mapping]) -> dict[tuple, float]:
        scored = (item for item in some if item["measures"])
        return {(i["dataset"], i["id"], i["question"]): i["measures"]["score"] for i in scored}

    old = scores(before)
    changes = [score - old[key] for key, score in scores(items).items() if key in old]
    return dict(zip(("gain", "gain_se"), mean_and_error(changes), strict=True)) if changes else {}


def macro_mean(summaries: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Every set weighs the same, whatever its size."""
    macro = {}
    for name in ("score", "em", "f1", "pass"):
        if all(name in summary for summary in summaries):
            macro[name] = fmean(summary[name] for summary in summaries)
            variance = sum(summary[f"{name}_se"] ** 2 for summary in summaries)
            macro[f"{name}_se"] = variance**0.5 / len(summaries)
    return macro
