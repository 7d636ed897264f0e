"""Pools runs over seeds, and compares them."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from jaxagents.runs.comparability import why_incomparable, why_scored_otherwise
from jaxagents.runs.logged import LoggedRun, find_runs, score_beside, set_of
from jaxagents.types.errors import UserError

Arms = Mapping[str, Sequence[LoggedRun]]


def interval(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    """The mean, and half the width of Student's 95% interval, which takes two values or more."""
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return (known[0] if known else None), None
    return fmean(known), float(stdtrit(len(known) - 1, 0.975)) * stdev(known) / len(known) ** 0.5


def pool_seeds(runs: Sequence[LoggedRun]) -> Arms:
    """Groups runs into arms.

    The runs of an arm differ only in their seed, and so in their teacher's folder. They were also
    scored on the same tasks.
    """
    alike: dict[str, list[LoggedRun]] = {}
    for run in runs:
        text = json.dumps([run.config | {"seed": 0}, sorted(run.latest_scores)], sort_keys=True)
        alike.setdefault(re.sub(r"/seed-\d+", "", text), []).append(run)
    root = os.path.commonpath([run.path.resolve().parent for run in runs])
    arms: dict[str, list[LoggedRun]] = {}
    for same in alike.values():
        names = [os.path.relpath(run.path.resolve(), root) for run in same]
        stems = {re.sub(r"[-_/]*(seed)?[-_]*\d+$", "", name) for name in names} - {"", *arms}
        arms[stems.pop() if len(stems) == 1 < len(names) else ", ".join(names)] = same
    return arms


def compare(arms: Arms) -> list[dict[str, Any]]:
    """Returns a row of scores and costs for each arm.

    `versus_first` pairs each seed with the same seed of the first arm. Where their scores were
    taken in different ways it is None, and `not_compared` says why.
    """
    first, *_ = arms.values()
    baseline, rows = {run.config["seed"]: run for run in first}, []
    for name, runs in arms.items():
        starts, ends = ([run.evaluation(last) for run in runs] for last in (False, True))
        others = {} if runs is first else baseline
        pairs = [(run, others[run.config["seed"]]) for run in runs if run.config["seed"] in others]
        reasons = {why_incomparable(*pair) for pair in pairs} - {""}
        columns: dict[str, list] = {
            "start": list(map(_macro, starts)),
            "score": list(map(_macro, ends)),
            "gain": list(map(_gain, ends, starts)),
            "versus_first": [] if reasons else [_lead(*pair) for pair in pairs],
            "tokens": [run.total("tokens") for run in runs],
            "seconds": [run.total("time/step") for run in runs],
            "peak_gb": [run.peak_gb for run in runs],
        }
        row: dict[str, Any] = {"arm": name, "seeds": len(runs), "scores": columns["score"]}
        for column, values in columns.items():
            row[column], row[f"{column}_ci"] = interval(values)
        row["excluded"] = sum(map(_lost_episodes, runs))
        row["not_compared"] = min(reasons, default=None)
        rows.append(row)
    return rows


def notes_on(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns a sentence for each arm that `compare` did not compare with the first."""
    return [
        f"The scores of {row['arm']} and {rows[0]['arm']} are not compared: {row['not_compared']}."
        for row in rows
        if row["not_compared"]
    ]


def _macro(scores: Mapping[tuple, float]) -> float | None:
    return fmean(scores.values()) if scores else None


def _gain(ends: Mapping[tuple, float], starts: Mapping[tuple, float]) -> float | None:
    return _macro({key: ends[key] - starts[key] for key in starts})


def _lead(run: LoggedRun, other: LoggedRun) -> float | None:
    """Returns how far a run's last scores are ahead of another's, with failures scored alike."""
    leads = {}
    for key, ours in run.latest_scores.items():
        theirs = other.latest_scores[key]
        both = [*ours, *theirs]
        leads[key] = score_beside(ours[-1], both) - score_beside(theirs[-1], both)
    return _macro(leads)


def _lost_episodes(run: LoggedRun) -> int:
    """Counts those of the first and the last evaluation, which are the two that a row shows."""
    shown = (line for lines in run.latest_scores.values() for line in lines[:1] + lines[1:][-1:])
    return sum(line.get("excluded", 0) for line in shown)


_COLUMNS = {
    "start": ("Start", "{:.3f}"),
    "score": ("Score", "{:.3f}"),
    "gain": ("Gain", "{:+.3f}"),
    "versus_first": ("Against the first", "{:+.3f}"),
    "excluded": ("Episodes lost", "{:,.0f}"),
    "tokens": ("Tokens", "{:,.0f}"),
    "seconds": ("Seconds", "{:,.0f}"),
    "peak_gb": ("Peak GB", "{:.1f}"),
}


def as_table(rows: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """Headings, then a line of text for each arm."""

    def cell(row: Mapping[str, Any], column: str) -> str:
        form, half = _COLUMNS[column][1], row.get(f"{column}_ci")
        text = "" if row[column] is None else form.format(row[column])
        return f"{text} ± {half:.3f}" if half is not None and ".3f" in form else text

    lines = [[row["arm"], str(row["seeds"]), *(cell(row, c) for c in _COLUMNS)] for row in rows]
    return [["Arm", "Seeds", *(heading for heading, _ in _COLUMNS.values())], *lines]


def best_arm(folder: Path, step: int | str) -> tuple[str, list[LoggedRun], float, int]:
    """Finds the arm whose seeds have the best mean score at a step, on their first evaluation set.

    Returns its name, its runs, that score, and how many episodes those evaluations lost.
    """
    arms: dict[str, list[LoggedRun]] = {}
    for run in find_runs([folder]):
        arms.setdefault(run.path.parent.name, []).append(run)

    def line_of(run: LoggedRun) -> dict[str, Any]:
        own = (
            [run.best_line()]
            if step == "best"
            else [x for x in run.first_set() if x["step"] == step]
        )
        if not own:
            raise UserError(f"{run.path} has no evaluation of step {step}.")
        return own[0]

    lines = {name: list(map(line_of, runs)) for name, runs in arms.items()}
    if len({set_of(line) for some in lines.values() for line in some}) > 1:
        raise UserError(f"The runs in {folder} were scored on different sets, so none is the best.")
    first, *_ = arms.values()
    baseline = {run.config["seed"]: run for run in first}
    for name, runs in arms.items():
        for run in runs:
            if reason := why_scored_otherwise(run, baseline.get(run.config["seed"], first[0])):
                raise UserError(
                    f"No arm in {folder} is the best, as the scores of {name} do not compare with "
                    f"those of {next(iter(arms))}: {reason}. Evaluate the runs one by one."
                )
    every_line = [line for some in lines.values() for line in some]
    scores = {name: fmean(score_beside(line, every_line) for line in lines[name]) for name in lines}
    best = max(scores, key=scores.__getitem__)
    return best, arms[best], scores[best], sum(line.get("excluded", 0) for line in lines[best])
