"""Says how each set was read, and refuses one that its reward cannot score. No model is needed."""

import inspect
import random
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS
from typing import NamedTuple

from ml_collections import ConfigDict

from jaxagents.assembly.datasets import Dataset
from jaxagents.config.functions import resolve
from jaxagents.config.recipes import Preset
from jaxagents.rollout.judging import JUDGE
from jaxagents.scorers.table import chosen_scorer, refuse_structured, score, scorer_for
from jaxagents.support.progress import say
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Task

SAMPLE = 200


class _Scoring(NamedTuple):
    """Holds the options of a shipped reward of answers."""

    metric: str
    scorer: str | None

    def name(self, task: Task) -> str:
        """Returns the name of the scorer that judges a task."""
        if self.metric != JUDGE:
            return chosen_scorer(task, self.metric, self.scorer)
        refuse_structured(task)
        return chosen_scorer(task, "em", self.scorer) if self.scorer else JUDGE

    def uses_metric(self, task: Task) -> bool:
        """Returns whether `metric` decides how a task is scored."""
        return not self.scorer and (self.metric == JUDGE or not scorer_for(task))


def _scoring(config: ConfigDict, *, training: bool) -> _Scoring | None:
    """Returns a shipped reward's options, or None for another, which may read tasks as it likes."""
    reward = resolve("reward", config.reward)
    if not getattr(reward, "scores_answers", False):
        return None
    options = {**config.reward_options, **({} if training else config.eval.reward_options)}
    default = inspect.signature(reward).parameters["metric"].default
    return _Scoring(options.get("metric", default), options.get("scorer"))


def check_sets(
    config: ConfigDict,
    training: Sequence[Dataset],
    held_out: Sequence[Dataset],
    *,
    quiet: bool = False,
) -> None:
    """Says how each set was read, unless `quiet`, and refuses gold that does not score 1."""
    described = set()
    for sets, is_training in ((training, True), (held_out, False)):
        scoring = _scoring(config, training=is_training)
        for data in sets:
            try:
                names = [scoring.name(t) if scoring else "the reward's own" for t in data.tasks]
            except UserError as error:
                raise UserError(f"{data.name}: {error}") from None
            if data.reading and not quiet and data.reading.source not in described:
                described.add(data.reading.source)
                say(data.reading.summary(names))
            if scoring:
                _check_gold(data, scoring, names, config.seed)


def _check_gold(data: Dataset, scoring: _Scoring, names: Sequence[str], seed: int) -> None:
    answered = [index for index, task in enumerate(data.tasks) if task.answers]
    if not answered and "game24" not in names:
        raise UserError(
            f"No task of {data.name} has a gold answer, so every reward would be 0. Name the "
            "field with data.fields.answers, or set `reward` to a function of your own."
        )
    metric = "em" if scoring.metric == JUDGE else scoring.metric
    for index in sorted(random.Random(seed).sample(answered, min(SAMPLE, len(answered)))):
        task, name = data.tasks[index], names[index]
        replies = _gold_replies(task, name)
        if name != JUDGE and not any(score(r, task, metric, scoring.scorer) == 1 for r in replies):
            place = data.reading.places[index] if data.reading else f"{data.name}, task {task.id}"
            raise UserError(
                f"{place}: the gold answer {task.answers[0][:80]!r} to {task.question[:80]!r} "
                f"does not score 1 by {name!r}. Mend the row, or set reward_options.scorer."
            )


def _gold_replies(task: Task, scorer: str) -> Sequence[str]:
    if scorer != "choice":
        return task.answers
    # An option's text may itself be a letter, as a blood group is.
    pairs = zip(LETTERS, task.info["choices"], strict=False)
    return [letter for letter, option in pairs if option in task.answers]


def refuse_unused_metric(
    config: ConfigDict, training: Sequence[Dataset], held_out: Sequence[Dataset]
) -> None:
    """Refuses a `metric` option that applies to no task, in a config that is new."""
    at_eval = config.eval.reward_options
    both = [(True, training)]
    if "metric" not in at_eval:
        both.append((False, held_out))
    for key, options, uses in (
        ("reward_options", config.reward_options, both),
        ("eval.reward_options", at_eval, [(False, held_out)]),
    ):
        if "metric" not in options or isinstance(options["metric"], Preset):
            continue
        scored = [
            (scoring, task)
            for is_training, sets in uses
            if (scoring := _scoring(config, training=is_training))
            for data in sets
            for task in data.tasks
        ]
        if scored and not any(scoring.uses_metric(task) for scoring, task in scored):
            names = ", ".join(sorted({scoring.name(task) for scoring, task in scored}))
            raise UserError(
                f"{key}.metric={options['metric']} applies to no task, as all are scored by "
                f"{names}. Leave it out. {key}.scorer is what overrules a file's layout."
            )
