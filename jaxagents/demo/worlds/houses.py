"""A generated world of invented people, in which a tiny model can learn to search.

Each house has two pupils and two masters. A question asks about a pupil's master, so it takes two
passages: one names the master, and one holds the fact. Half of the passages that a good search
finds are rumours, which are false. Splits share words but no house, and therefore no fact.
"""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np

from jaxagents.types.tree import Passage, Task

CONFIRMED, RUMOURED = "confirmed", "rumoured"
MASTER = "master"

PUPILS = [(a + b).title() for a, b in product(["bi", "do", "fe", "ku"], ["la", "mo", "ri", "zu"])]
MASTERS = [(a + b).title() for a, b in product(["hal", "jor", "ned", "wim"], ["ak", "us"])]
HOUSES = [
    "".join(syllables).title()
    for syllables in product(
        ["ar", "el", "ost", "um", "in", "ob", "yr", "ax"], "aeiu", ["ber", "dan", "gor", "vik"]
    )
]
VALUES = {
    topic: [start + ending for start in ("bra", "cle", "dri", "flo", "gru", "pla", "sno", "tre")]
    for topic, ending in (("town", "ton"), ("craft", "work"), ("pet", "ling"))
}
FACTS = [value for values in VALUES.values() for value in values]
# No question holds the word that its passage is indexed by. Only the reward can teach the link.
QUESTIONS = {
    "town": "where lives the teacher of {} {} ?",
    "craft": "what makes the teacher of {} {} ?",
    "pet": "whom feeds the teacher of {} {} ?",
}
WORDS = [
    *PUPILS,
    *MASTERS,
    *HOUSES,
    *VALUES,
    *FACTS,
    *dict.fromkeys(" ".join(QUESTIONS.values()).replace("{}", "").split()),
    *(MASTER, CONFIRMED, RUMOURED),
    *("search", "pick", "answer", "report", "read", "plan", "ask", "check"),
]

# A split has a seed for its facts, and a range of the houses.
_SPLITS = {"train": (0, 0, 96), "test": (0, 96, 128), "tune": (1, 96, 128)}


class Claim(NamedTuple):
    """Holds the five words of a passage, as in `Araber town Halak braton confirmed`."""

    house: str
    topic: str
    name: str
    value: str
    status: str


def claim_of(passage: Passage) -> Claim:
    """Returns what one of this world's passages says."""
    return Claim(*passage.text.split())


def copying_drill(task: Task, topic: str) -> str:
    """Returns the task's question with a topic given outright, in place of its two-word hint."""
    return " ".join([topic, topic, *task.question.split()[2:]])


def tasks(split: str) -> list[Task]:
    """Returns a split's tasks. `tune` has the houses of `test`, with other facts."""
    seed, start, stop = _SPLITS[split]
    houses = np.random.default_rng(0).permutation(HOUSES)[start:stop].tolist()
    rng = np.random.default_rng([seed, start])
    return [task for house in houses for task in draw_house(house, rng)]


def draw_house(house: str, rng: np.random.Generator) -> list[Task]:
    """Invents a house's facts, and returns each question about them."""

    def sample(words: list[str], count: int) -> list[str]:
        return [words[index] for index in rng.permutation(len(words))[:count]]

    def passage(name: str, topic: str, value: str, status: str) -> Passage:
        return Passage("", f"{house} {topic} {name} {value} {status}")

    pupils = sample(PUPILS, 2)
    *masters, stranger = sample(MASTERS, 3)
    rumours, truths = [], {}  # The true passages are by name and topic.
    for pupil, master, other in zip(pupils, masters, masters[::-1], strict=True):
        truths[pupil, MASTER] = passage(pupil, MASTER, master, CONFIRMED)
        rumours += [passage(pupil, MASTER, wrong, RUMOURED) for wrong in (other, stranger)]
    for topic, values in VALUES.items():
        *true, false = sample(values, 3)
        for master, value in zip(masters, true, strict=True):
            truths[master, topic] = passage(master, topic, value, CONFIRMED)
        rumours.append(passage(sample(masters, 1)[0], topic, false, RUMOURED))
    passages = [*rumours, *truths.values()]
    # Search breaks ties by corpus order, which must not give the truth away.
    shuffled = tuple(passages[index] for index in rng.permutation(len(passages)))
    return [
        Task(
            question.format(pupil, house),
            (claim_of(truths[master, topic]).value,),
            id=f"{house}-{pupil}-{topic}",
            passages=shuffled,
            evidence=(truths[pupil, MASTER], truths[master, topic]),
        )
        for pupil, master in zip(pupils, masters, strict=True)
        for topic, question in QUESTIONS.items()
    ]


def split_tasks(
    split: str, draw: Callable[[np.random.Generator, list[str], str], Task]
) -> list[Task]:
    """Returns a split of a world whose tasks are each drawn anew. Splits share no house.

    `draw` takes a generator, the split's houses and the task's id.
    """
    seed, size, houses = {
        "train": (0, 2048, HOUSES[:96]),
        "test": (1, 192, HOUSES[96:112]),
        "tune": (2, 192, HOUSES[112:]),
    }[split]
    rng = np.random.default_rng(seed)
    return [draw(rng, houses, f"{split}-{number}") for number in range(size)]
