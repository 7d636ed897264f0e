"""Holds the warm starts that prepare a small real model for a shipped team, from training tasks.

Each function is a `warm_start.source`. None shows a good decision, so only a reward can teach one.
"""

from collections.abc import Sequence

import numpy as np

from jaxagents.rollout.demonstrations import Demonstration, one_of
from jaxagents.teams.collab import prompts as collab_prompts
from jaxagents.teams.collab.rounds import cast_of, turn_order
from jaxagents.teams.collab.workspace import Move
from jaxagents.teams.collab.writing import CHECKS, writing_workspace
from jaxagents.teams.flow.prompts import Guided, Plan, Record
from jaxagents.teams.prompting import QUOTED_ANSWER, style_named
from jaxagents.teams.search import prompts as search_prompts
from jaxagents.tools.function_calling import Tool
from jaxagents.tools.shipped import python
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Task

_GOALS = ("the answer", "the number", "the result", "how many there are", "what is asked")


def reading(
    rng: np.random.Generator, task: Task, *, prompts: str, passage_tokens: int | None
) -> list[Demonstration]:
    """Shows the search team's Answerer a task's evidence, in a random order, and its answer."""
    if not (task.answers and task.evidence and all(passage.text for passage in task.evidence)):
        raise UserError(
            f"The warm start teaches from answers and supporting paragraphs, and task {task.id} "
            "lacks them. Set warm_start.tasks to a set that has both, as HotpotQA does."
        )
    style = style_named(search_prompts.STYLES, prompts)
    passages = [task.evidence[index] for index in rng.permutation(len(task.evidence))]
    prompt = style.answerer(task.question, passages, passage_tokens)
    answer = f'{task.answers[0]}"' if style.answer_options == QUOTED_ANSWER else task.answers[0]
    return [
        Demonstration("answerer", prompt, answer, prefix=style.answer_options.get("prefix", ""))
    ]


def using_tools(
    rng: np.random.Generator, task: Task, *, result_tokens: int | None
) -> list[Demonstration]:
    """Shows AgentFlow's generator how to answer from a tool's result, in the style `guided`.

    If the task has a gold `expression`, the executor is also shown to write it in Python.
    Otherwise the result is a supporting paragraph. The planner gets no example.
    """
    goal = one_of(_GOALS, rng)
    board = Guided(task.question, {"python": Tool(python, {})}, result_tokens)
    board.analysis = f"to find {goal}"
    calls = []
    if expression := task.gold.get("expression"):
        prompt = board.text_executor(Plan("python", goal))
        calls.append(Demonstration("executor", prompt, f"{expression})", prefix=board.code_prefix))
        board.memory.append(Record("python", goal, result=task.answers[0]))
    elif task.answers and task.evidence and task.evidence[0].text:
        board.memory.append(Record("search", goal, result=str(task.evidence[0])))
    else:
        raise UserError(
            "The warm start teaches from a gold `expression`, or from an answer and a supporting "
            f"paragraph, and task {task.id} has neither. Set warm_start.tasks to a set that has."
        )
    answer, prefix = f'{task.answers[0]}"', QUOTED_ANSWER["prefix"]
    return [*calls, Demonstration("generator", board.generator(), answer, prefix=prefix)]


def writing_choices(
    rng: np.random.Generator,
    task: Task,
    *,
    prompts: str,
    writers: int,
    sections: Sequence[str],
    schedule: str,
    rounds: int,
) -> list[Demonstration]:
    """Plays the writing team at random, and at each turn shows every action that is allowed.

    A role then tries them all equally often. Untrained, it would hardly ever try some of them.
    """
    style = style_named(collab_prompts.STYLES, prompts)(message_tokens=0, is_code=False)
    workspace = writing_workspace(task, sections, terse=prompts == "terse")
    calls = []
    for cast in turn_order(cast_of("writer", writers, "reviewer", CHECKS), schedule, rounds):
        moves = []
        for role, verbs in cast.items():
            offered = style.offered(workspace, verbs)
            if len(offered) > 1:
                prompt = style.choosing(workspace.observe(role), offered)
                names = list(map(str, offered))
                for index in range(len(names)):
                    calls.append(Demonstration(role, prompt, [index], names, style.choice_prefix))
            action = one_of(offered, rng)
            # No text is taught, so the action's name stands in for what the role would write.
            texts = list(map(str, workspace.texts_needed(action)))
            moves.append(Move(role, action, texts, result=task.question))
        workspace.apply(moves)
    return calls
