"""Holds the default reward, which scores a team's result as an answer."""

from jaxagents.scorers.table import DEFAULT_METRIC, chosen_scorer, score, scores_answers
from jaxagents.scorers.words import exact_match, hotpotqa_f1
from jaxagents.types.tree import Episode, Reward, Task


@scores_answers
def answer_reward(
    episode: Episode, task: Task, *, metric: str = DEFAULT_METRIC, scorer: str | None = None
) -> Reward:
    """Scores the text of the team's result against the task's gold answers.

    Exact match and F1 are also logged, as the parts `em` and `f1`.

    Args:
        metric: The scorer for ordinary questions. A task whose data layout calls for its own
            scorer, as a maths problem does, gets that one instead.
        scorer: The scorer for every task, whatever its layout. docs/data.md lists them.

    Example:
        jaxagents train recipe.py --workdir runs/em --config.reward_options.metric=em
    """
    answer = "" if episode.result is None else str(episode.result)
    parts = {"em": exact_match(answer, task.answers), "f1": hotpotqa_f1(answer, task.answers)}
    name = chosen_scorer(task, metric, scorer)
    return Reward(score(answer, task, metric, scorer), parts, metric=name)
