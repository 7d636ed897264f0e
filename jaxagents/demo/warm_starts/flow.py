"""AgentFlow's warm start in the generated world.

The frozen roles learn their whole jobs. The planner learns to name the latest person as its
sub-goal, and picks its tool at random, so only a reward can teach which one a question needs.
"""

import numpy as np

from jaxagents.demo.worlds import errands
from jaxagents.rollout.demonstrations import Demonstration
from jaxagents.teams.flow.prompts import CONTINUE, STOP, Plan, Record, Terse

_MOST_TURNS = 5


def demonstrations(rng: np.random.Generator) -> list[Demonstration]:
    """One call of each kind, at a random turn of a random episode."""
    task, tools = errands.draw_task(rng), list(errands.TOOLS)
    person = task.question.split()[-2]
    board = Terse(task.question, {}, analysis=person)
    shown = [Demonstration("analyst", board.analyst(), person)]
    for tool in rng.choice(["master", "rival"], min(rng.geometric(0.45), _MOST_TURNS) - 1).tolist():
        board.memory.append(Record(tool, person, result=errands.TOOLS[tool](task, person)))
        person = board.memory[-1].result

    picked = int(rng.integers(len(tools)))
    tool = tools[picked]
    shown += [
        Demonstration("planner", board.planner(), [picked], tools),
        Demonstration("planner", board.planner(), person, prefix=board.goal_prefix(tool)),
        Demonstration("executor", board.order(Plan(tool, person)), person),
    ]
    result = errands.TOOLS[tool](task, person)
    board.memory.append(Record(tool, person, result=result))
    return [
        *shown,
        Demonstration(
            "verifier", board.verifier(), [result not in errands.PEOPLE], [CONTINUE, STOP]
        ),
        Demonstration("generator", board.generator(), result),
    ]
