"""Finds signs in a run's logs that it rewards the wrong thing, or has stopped learning."""

import re
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from jaxagents.runs.logs.reader import LoggedRun, known
from jaxagents.runs.logs.scores import mean_and_error

Lines = Sequence[Mapping[str, Any]]

STEPS = 10
"""So many steps must show a sign."""
_Z_95 = 1.96
_RIGHTNESS = r"(.*_)?(em|f1|exact|accuracy|correct|success|solved|quality)(_.*)?"
_ONE_TEXT, _SOLVED = 0.95, 0.9


def warnings_so_far(run: LoggedRun, step: int) -> dict[str, str]:
    """Returns the warnings up to a step, each by a key that stays the same from step to step."""
    metrics = [line for line in run.metrics if line["step"] <= step]
    warnings = dict(of_roles(metrics[:STEPS], metrics[-STEPS:]))
    for series in run.scores.values():
        warnings.update(of_scores([line for line in series if line["step"] <= step], metrics))
    return warnings


def is_solved(early: Lines, late: Lines) -> bool:
    """Returns whether the team has learned its tasks, and so is right to stop exploring."""
    before, after = known(early[:1], "reward"), known(late, "reward")
    return bool(before and after) and fmean(after) >= _SOLVED > before[0]


def of_roles(early: Lines, late: Lines) -> Iterator[tuple[str, str]]:
    """Yields a key and a warning for each role that has stalled, by the first and last steps."""
    for name in dict.fromkeys(name for line in late[-1:] for name in line):
        metric = re.fullmatch("roles/(.+)/(flat_groups|commonest)", name)
        if not metric or len(values := known(late, name)) < STEPS:
            continue
        role, kind = metric.groups()
        if kind == "flat_groups" and min(values) == 1 and not is_solved(early, late):
            advice = "Its episodes all earn the same, so it learns nothing from them."
            yield name, f"No group of {role!r} has had any variance for {STEPS} steps. {advice}"
        is_new = known(early, name)[:1] < [_ONE_TEXT]
        if kind == "commonest" and fmean(values) >= _ONE_TEXT and is_new:
            yield name, f"The replies of {role!r} have collapsed to one text, whatever its prompt."


def of_scores(lines: Lines, metrics: Lines) -> Iterator[tuple[str, str]]:
    """Yields a key and a warning for each measure of rightness that fell while the score rose."""
    if len(lines) < 2 or not (rise := _rise(lines[0], lines[-1], metrics)):
        return
    first, last = lines[0], lines[-1]
    for name in last:
        if re.fullmatch(_RIGHTNESS, name) and f"{name}_se" in first.keys() & last.keys():
            if first[name] == last[name] == 0:
                change = "stayed at 0"
            elif _is_above(first, last, name):
                change = f"fell from {first[name]:.2f} to {last[name]:.2f}"
            else:
                continue
            advice = "The team may be gaming its reward, so read some episodes."
            yield (
                f"{last['dataset']}/{name}",
                f"{rise}, but {name} on {last['dataset']} {change}. {advice}",
            )


def _rise(first: Mapping[str, Any], last: Mapping[str, Any], metrics: Lines) -> str:
    if _is_above(last, first, "score"):
        return f"The score rose from {first['score']:.2f} to {last['score']:.2f}"
    # Evaluations may have a reward of their own.
    rewards = known((line for line in metrics if line["step"] <= last["step"]), "reward")
    if (span := min(len(rewards) // 2, STEPS)) > 2:
        early, late = (
            dict(zip(("reward", "reward_se"), mean_and_error(part), strict=True))
            for part in (rewards[:span], rewards[-span:])
        )
        if _is_above(late, early, "reward"):
            return f"The reward rose from {early['reward']:.2f} to {late['reward']:.2f}"
    return ""


def _is_above(line: Mapping[str, Any], other: Mapping[str, Any], name: str) -> bool:
    error = (line[f"{name}_se"] ** 2 + other[f"{name}_se"] ** 2) ** 0.5
    return line[name] - other[name] > _Z_95 * error
