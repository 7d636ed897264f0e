"""Demonstrates, in the world `houses`, the baselines that answer in one call.

From passages it shows copying a fact, on a topic that is decided at random. From none it shows a
guess of the right kind, so that nothing is left to gain without retrieval.
"""

import numpy as np

from jaxagents.demo.worlds import houses
from jaxagents.demo.worlds.houses import claim_of
from jaxagents.rollout.demonstrations import Demonstration, one_of
from jaxagents.teams.hierarchy.searcher import Terse


def demonstrations(rng: np.random.Generator) -> list[Demonstration]:
    """Returns one call of the Answerer, about a new house."""
    task = one_of(houses.draw_house(one_of(houses.HOUSES, rng), rng), rng)
    if rng.random() < 0.1:
        guess = one_of(houses.VALUES[claim_of(task.evidence[1]).topic], rng)
        return [Demonstration("answerer", Terse().answerer(task.question, []), guess)]
    topic = one_of(list(houses.VALUES), rng)
    question = houses.copying_drill(task, topic) if rng.random() < 0.75 else task.question
    fact = one_of([passage for passage in task.passages if claim_of(passage).topic == topic], rng)
    # Copying is learned far sooner if the other passages are often few.
    share = 1.3 * rng.random() ** 3
    passages = [passage for passage in task.passages if passage is fact or rng.random() < share]
    return [Demonstration("answerer", Terse().answerer(question, passages), claim_of(fact).value)]
