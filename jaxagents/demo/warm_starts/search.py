"""The search team's warm start in the generated world.

It shows formats, copying and matching on freshly drawn facts. Both decisions, which topic to
search for and which passages to trust, are made at random, so only a reward can teach them.
"""

from collections.abc import Sequence

import numpy as np

from jaxagents.demo.worlds import houses
from jaxagents.rollout.demonstrations import Demonstration, one_of
from jaxagents.teams.search.prompts import Terse
from jaxagents.types.tree import Passage

_PICKS = 3
_DRILL_SHARE = 0.75


def demonstrations(rng: np.random.Generator) -> list[Demonstration]:
    """One call of each role, in a new house."""
    house, topic, prompts = one_of(houses.HOUSES, rng), one_of(list(houses.VALUES), rng), Terse()
    tasks = houses.draw_house(house, rng)
    task = one_of(tasks, rng)
    pupil = _words(task.evidence[0])[2]
    asked, queries = task.question, f"{pupil} {house}\n{house} {topic}"
    if rng.random() < _DRILL_SHARE:
        # A drill in copying: the topic is given outright, where a question would hint at it.
        asked = " ".join([topic, topic, *asked.split()[2:]])

    links = [passage for passage in task.passages if _words(passage)[2] == pupil]
    facts = [passage for passage in task.passages if _words(passage)[1] == topic]
    retrieved = [passage for pair in zip(links, facts, strict=True) for passage in pair]
    request, chosen = task.question, rng.permutation(len(retrieved)).tolist()
    if rng.random() < _DRILL_SHARE:
        # A drill in matching: pick the passages of a named kind. Both kinds are named as often.
        kind = one_of([houses.CONFIRMED, houses.RUMOURED], rng)
        request, chosen = f"{kind} ?", [i for i in chosen if _words(retrieved[i])[4] == kind]
    picked = [retrieved[index] for index in chosen[:_PICKS]]

    listing = prompts.reranker(request, retrieved)
    reading = prompts.answerer(task.question, picked, None)
    return [
        Demonstration("rewriter", prompts.rewriter(asked, 2), queries),
        Demonstration("reranker", listing, chosen[:_PICKS], prompts.labels(retrieved)),
        Demonstration("answerer", reading, _read_off(picked) or one_of(houses.VALUES[topic], rng)),
    ]


def _read_off(passages: Sequence[Passage]) -> str:
    """The fact about a master whom the passages name, or else any fact that they hold."""
    shown = [_words(passage) for passage in passages]
    masters = [value for _, topic, _, value, _ in shown if topic == houses.MASTER]
    facts = {name: value for _, topic, name, value, _ in shown if topic != houses.MASTER}
    return next((facts[name] for name in (*masters, *facts) if name in facts), "")


def _words(passage: Passage) -> list[str]:
    """House, topic, name, value and status."""
    return passage.text.split()
