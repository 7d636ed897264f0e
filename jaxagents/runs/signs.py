"""Signs that a run rewards the wrong thing or has stopped learning, which it gives as it trains."""

import re
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from jaxagents.runs.logged import LoggedRun, known
from jaxagents.runs.scores import mean_and_error

Lines = Sequence[Mapping[str, Any]]

STEPS = 10
"""How many must show a sign."""
_Z_95 = 1.96
_RIGHTNESS = r"(.*_)?(em|f1|exact|accuracy|correct|success|solved|quality)(_.*)?"
_ONE_TEXT, _SOLVED = 0.95, 0.9


def warnings_so_far(run: LoggedRun, step: int) -> dict[str, str]:
    """By a key that stays the same from step to step."""
    metrics = [line for line in run.metrics if line["step"] <= step]
    scores = ([line for line in own if line["step"] <= step] for own in run.scores.values())
    found = dict(of_roles(metrics[:STEPS], metrics[-STEPS:]))
    return found | {key: text for own in scores for key, text in of_scores(own, metrics)}


def is_solved(early: Lines, late: Lines) -> bool:
    """A team that has learned its tasks rightly stops exploring."""
    before, after = known(early[:1], "reward"), known(late, "reward")
    return bool(before and after) and fmean(after) >= _SOLVED > before[0]


def of_roles(early: Lines, late: Lines) -> Iterator[tuple[str, str]]:
    for name in late[-1] if len(late) == STEPS else ():
        found, values = re.fullmatch("roles/(.+)/(flat_groups|commonest)", name), known(late, name)
        if not found or len(values) < STEPS:
            continue
        role, kind = found.groups()
        if kind == "flat_groups" and min(values) == 1 and not is_solved(early, late):
            advice = "Its episodes all earn the same, so it learns nothing from them."
            yield name, f"No group of {role!r} has had any variance for {STEPS} steps. {advice}"
        is_new = known(early, name)[:1] < [_ONE_TEXT]
        if kind == "commonest" and fmean(values) >= _ONE_TEXT and is_new:
            yield name, f"The replies of {role!r} have collapsed to one text, whatever its prompt."


def of_scores(lines: Lines, metrics: Lines) -> Iterator[tuple[str, str]]:
    """`lines` are one set's evaluations."""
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
            dict(zip(("reward", "reward_se"), mean_and_error(some), strict=True))
            for some in (rewards[:span], rewards[-span:])
        )
        if _is_above(late, early, "reward"):
            return f"The reward rose from {early['reward']:.2f} to {late['reward']:.2f}"
    return ""


def _is_above(one: Mapping[str, Any], other: Mapping[str, Any], name: str) -> bool:
    error = (one[f"{name}_se"] ** 2 + other[f"{name}_se"] ** 2) ** 0.5
    return one[name] - other[name] > _Z_95 * error
