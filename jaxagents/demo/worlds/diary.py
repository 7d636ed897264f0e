"""A generated world whose facts do not fit an agent's context, so that it must keep notes.

The reader pages through a diary, and may answer only once it has reached the end. The first three
pages give a town, a craft and a pet, and the question needs one of them. By the end, those pages
have long left the context. Each task's pages are drawn anew, and splits share no house.
"""

from collections.abc import Sequence

import numpy as np

from jaxagents.demo.worlds.houses import FACTS, HOUSES, MASTERS, VALUES, split_tasks
from jaxagents.rollout.team import Team
from jaxagents.types.tree import Episode, Reply, Reward, Task

END, SUMMARY_REQUEST = "end", "note"
# No question holds the word that its page begins with. Only the reward can teach the link.
_QUESTIONS = {"town": "where lives", "craft": "what makes", "pet": "whom feeds"}
WORDS = [
    *HOUSES,
    *FACTS,
    *MASTERS,
    *VALUES,
    *" ".join(_QUESTIONS.values()).split(),
    *("guest", "read", END, SUMMARY_REQUEST, "notes"),
    *("<tool_call>", "</tool_call>", '{"name": "read", "arguments": {}}'),
]


class Diary:
    """A Diary gives its pages one at a time, and only once."""

    def __init__(self, pages: Sequence[str]) -> None:
        self._pages = iter(pages)

    async def read(self) -> str:
        """Turns the page."""
        return next(self._pages, END)


async def reader_team(team: Team, task: Task, *, context: str = "summarise") -> Reply:
    """Lets the role `reader` page through the diary. The role `summariser` writes its notes."""
    diary = team.env(Diary, task.info["pages"])
    return await team.agent(
        "reader",
        task.question,
        tools=[diary.read],
        turns=10,
        context=context,
        summariser="summariser",
        summary_request=SUMMARY_REQUEST,
    )


def reader_reward(episode: Episode, task: Task) -> Reward:
    """Pays 1 for the right answer, if it came after the last page."""
    has_finished = any(use.result == END for use in episode.tools)
    is_right = has_finished and episode.result.text in task.answers
    return Reward(is_right, {"finished": has_finished}, metric="em")


def draw_task(rng: np.random.Generator, houses: list[str] = HOUSES, name: str = "") -> Task:
    """Invents three facts and three guests, and returns a question on one fact."""
    facts = {topic: str(rng.choice(VALUES[topic])) for topic in rng.permutation(list(VALUES))}
    pages = [f"{topic} {value}" for topic, value in facts.items()]
    pages += [f"guest {guest}" for guest in rng.permutation(MASTERS)[:3]]
    topic = str(rng.choice(list(_QUESTIONS)))
    question = f"{rng.choice(houses)} : {_QUESTIONS[topic]} ?"
    return Task(question, (facts[topic],), name, info={"pages": pages})


def tasks(split: str) -> list[Task]:
    """Returns the tasks of `train`, `test` or `tune`."""
    return split_tasks(split, draw_task)
