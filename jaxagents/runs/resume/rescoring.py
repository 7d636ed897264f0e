"""Tells whether a resumed run still scores as it did, by scoring its stored weights again.

An edit to the code, to a file that the reward reads or to a variable shows in the same way: the
same weights get other scores. The run's later scores then begin a new series.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxagents.runs.logs.scores import Evaluation, is_clear_change, is_no_change, score_changes

SAMPLE_TASKS = 64

Items = Sequence[Mapping[str, Any]]


def changed_scores(
    evaluate: Callable[[Sequence[int] | None], Evaluation], stored: Items, whole: bool, seed: int
) -> Evaluation | None:
    """Returns today's evaluation of all tasks if it differs from the stored one, or else None.

    Args:
        evaluate: Scores the tasks with these indices, or all of them.
        stored: The items that the same weights got earlier.
        whole: Checks every task, and not only a sample.
        seed: Draws the sample.
    """
    indices = sorted(random.Random(seed).sample(range(len(stored)), min(SAMPLE_TASKS, len(stored))))
    sample = evaluate(indices)
    is_enough = not whole or len(indices) == len(stored)
    if is_enough and is_no_change(_changes(sample.items, stored)):
        return None
    today = evaluate(None)
    changes = _changes(today.items, stored)
    if is_no_change(changes):
        return None
    if is_clear_change(changes):
        return today
    # A judge on a server, or rounding on an accelerator, may never give the same scores twice.
    differing = [
        item["index"]
        for item in today.items
        if not is_no_change(_changes([item], [stored[item["index"]]]))
    ]
    again = [*sample.items, *evaluate(differing).items]
    repeats = all(is_no_change(_changes([item], [today.items[item["index"]]])) for item in again)
    return today if repeats else None


def _changes(items: Items, before: Items) -> list[float]:
    """Returns the change in score of each task that had no outage in either evaluation.

    A task that lost an episode to an outage says nothing of how it is scored.
    """

    def without_outages(scored: Items) -> Items:
        return [item for item in scored if not item["excluded"]]

    return score_changes(without_outages(items), without_outages(before))
