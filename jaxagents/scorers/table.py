"""The scorers by name."""

from collections.abc import Callable, Sequence

from jaxagents.scorers.choices import picked_option
from jaxagents.scorers.game24 import makes_24
from jaxagents.scorers.maths import math_equal
from jaxagents.scorers.words import contains, exact_match, hotpotqa_f1, squad_f1
from jaxagents.types.tree import Task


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


SCORERS: dict[str, Callable[[str, Task], float]] = {
    "em": _on_answers(exact_match),
    "contains": _on_answers(contains),
    "squad_f1": _on_answers(squad_f1),
    "hotpotqa_f1": _on_answers(hotpotqa_f1),
    "math": _on_answers(math_equal),
    "choice": multiple_choice,
    "game24": game_of_24,
}


def scorer_for(task: Task) -> str | None:
    """The name in `SCORERS` that the task's layout calls for; None for ordinary questions."""
    return task.gold.get("scorer") or None
