"""Pools runs over seeds, and compares them."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from jaxagents.report.runs import LoggedRun

Arms = Mapping[str, Sequence[LoggedRun]]


def interval(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    """The mean, and half the width of Student's 95% interval, which takes two values or more."""
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return (known[0] if known else None), None
    return fmean(known), float(stdtrit(len(known) - 1, 0.975)) * stdev(known) / len(known) ** 0.5


def pool_seeds(runs: Sequence[LoggedRun]) -> Arms:
    """Runs that differ only in their seed, and so in their teacher's folder, are one arm."""
    alike: dict[str, list[LoggedRun]] = {}
    for run in runs:
        text = json.dumps(run.config | {"seed": 0}, sort_keys=True)
        alike.setdefault(re.sub(r"/seed-\d+", "", text), []).append(run)
    root = os.path.commonpath([run.path.resolve().parent for run in runs])
    arms: dict[str, list[LoggedRun]] = {}
    for same in alike.values():
        names = [os.path.relpath(run.path.resolve(), root) for run in same]
        stems = {re.sub(r"[-_/]*(seed)?[-_]*\d+$", "", name) for name in names} - {"", *arms}
        arms[stems.pop() if len(stems) == 1 < len(names) else ", ".join(names)] = same
    return arms


def compare(arms: Arms) -> list[dict[str, Any]]:
    """A row for each arm. `versus_first` pairs each seed with the same seed of the first arm."""
    first, *_ = arms.values()
    baseline, rows = {run.config["seed"]: run for run in first}, []
    for name, runs in arms.items():
        columns: dict[str, list] = {
            "start": [run.score(last=False) for run in runs],
            "score": [run.score(last=True) for run in runs],
            "gain": [_less(run.score(last=True), run.score(last=False)) for run in runs],
            "versus_first": [_ahead(run, baseline.get(run.config["seed"])) for run in runs],
            "tokens": [run.total("tokens") for run in runs],
            "seconds": [run.total("time/step") for run in runs],
            "peak_gb": [run.peak_gb for run in runs],
        }
        row: dict[str, Any] = {"arm": name, "seeds": len(runs), "scores": columns["score"]}
        for column, values in columns.items():
            row[column], row[f"{column}_ci"] = interval(values)
        rows.append(row)
    return rows


def _ahead(run: LoggedRun, other: LoggedRun | None) -> float | None:
    """Scores on different tasks or metrics do not compare."""
    if other is None or other is run or _evaluated_on(run) != _evaluated_on(other):
        return None
    return _less(run.score(last=True), other.score(last=True))


def _less(score: float | None, other: float | None) -> float | None:
    return None if score is None or other is None else score - other


def _evaluated_on(run: LoggedRun) -> set[tuple]:
    last = [line for line in run.evals if line["step"] == run.evals[-1]["step"]]
    return {(line["dataset"], line["tasks"], line["metric"]) for line in last}


_COLUMNS = {
    "start": ("Start", "{:.3f}"),
    "score": ("Score", "{:.3f}"),
    "gain": ("Gain", "{:+.3f}"),
    "versus_first": ("Against the first", "{:+.3f}"),
    "tokens": ("Tokens", "{:,.0f}"),
    "seconds": ("Seconds", "{:,.0f}"),
    "peak_gb": ("Peak GB", "{:.1f}"),
}


def as_table(rows: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """Headings, then a line of text for each arm."""

    def cell(row: Mapping[str, Any], column: str) -> str:
        form, half = _COLUMNS[column][1], row[f"{column}_ci"]
        text = "" if row[column] is None else form.format(row[column])
        return f"{text} ± {half:.3f}" if half is not None and ".3f" in form else text

    lines = [[row["arm"], str(row["seeds"]), *(cell(row, c) for c in _COLUMNS)] for row in rows]
    return [["Arm", "Seeds", *(heading for heading, _ in _COLUMNS.values())], *lines]
