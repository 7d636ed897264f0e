"""A run's logs as the points of charts."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from jaxagents.runs.comparison import interval
from jaxagents.runs.logged import LoggedRun, known

POINTS = 250


class Point(NamedTuple):
    step: int
    value: float | None
    half: float | None = None
    mean_of: str = ""


def spread(items: Sequence[Any], count: int) -> list[Any]:
    """At most `count` items, evenly spaced, with the first and the last."""
    indices = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[index] for index in indices]


def metric_curve(metrics: Sequence[Mapping[str, Any]], name: str, longest: int) -> list[Point]:
    """Neighbouring steps are averaged, so that a run of `longest` has at most `POINTS`."""
    span, points = math.ceil(longest / POINTS) or 1, []
    for start in range(0, len(metrics), span):
        lines = metrics[start : start + span]
        first, last, values = lines[0]["step"], lines[-1]["step"], known(lines, name)
        mean = fmean(values) if values else None
        points.append(Point(last, mean, None, f"mean of steps {first} to {last}" * (first < last)))
    return points


def pooled_reward(runs: Sequence[LoggedRun]) -> list[Point]:
    longest = max(len(run.metrics) for run in runs)
    return _pooled([metric_curve(run.metrics, "reward", longest) for run in runs], runs)


def pooled_score(runs: Sequence[LoggedRun]) -> list[Point]:
    """The mean of the sets, at each step that was scored as the last one was."""
    curves = []
    lines_at: dict[int, list[dict[str, Any]]] = defaultdict(list)
    for run in runs:
        sets = [{line["step"]: line for line in lines} for lines in run.latest_scores.values()]
        steps = sorted(set.intersection(*map(set, sets))) if sets else []
        note = f"mean of {len(sets)} sets" * (len(sets) > 1)
        means = {step: fmean(lines[step]["score"] for lines in sets) for step in steps}
        curves.append([Point(step, mean, None, note) for step, mean in means.items()])
        for step in steps:
            lines_at[step] += [lines[step] for lines in sets]
    points = []
    for point in spread(_pooled(curves, runs), POINTS):
        notes = filter(None, (point.mean_of, lost_note(lines_at[point.step])))
        points.append(point._replace(mean_of=", ".join(notes)))
    return points


def lost_note(lines: Sequence[Mapping[str, Any]]) -> str:
    """Returns how many episodes these evaluations lost to outages, as words for a chart."""
    lost = sum(line.get("excluded", 0) for line in lines)
    return f"{lost} episodes lost" if lost else ""


def _pooled(curves: Sequence[Sequence[Point]], runs: Sequence[LoggedRun]) -> list[Point]:
    """The mean and interval at each step that every seed has, and at the ends of finished ones."""

    def pool(points: Sequence[Point], note: str) -> Point:
        values = [point.value for point in points if point.value is not None]
        notes = (f"mean of {len(values)} seeds" * (len(values) > 1), note)
        step = round(fmean(point.step for point in points))
        return Point(step, *interval(values), ", ".join(filter(None, notes)))

    by_step = [{point.step: point for point in curve} for curve in curves]
    steps = sorted(set.intersection(*map(set, by_step)))
    points = [pool([one[step] for one in by_step], by_step[0][step].mean_of) for step in steps]
    # A budget of tokens ends each at its own step.
    if steps and len(set(map(max, by_step))) > 1 and not any(run.unfinished for run in runs):
        ends = pool([curve[-1] for curve in curves], "each at its last step")
        points += [ends] * (ends.step > steps[-1])
    return points
