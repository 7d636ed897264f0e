"""The search team's warm start in the generated world.

It shows formats, copying and matching on freshly drawn facts. Both decisions, which topic to
search for and which kind of passage to trust, are made at random, so only a reward can teach them.
"""

from collections.abc import Sequence

import numpy as np

from jaxagents.rollout.demonstrations import Demonstration
from jaxagents.tasks import world
from jaxagents.teams.search_prompts import Terse
from jaxagents.tree import Passage


def demonstrations(rng: np.random.Generator) -> list[Demonstration]:
    """One episode in a new house."""

    def one_of(options: Sequence[str]) -> str:
        return options[rng.integers(len(options))]

    house, prompts = one_of(world.HOUSES), Terse()
    tasks = world.draw_house(house, rng)
    task = tasks[rng.integers(len(tasks))]
    pupil = _words(task.evidence[0])[0]
    topic, trusted = one_of(list(world.VALUES)), one_of([world.CONFIRMED, world.RUMOURED])

    links = [p for p in task.passages if _words(p)[0] == pupil]
    facts = [p for p in task.passages if _words(p)[2] == topic]
    retrieved = [passage for pair in zip(links, facts, strict=True) for passage in pair]
    chosen = [int(i) for i in rng.permutation(6) if _words(retrieved[i])[4] == trusted]
    picked = [retrieved[index] for index in chosen]

    shown = [_words(passage) for passage in picked]
    masters = [value for _, _, about, value, _ in shown if about == world.MASTER]
    values = {name: value for name, _, about, value, _ in shown if about == topic}
    answer = next((values[name] for name in masters if name in values), next(iter(values.values())))
    return [
        Demonstration(
            "rewriter", prompts.rewriter(task.question, 2), f"{pupil} {house}\n{house} {topic}"
        ),
        Demonstration(
            "reranker",
            prompts.reranker(task.question, retrieved, None),
            chosen,
            prompts.labels(retrieved),
        ),
        Demonstration("answerer", prompts.answerer(task.question, picked, None), answer),
    ]


def _words(passage: Passage) -> list[str]:
    """Name, house, topic, value and status."""
    return passage.text.split()
