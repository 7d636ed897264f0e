"""Turns a run's logs into the points of charts."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from jaxagents.runs.comparison.intervals import interval
from jaxagents.runs.logs.reader import LoggedRun, known
from jaxagents.runs.logs.signs import Lines

_MOST_POINTS = 250
Z_95 = 1.96
"""The standard errors in half of a 95% interval."""


class Point(NamedTuple):
    """A Point is one value of a line. In the page's JSON it is a list."""

    step: int
    value: float | None
    half: float | None = None
    """Half the width of its 95% interval."""
    note: str = ""
    """What the legend says of it, such as what it is a mean of."""


def spread(items: Sequence[Any], count: int = _MOST_POINTS) -> list[Any]:
    """Returns at most `count` items, evenly spaced, with the first and the last."""
    indices = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[index] for index in indices]


def metric_curve(metrics: Lines, name: str, longest: int) -> list[Point]:
    """Returns a metric's points. Neighbours are averaged so that a run of `longest` steps fits."""
    span = math.ceil(longest / _MOST_POINTS) or 1
    points = []
    for start in range(0, len(metrics), span):
        lines = metrics[start : start + span]
        first, last = lines[0]["step"], lines[-1]["step"]
        values = known(lines, name)
        note = f"mean of steps {first} to {last}" if first < last else ""
        points.append(Point(last, fmean(values) if values else None, note=note))
    return points


def score_curve(lines: Lines) -> list[Point]:
    """Returns the scores of one set's evaluations, with their intervals over questions."""
    return [
        Point(line["step"], line["score"], Z_95 * line["score_se"], _lost_note([line]))
        for line in spread(lines)
    ]


def warm_start_curves(lines: Lines) -> dict[str, list[Point]]:
    """Returns each model's training and held-out loss in the warm start, by its label."""
    curves = defaultdict(list)
    for line in lines:
        for name in line.keys() & {"loss", "held_out_loss"}:
            label = f"{line['model']} {name.replace('held_out_', 'held-out ')}".strip()
            curves[label].append(Point(line["step"], line[name], 0))
    return {label: spread(points) for label, points in sorted(curves.items())}


def pooled_reward(runs: Sequence[LoggedRun]) -> list[Point]:
    """Returns the training reward of an arm, as a mean over its seeds."""
    longest = max(len(run.metrics) for run in runs)
    return _pooled([metric_curve(run.metrics, "reward", longest) for run in runs], runs)


def pooled_score(runs: Sequence[LoggedRun]) -> list[Point]:
    """Returns an arm's mean over seeds and sets, at each step that was scored as the last was."""
    curves: list[list[Point]] = []
    lines_at: dict[int, list[dict]] = defaultdict(list)
    for run in runs:
        sets = [{line["step"]: line for line in lines} for lines in run.latest_scores.values()]
        steps = sorted(set.intersection(*map(set, sets))) if sets else []
        note = f"mean of {len(sets)} sets" if len(sets) > 1 else ""
        curves.append([])
        for step in steps:
            lines = [by_step[step] for by_step in sets]
            curves[-1].append(Point(step, fmean(line["score"] for line in lines), note=note))
            lines_at[step] += lines
    return [
        point._replace(note=_joined(point.note, _lost_note(lines_at[point.step])))
        for point in spread(_pooled(curves, runs))
    ]


def _lost_note(lines: Lines) -> str:
    """Returns how many episodes these evaluations lost to outages, as words for a chart."""
    lost = sum(line["excluded"] for line in lines)
    return f"{lost} episodes lost" if lost else ""


def _pooled(curves: Sequence[Sequence[Point]], runs: Sequence[LoggedRun]) -> list[Point]:
    """Returns the mean and interval of the runs' curves, at each step that all of them have."""

    def pool(points: Sequence[Point], note: str) -> Point:
        values = [point.value for point in points if point.value is not None]
        seeds = f"mean of {len(values)} seeds" if len(values) > 1 else ""
        step = round(fmean(point.step for point in points))
        return Point(step, *interval(values), _joined(seeds, note))

    by_step = [{point.step: point for point in curve} for curve in curves]
    steps = sorted(set.intersection(*map(set, by_step)))
    points = [pool([curve[step] for curve in by_step], by_step[0][step].note) for step in steps]
    # A budget of tokens ends each seed at its own step, so their ends make one more point.
    if steps and not any(run.unfinished for run in runs):
        ends = pool([curve[-1] for curve in curves], "each at its last step")
        if ends.step > steps[-1]:
            points.append(ends)
    return points


def _joined(*notes: str) -> str:
    return ", ".join(filter(None, notes))
