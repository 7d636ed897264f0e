"""Demonstrates AgentFlow's roles in the world `errands`.

The frozen roles learn their whole jobs. The planner learns to name the latest person as its
sub-goal, and picks its tool at random, so only a reward can teach which one a question needs.
"""

import numpy as np

from jaxagents.demo.worlds import errands
from jaxagents.rollout.demonstrations import Demonstration, one_of
from jaxagents.teams.flow.prompts import CONTINUE, STOP, Plan, Record, Terse

_MOST_TURNS = 5


def demonstrations(rng: np.random.Generator) -> list[Demonstration]:
    """Returns one call of each kind, at a random turn of a random episode."""
    task = errands.draw_task(rng)
    person = task.question.split()[-2]
    board = Terse(task.question, {}, analysis=person)
    examples = [Demonstration("analyst", board.analyst(), person)]
    earlier_turns = min(rng.geometric(0.45), _MOST_TURNS) - 1
    for tool in rng.choice(["master", "rival"], earlier_turns).tolist():
        board.memory.append(Record(tool, person, result=errands.TOOLS[tool](task, person)))
        person = board.memory[-1].result

    tools = list(errands.TOOLS)
    tool = one_of(tools, rng)
    examples += [
        Demonstration("planner", board.planner(), [tools.index(tool)], tools),
        Demonstration("planner", board.planner(), person, prefix=board.goal_prefix(tool)),
        Demonstration("executor", board.executor(Plan(tool, person)), person),
    ]
    result = errands.TOOLS[tool](task, person)
    board.memory.append(Record(tool, person, result=result))
    is_settled = result not in errands.PEOPLE
    examples.append(Demonstration("verifier", board.verifier(), [is_settled], [CONTINUE, STOP]))
    return [*examples, Demonstration("generator", board.generator(), result)]
