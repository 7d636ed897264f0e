"""The scorers by name, and which of them a task gets."""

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
"""The key of `Task.gold` that names the field whose gold is an object, and not a text."""
NEEDS = {"choice": "choices", "game24": "numbers"}
"""What a scorer reads from `Task.info`."""


def multiple_choice(prediction: str, task: Task) -> float:
    """Whether the reply picks the right one of `task.info["choices"]`, by letter or by text."""
    options = task.info["choices"]
    picked = picked_option(prediction, options)
    return float(picked is not None and options[picked] in task.answers)


def game_of_24(prediction: str, task: Task) -> float:
    """Whether the reply makes 24 of `task.info["numbers"]`, in any valid way."""
    return float(makes_24(prediction, task.info["numbers"]))


def _on_answers(scorer: Callable[[str, Sequence[str]], float]) -> Callable[[str, Task], float]:
    return lambda prediction, task: scorer(prediction, task.answers)


_WORD_METRICS = {
    "em": exact_match,
    "contains": contains,
    "squad_f1": squad_f1,
    "hotpotqa_f1": hotpotqa_f1,
}
SCORERS: dict[str, Callable[[str, Task], float]] = {
    **{name: _on_answers(metric) for name, metric in _WORD_METRICS.items()},
    "math": _on_answers(math_equal),
    "code": _on_answers(same_code),
    "choice": multiple_choice,
    "game24": game_of_24,
}


def scorer_for(task: Task) -> str | None:
    """The name in `SCORERS` that the task's layout calls for; None for ordinary questions."""
    return task.gold.get("scorer") or None


def chosen_scorer(task: Task, metric: str, scorer: str | None) -> str:
    """`scorer`, or else the layout's, or else `metric`. It refuses a task that it cannot score."""
    name = scorer or scorer_for(task) or metric
    for kind, given in (("metric", metric), ("scorer", name)):
        if not isinstance(given, str) or given not in SCORERS:
            raise unknown(kind, str(given), SCORERS)
    refuse_structured(task)
    if name in NEEDS and NEEDS[name] not in task.info:
        raise UserError(f"The scorer {name!r} needs {NEEDS[name]}, and task {task.id} has none.")
    return name


def refuse_structured(task: Task) -> None:
    if not task.answers and (field := task.gold.get(STRUCTURED)):
        raise UserError(
            f"Field {field!r} holds structured gold, which no shipped reward can score. "
            "Set `reward` to a function of your own that reads task.gold. If one text in it is "
            f"the answer, give its path, as in data.fields.answers={field}.NAME."
        )


def score(prediction: str, task: Task, metric: str, scorer: str | None = None) -> float:
    """A word metric that stands in for a missing scorer keeps numbers and symbols apart."""
    name = chosen_scorer(task, metric, scorer)
    if name in _WORD_METRICS and not (scorer or scorer_for(task)):
        metric_of_words = _WORD_METRICS[name]
        readings = _readings(prediction, task)
        return max(literal_score(metric_of_words, text, task.answers) for text in readings)
    if name == "math":
        return max(math_equal(text, task.answers) for text in _readings(prediction, task))
    return SCORERS[name](prediction, task)


def _readings(prediction: str, task: Task) -> set[str]:
    """Returns the reply with decimal points, if the task's file has decimal commas.

    A model may write points all the same, so 1.250 is read both ways.
    """
    if task.gold.get(DECIMAL_MARK) != "comma":
        return {prediction}
    return {with_decimal_points(prediction, grouped_integers=flag) for flag in (True, False)}


def scores_answers(reward: F) -> F:
    """Marks a reward that passes `metric` and `scorer` to `score`, so a run checks its gold."""
    reward.scores_answers = True  # type: ignore[attr-defined]
    return reward
