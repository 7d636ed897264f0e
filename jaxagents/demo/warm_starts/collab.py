"""The collaborators' warm start in the generated world.

It shows how to write each part, though a third of its programs have the wrong operator. Every
action is chosen at random, so only a reward can teach who should do what, and when.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from jaxagents.demo.worlds import workshop
from jaxagents.rollout.demonstrations import Demonstration, one_of
from jaxagents.teams.collab import coding, writing
from jaxagents.teams.collab.prompts import Terse
from jaxagents.teams.collab.rounds import Cast, cast_of
from jaxagents.teams.collab.workspace import Action, Move, Workspace

_STYLE = Terse(False, 0)
_ROUNDS = 5
_KNOWN_SHARE = 0.5
_texts, _programs = cache(workshop.texts), cache(workshop.programs)


def writing_demonstrations(rng: np.random.Generator) -> list[Demonstration]:
    task = one_of(_texts("train"), rng)
    name, *facts = task.question.split()
    value_of = dict(zip(facts[::2], facts[1::2], strict=True))

    def write(action: Action) -> str:
        if action.verb in ("draft", "repair"):
            return workshop.SECTIONS[action.part].format(name, value_of[action.part])
        return action.part or name

    workspace = writing.writing_workspace(task, list(workshop.SECTIONS), terse=True)
    return _random_episode(workspace, cast_of("writer", 2, "reviewer", writing.CHECKS), write, rng)


def coding_demonstrations(rng: np.random.Generator) -> list[Demonstration]:
    task = one_of(_programs("train"), rng)
    _, a, word, b = task.question.split()

    def write(action: Action) -> str:
        if action.verb not in ("draft", "repair"):
            return action.part or "assert f ( 1 )"
        meant = word if rng.random() < _KNOWN_SHARE else one_of(list(workshop.OPERATORS), rng)
        return (
            workshop.MAIN.format(workshop.OPERATORS[meant], b)
            if action.part == "main"
            else workshop.HELPER.format(a)
        )

    workspace = coding.coding_workspace(task, 2, terse=True)
    return _random_episode(workspace, cast_of("coder", 2, "tester", coding.CHECKS), write, rng)


def _random_episode(
    workspace: Workspace, cast: Cast, write: Callable[[Action], str], rng: np.random.Generator
) -> list[Demonstration]:
    """It goes on past a hand-off, so that late states are seen too."""
    shown = []
    for _ in range(_ROUNDS):
        moves = []
        for role, verbs in cast.items():
            seen, offered = workspace.observe(role), _STYLE.offered(workspace, verbs)
            index = int(rng.integers(len(offered)))
            action, names = offered[index], list(map(str, offered))
            shown.append(Demonstration(role, _STYLE.choosing(seen, offered), [index], names))
            steps = workspace.steps_of(action)
            texts = list(map(write, steps))
            for step, text in zip(steps, texts, strict=True):
                shown.append(Demonstration(role, _STYLE.writing(seen, step), text))
            moves.append(Move(role, action, texts, result="x" * int(rng.integers(2))))
        workspace.apply(moves)
    return [one for one in shown if one.choices is None or rng.random() < 1 / 3]
