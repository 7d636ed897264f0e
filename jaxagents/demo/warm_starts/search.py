"""Demonstrates the search team's roles in the world `houses`.

It shows formats, copying and matching on freshly drawn facts. Each role has a decision that is made
at random, so that only a reward can teach it: which topic to search for, which passages to trust,
and whether to name the master before the answer.
"""

from collections.abc import Sequence

import numpy as np

from jaxagents.demo.worlds import houses
from jaxagents.demo.worlds.houses import claim_of
from jaxagents.rollout.demonstrations import Demonstration, one_of
from jaxagents.teams.search.prompts import Terse
from jaxagents.types.tree import Passage

_STYLE = Terse()
_PICKS = 3
_DRILL_SHARE = 0.75


def demonstrations(rng: np.random.Generator) -> list[Demonstration]:
    """Returns one call of each role, about a new house."""
    house, topic = one_of(houses.HOUSES, rng), one_of(list(houses.VALUES), rng)
    task = one_of(houses.draw_house(house, rng), rng)
    pupil = claim_of(task.evidence[0]).name
    asked = houses.copying_drill(task, topic) if rng.random() < _DRILL_SHARE else task.question

    links = [passage for passage in task.passages if claim_of(passage).name == pupil]
    facts = [passage for passage in task.passages if claim_of(passage).topic == topic]
    retrieved = [passage for pair in zip(links, facts, strict=True) for passage in pair]
    request = task.question
    order = rng.permutation(len(retrieved)).tolist()
    if rng.random() < _DRILL_SHARE:
        # A drill in matching: pick the passages of a named status. Both are named as often.
        status = one_of([houses.CONFIRMED, houses.RUMOURED], rng)
        # It replaces words that all questions share, so what the reward teaches holds for all.
        request = request.replace("the teacher", f"{status} {status}")
        order = [index for index in order if claim_of(retrieved[index]).status == status]
    picked = [retrieved[index] for index in order[:_PICKS]]

    if rng.random() < _DRILL_SHARE:
        # A drill in joining: one passage names a master, and two give each master's fact.
        by_master = {claim_of(fact).name: fact for fact in facts}
        link = one_of([link for link in links if claim_of(link).value in by_master], rng)
        picked = [[link, *by_master.values()][index] for index in rng.permutation(_PICKS)]
    master, fact = _read_off(picked)
    answer = f"{master} {fact}" if master and rng.random() < 0.5 else fact

    listing = _STYLE.reranker(request, retrieved)
    reading = _STYLE.answerer(task.question, picked, None)
    return [
        Demonstration("rewriter", _STYLE.rewriter(asked, 2), f"{pupil} {house}\n{house} {topic}"),
        Demonstration("reranker", listing, order[:_PICKS], _STYLE.labels(retrieved)),
        Demonstration("answerer", reading, answer or one_of(houses.VALUES[topic], rng)),
    ]


def _read_off(passages: Sequence[Passage]) -> tuple[str, str]:
    """Returns the first master whom the passages name, and that master's fact, or else any fact."""
    claims = list(map(claim_of, passages))
    master = next((claim.value for claim in claims if claim.topic == houses.MASTER), "")
    facts = {claim.name: claim.value for claim in claims if claim.topic != houses.MASTER}
    return master, facts.get(master) or next(iter(facts.values()), "")
