"""Picks the best arm of a comparison, so that only that arm is scored on test data."""

from pathlib import Path
from statistics import fmean
from typing import Any

from jaxagents.runs.comparison.scoring import why_scored_otherwise
from jaxagents.runs.logs.reader import LoggedRun, find_runs, score_beside, set_of
from jaxagents.types.errors import UserError


def best_arm(folder: Path, step: int | str) -> tuple[str, list[LoggedRun], float, int]:
    """Finds the arm whose seeds have the best mean score at a step, on their first evaluation set.

    Returns its name, its runs, that score, and how many episodes those evaluations lost.
    """
    arms: dict[str, list[LoggedRun]] = {}
    for run in find_runs([folder]):
        arms.setdefault(run.path.parent.name, []).append(run)
        if step == "best" and run.unfinished:
            raise UserError(
                f"No arm in {folder} is the best yet, as {run.path} is at {run.unfinished}. "
                "Finish it, or name a step that every run has with --step."
            )

    def line_of(run: LoggedRun) -> dict[str, Any]:
        if step == "best":
            return run.best_line()
        for line in run.first_set():
            if line["step"] == step:
                return line
        raise UserError(f"{run.path} has no evaluation of step {step}.")

    lines = {name: list(map(line_of, runs)) for name, runs in arms.items()}
    every_line = [line for of_arm in lines.values() for line in of_arm]
    if len(set(map(set_of, every_line))) > 1:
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
    scores = {name: fmean(score_beside(line, every_line) for line in lines[name]) for name in lines}
    best = max(scores, key=scores.__getitem__)
    return best, arms[best], scores[best], sum(line["excluded"] for line in lines[best])
