"""Measures how fast runs learn for their tokens. This can rank arms that all end at one score."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from jaxagents.runs.comparison.intervals import interval
from jaxagents.runs.logs.reader import LoggedRun, known, score_beside


class Curve(NamedTuple):
    """Holds a run's score at each evaluation, and the tokens that it had sampled by then.

    Between two evaluations the score is taken to change along a straight line.
    """

    tokens: np.ndarray
    scores: np.ndarray

    def area(self, budget: float) -> float:
        """Returns the area under the curve from 0 to `budget` tokens, as a mean score."""
        tokens = np.array([0, *self.tokens[self.tokens < budget], budget])
        scores = np.interp(tokens, self.tokens, self.scores)
        return float(np.diff(tokens) @ (scores[1:] + scores[:-1]) / 2 / budget)

    def tokens_to_reach(self, score: float) -> float | None:
        """Returns the tokens at which the curve first reaches a score, or None if it never does."""
        if not (reached := np.flatnonzero(self.scores >= score)).size:
            return None
        if not reached[0]:
            return 0.0
        around = slice(reached[0] - 1, reached[0] + 1)
        return float(np.interp(score, self.scores[around], self.tokens[around]))


def curve_of(run: LoggedRun) -> Curve | None:
    """Returns a finished run's curve, if it was scored at step 0, at its end, and in between.

    The score is the mean over the evaluation sets. A teacher's tokens come before step 0.
    """
    series = [
        {line["step"]: score_beside(line, lines) for line in lines}
        for lines in run.latest_scores.values()
    ]
    steps = sorted(set.intersection(*map(set, series))) if series else []
    if run.unfinished or len(steps) < 3 or steps[0] or not run.total("tokens"):
        return None
    tokens = [run.total("tokens") - sum(known(run.metrics[step:], "tokens")) for step in steps]
    scores = [fmean(by_step[step] for by_step in series) for step in steps]
    return Curve(np.array(tokens, float), np.array(scores))


def speeds_of(
    curves: Mapping[str, Mapping[int, Curve]], reach: float | None
) -> dict[str, dict[str, Any]]:
    """Returns the fields of each arm's row that say how fast it learned, from its curves by seed.

    `tokens_to_reach` is None unless all seeds reached the score, as a mean of the rest flatters.
    """
    first, *_ = curves
    listed_curves = [list(of_seeds.values()) for of_seeds in curves.values() if of_seeds]
    budget = _common_budget([curve for of_arm in listed_curves for curve in of_arm])
    reach = _halfway(listed_curves) if reach is None else reach
    areas = {
        name: {seed: curve.area(budget or 0) for seed, curve in curves[name].items()}
        for name in curves
    }
    speeds = {}
    for name in curves:
        needed = [curve.tokens_to_reach(reach or 0) for curve in curves[name].values()]
        shared_seeds = areas[name].keys() & areas[first].keys() if name != first else ()
        columns: dict[str, list] = {
            "area": list(areas[name].values()),
            "area_versus_first": [areas[name][seed] - areas[first][seed] for seed in shared_seeds],
            "tokens_to_reach": [] if None in needed else needed,
        }
        speeds[name] = {
            "areas": columns["area"],
            "area_tokens": budget,
            "reach": reach,
            "seeds_that_reach": sum(tokens is not None for tokens in needed) if needed else None,
        }
        for column, values in columns.items():
            speeds[name][column], speeds[name][f"{column}_ci"] = interval(values)
    return speeds


def _common_budget(curves: Sequence[Curve]) -> float | None:
    """Returns the most tokens that all of these curves cover."""
    return min((float(curve.tokens[-1]) for curve in curves), default=None)


def _halfway(curves_by_arm: Sequence[Sequence[Curve]]) -> float | None:
    """Returns the score that is halfway from the first arm's start to the best arm's end."""
    if not curves_by_arm:
        return None
    start = fmean(curve.scores[0] for curve in curves_by_arm[0])
    best_end = max(fmean(curve.scores[-1] for curve in curves) for curves in curves_by_arm)
    return (start + best_end) / 2
