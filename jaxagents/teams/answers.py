"""The reward for a team whose result is an answer."""

from jaxagents.scorers.table import DEFAULT_METRIC, chosen_scorer, score, scores_answers
from jaxagents.scorers.words import exact_match, hotpotqa_f1
from jaxagents.types.tree import Episode, Reward, Task


@scores_answers
def answer_reward(
    episode: Episode, task: Task, *, metric: str = DEFAULT_METRIC, scorer: str | None = None
) -> Reward:
    """Scores the team's result by `scorer`, or else as its layout says, or else by `metric`."""
    answer = "" if episode.result is None else str(episode.result)
    parts = {"em": exact_match(answer, task.answers), "f1": hotpotqa_f1(answer, task.answers)}
    name = chosen_scorer(task, metric, scorer)
    return Reward(score(answer, task, metric, scorer), parts, metric=name)
