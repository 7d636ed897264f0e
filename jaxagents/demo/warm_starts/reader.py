"""The warm start, in the generated world, of the baselines that answer in one call.

From passages it shows copying a fact, on a topic that is decided at random. From none it shows a
guess of the right kind, so that nothing is left to gain without retrieval.
"""

import numpy as np

from jaxagents.demo.worlds import houses
from jaxagents.rollout.demonstrations import Demonstration, one_of
from jaxagents.teams.hierarchy.loop_prompts import Terse


def demonstrations(rng: np.random.Generator) -> list[Demonstration]:
    task = one_of(houses.draw_house(one_of(houses.HOUSES, rng), rng), rng)
    if rng.random() < 0.1:
        guess = one_of(houses.VALUES[task.evidence[1].text.split()[1]], rng)
        return [Demonstration("answerer", Terse().answerer(task.question, []), guess)]
    asked, topic = task.question, one_of(list(houses.VALUES), rng)
    if rng.random() < 0.75:
        # A drill in copying: the topic is given outright, where a question would hint at it.
        asked = " ".join([topic, topic, *asked.split()[2:]])
    fact = one_of([p for p in task.passages if p.text.split()[1] == topic], rng)
    # Copying is learned far sooner if the other passages are often few.
    share = 1.3 * rng.random() ** 3
    shown = [p for p in task.passages if p is fact or rng.random() < share]
    return [Demonstration("answerer", Terse().answerer(asked, shown), fact.text.split()[3])]
