"""Lists the scorers by name, and chooses the one that a task gets."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from jaxagents.scorers.choices import picked_option
from jaxagents.scorers.code import same_code
from jaxagents.scorers.game24 import makes_24
from jaxagents.scorers.literals import literal_score
from jaxagents.scorers.maths import math_equal
from jaxagents.scorers.numbers import DECIMAL_MARK, with_decimal_points
from jaxagents.scorers.words import contains, exact_match, hotpotqa_f1, squad_f1
from jaxagents.types.errors import UserError, unknown
from jaxagents.types.tree import Task

F = TypeVar("F", bound=Callable)

DEFAULT_METRIC = "hotpotqa_f1"
STRUCTURED = "structured"
"""This key of `Task.gold` names the field whose gold is an object, and not a text."""
NEEDS = {"choice": "choices", "game24": "numbers"}
"""These are the keys that a scorer reads from `Task.info`."""

_WORD_METRICS = {
    "em": exact_match,
    "contains": contains,
    "squad_f1": squad_f1,
    "hotpotqa_f1": hotpotqa_f1,
}


def _on_answers(scorer: Callable[[str, Sequence[str]], float]) -> Callable[[str, Task], float]:
    return lambda reply, task: scorer(reply, task.answers)


SCORERS: dict[str, Callable[[str, Task], float]] = {
    **{name: _on_answers(metric) for name, metric in _WORD_METRICS.items()},
    "math": _on_answers(math_equal),
    "code": _on_answers(same_code),
    "choice": lambda reply, task: float(picked_option(reply, task.info["choices"]) in task.answers),
    "game24": lambda reply, task: float(makes_24(reply, task.info["numbers"])),
}
"""Each scorer takes a reply and a task, and returns a score from 0 to 1."""


def scorer_for(task: Task) -> str | None:
    """Returns the name of the scorer that the task's file gave it, or None for ordinary text."""
    return task.gold.get("scorer") or None


def chosen_scorer(task: Task, metric: str, scorer: str | None) -> str:
    """Returns the name `scorer`, or else that of the task's own scorer, or else `metric`.

    It raises a `UserError` for an unknown name, and for a task that this scorer cannot score.
    """
    name = scorer or scorer_for(task) or metric
    for option, value in (("metric", metric), ("scorer", name)):
        if not isinstance(value, str) or value not in SCORERS:
            raise unknown(option, str(value), SCORERS)
    refuse_structured(task)
    if name in NEEDS and NEEDS[name] not in task.info:
        raise UserError(f"The scorer {name!r} needs {NEEDS[name]}, and task {task.id} has none.")
    return name


def refuse_structured(task: Task) -> None:
    """Raises a `UserError` if the task's gold is an object, which only a user's reward can read."""
    if not task.answers and (field := task.gold.get(STRUCTURED)):
        raise UserError(
            f"Field {field!r} holds structured gold, which no shipped reward can score. "
            "Set `reward` to a function of your own that reads task.gold. If one text in it is "
            f"the answer, give its path, as in data.fields.answers={field}.NAME."
        )


def score(prediction: str, task: Task, metric: str, scorer: str | None = None) -> float:
    """Scores a reply by the scorer that `chosen_scorer` names.

    A word metric is the official one if it is named as a scorer. As the fallback `metric`, it goes
    through `literal_score`, which keeps numbers and symbols apart.
    """
    name = chosen_scorer(task, metric, scorer)
    readings = {prediction}
    if task.gold.get(DECIMAL_MARK) == "comma":
        # A model may write points all the same, so 1.250 is read both ways.
        readings = {with_decimal_points(prediction, grouped_integers=on) for on in (True, False)}
    if name in _WORD_METRICS and not (scorer or scorer_for(task)):
        return max(literal_score(_WORD_METRICS[name], text, task.answers) for text in readings)
    if name == "math":
        return max(math_equal(text, task.answers) for text in readings)
    return SCORERS[name](prediction, task)


def scores_answers(reward: F) -> F:
    """Marks a reward that passes `metric` and `scorer` to `score`, so a run checks its gold."""
    reward.scores_answers = True  # type: ignore[attr-defined]
    return reward
