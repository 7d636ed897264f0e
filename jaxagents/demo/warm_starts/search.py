"""The search team's warm start in the generated world.

It shows formats, copying and matching on freshly drawn facts. Each role has a decision that is made
at random, so that only a reward can teach it: which topic to search for, which passages to trust,
and whether to name the master before the answer.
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
        # It replaces words that all questions share, so what the reward teaches holds for all.
        request = request.replace("the teacher", f"{kind} {kind}")
        chosen = [index for index in chosen if _words(retrieved[index])[4] == kind]
    shown = [retrieved[index] for index in chosen[:_PICKS]]
    if rng.random() < _DRILL_SHARE:
        # A drill in joining: one passage names a master, and two give each master's fact.
        by_master = {_words(fact)[2]: fact for fact in facts}
        link = one_of([one for one in links if _words(one)[3] in by_master], rng)
        shown = [[link, *by_master.values()][index] for index in rng.permutation(_PICKS)]
    master, fact = _read_off(shown)
    reply = f"{master} {fact}" if master and rng.random() < 0.5 else fact

    listing = prompts.reranker(request, retrieved)
    reading = prompts.answerer(task.question, shown, None)
    return [
        Demonstration("rewriter", prompts.rewriter(asked, 2), queries),
        Demonstration("reranker", listing, chosen[:_PICKS], prompts.labels(retrieved)),
        Demonstration("answerer", reading, reply or one_of(houses.VALUES[topic], rng)),
    ]


def _read_off(passages: Sequence[Passage]) -> tuple[str, str]:
    """The first master whom the passages name, and that master's fact, or else any fact."""
    shown = [_words(passage) for passage in passages]
    master = next((value for _, topic, _, value, _ in shown if topic == houses.MASTER), "")
    facts = {name: value for _, topic, name, value, _ in shown if topic != houses.MASTER}
    return master, facts.get(master) or next(iter(facts.values()), "")


def _words(passage: Passage) -> list[str]:
    """House, topic, name, value and status."""
    return passage.text.split()
