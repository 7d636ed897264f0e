"""A generated world in which an orchestrator spawns a worker for each part of a question.

A question has two to five cues. A worker gets one cue, picks one of three tools, and reports what
that says. Nothing but the reward tells it which tool a cue needs. Each task's facts are drawn anew,
and splits share no house.
"""

from statistics import fmean

import numpy as np

from jaxagents.demo.worlds.houses import FACTS, HOUSES, VALUES, split_tasks
from jaxagents.rollout.team import Team
from jaxagents.types.tree import Episode, Reply, Reward, Task

TOPICS = list(VALUES)
_CUES = [start + end for start in ("ba", "di", "ko", "mu", "se", "ta") for end in "fglmnprs"]
_TOPIC_OF = dict(
    zip(_CUES, np.random.default_rng(0).permutation(16 * TOPICS).tolist(), strict=True)
)
WORDS = [
    *HOUSES,
    *FACTS,
    *_CUES,
    *TOPICS,
    *("worker", "<tool_call>", "</tool_call>", '{"name": "worker", "arguments": {"task": "', '"}}'),
    *(f'{{"name": "{topic}", "arguments": {{}}}}' for topic in TOPICS),
]


# These three are the workers' tools.
async def town(task: Task) -> str:
    """Says where the family lives."""
    return task.info["facts"]["town"]


async def craft(task: Task) -> str:
    """Says what the family makes."""
    return task.info["facts"]["craft"]


async def pet(task: Task) -> str:
    """Says which animal the family feeds."""
    return task.info["facts"]["pet"]


async def survey_team(team: Team, task: Task) -> Reply:
    """Lets the role `orchestrator` spawn as many of the role `worker` as it likes."""
    worker = team.subagent("worker", tools=[town, craft, pet], turns=2)
    return await team.agent("orchestrator", task.question, tools=[worker], turns=2)


def survey_reward(episode: Episode, task: Task, *, each_worker: bool = True) -> Reward:
    """Pays the share of the cues that the orchestrator answers rightly, in their order.

    With `each_worker`, a worker also earns 1 if its own report is right.
    """
    answers = task.gold["answers"]
    given = dict(enumerate(episode.result.text.split()))
    outcome = fmean(given.get(index) == answer for index, answer in enumerate(answers))
    local: dict = {}
    if each_worker:
        for calls, answer in zip(episode.trajectories_of("worker"), answers, strict=False):
            local[calls[0].scope] = {"report": calls[-1].reply.text == answer}
    workers = len(episode.trajectories_of("worker"))
    return Reward(outcome, {"workers": workers}, local, metric="right_share")


def draw_task(rng: np.random.Generator, houses: list[str] = HOUSES, name: str = "") -> Task:
    """Invents a family's three facts, and returns a question of two to five cues."""
    facts = {topic: str(rng.choice(values)) for topic, values in VALUES.items()}
    cues = rng.permutation(_CUES)[: rng.integers(2, 6)].tolist()
    question = f"{rng.choice(houses)} : {' '.join(cues)} ?"
    answers = [facts[_TOPIC_OF[cue]] for cue in cues]
    return Task(question, id=name, info={"facts": facts}, gold={"answers": answers})


def tasks(split: str) -> list[Task]:
    """Returns the tasks of `train`, `test` or `tune`."""
    return split_tasks(split, draw_task)
