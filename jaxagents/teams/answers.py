"""The reward for a team whose result is an answer."""

from jaxagents.scorers.table import SCORERS, scorer_for
from jaxagents.scorers.words import exact_match, hotpotqa_f1
from jaxagents.types.errors import unknown
from jaxagents.types.tree import Episode, Reward, Task


def answer_reward(episode: Episode, task: Task, *, metric: str = "hotpotqa_f1") -> Reward:
    """Scores the team's result by `metric`, unless the task's layout calls for another scorer."""
    if metric not in SCORERS:
        raise unknown("metric", metric, SCORERS)
    answer = "" if episode.result is None else str(episode.result)
    parts = {"em": exact_match(answer, task.answers), "f1": hotpotqa_f1(answer, task.answers)}
    scorer = scorer_for(task) or metric
    return Reward(SCORERS[scorer](answer, task), parts, metric=scorer)
