"""A generated world in which a tiny model can learn to use tools over several turns.

A question asks about a person, that person's master, or that master's rival, so it takes one, two
or three look-ups. Each task's facts are drawn anew, and only the tools can reach them.
Splits share no house, and therefore no question.
"""

import numpy as np

from jaxagents.demo.worlds.houses import HOUSES, MASTERS, PUPILS, VALUES, split_tasks
from jaxagents.types.errors import ActionError
from jaxagents.types.tree import Task

PEOPLE = [*PUPILS, *MASTERS]
# No question holds the name of a tool that it needs. Only the reward can teach the link.
_VERBS = {"town": "where lives", "craft": "what makes", "pet": "whom feeds"}
_CHAINS = {(): "", ("master",): "the teacher of", ("master", "rival"): "the foe of the teacher of"}


def _look_up(task: Task, kind: str, name: str) -> str:
    if name not in task.info["facts"][kind]:
        raise ActionError("unknown")
    return task.info["facts"][kind][name]


# These five are the tools. A model may be shown their docstrings, as their descriptions.
def master(task: Task, name: str) -> str:
    """Names the person who teaches this one."""
    return _look_up(task, "master", name)


def rival(task: Task, name: str) -> str:
    """Names this person's foe."""
    return _look_up(task, "rival", name)


def town(task: Task, name: str) -> str:
    """Says where a person lives."""
    return _look_up(task, "town", name)


def craft(task: Task, name: str) -> str:
    """Says what a person makes."""
    return _look_up(task, "craft", name)


def pet(task: Task, name: str) -> str:
    """Says which animal a person feeds."""
    return _look_up(task, "pet", name)


TOOLS = {tool.__name__: tool for tool in (master, rival, town, craft, pet)}
WORDS = [
    *PEOPLE,
    *HOUSES,
    *TOOLS,
    *(value for values in VALUES.values() for value in values),
    *" ".join([*_VERBS.values(), *_CHAINS.values()]).split(),
    *("unknown", "analyse", "plan", "use", "check", "answer", "STOP", "CONTINUE"),
]


def tasks(split: str) -> list[Task]:
    """Returns the tasks of `train`, `test` or `tune`."""
    return split_tasks(split, draw_task)


def draw_task(rng: np.random.Generator, houses: list[str] = HOUSES, name: str = "") -> Task:
    """Invents facts about eight people, and returns a question about them with the id `name`."""
    people = rng.permutation(PEOPLE)[:8].tolist()
    facts = {
        "master": dict(zip(people, people[1:] + people[:1], strict=True)),
        "rival": dict(zip(people, people[3:] + people[:3], strict=True)),
    }
    for topic, values in VALUES.items():
        facts[topic] = dict(zip(people, rng.permutation(values).tolist(), strict=True))
    topic = list(_VERBS)[rng.integers(len(_VERBS))]
    chain = list(_CHAINS)[rng.integers(len(_CHAINS))]  # The look-ups that lead to the person.
    answer = people[0]
    for tool in (*chain, topic):
        answer = facts[tool][answer]
    wording = f"{rng.choice(houses)} : {_VERBS[topic]} {_CHAINS[chain]} {people[0]} ?"
    question = " ".join(wording.split())
    return Task(question, (answer,), name, info={"facts": facts}, gold={"tools": (*chain, topic)})
