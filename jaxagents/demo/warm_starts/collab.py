"""Demonstrates the collaborating teams in the worlds `texts` and `programs`.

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
from jaxagents.teams.collab.workspace import EDITS, Action, Move, Workspace

_STYLE = Terse(message_tokens=0, is_code=False)
_ROUNDS = 5
_KNOWN_SHARE = 0.5
_texts, _programs = cache(workshop.texts), cache(workshop.programs)


def writing_demonstrations(rng: np.random.Generator) -> list[Demonstration]:
    """Returns calls from one random episode of the writing team."""
    task = one_of(_texts("train"), rng)
    name, *facts = task.question.split()
    value_of = dict(zip(facts[::2], facts[1::2], strict=True))

    def write(action: Action) -> str:
        if action.verb in EDITS:
            return workshop.SECTIONS[action.part].format(name, value_of[action.part])
        return action.part or name

    workspace = writing.writing_workspace(task, list(workshop.SECTIONS), terse=True)
    return _random_episode(workspace, cast_of("writer", 2, "reviewer", writing.CHECKS), write, rng)


def coding_demonstrations(rng: np.random.Generator) -> list[Demonstration]:
    """Returns calls from one random episode of the coding team."""
    task = one_of(_programs("train"), rng)
    _, factor, verb, operand = task.question.split()

    def write(action: Action) -> str:
        if action.verb not in EDITS:
            return action.part or "assert f ( 1 )"
        taken_for = verb if rng.random() < _KNOWN_SHARE else one_of(list(workshop.OPERATORS), rng)
        if action.part == "main":
            return workshop.MAIN.format(workshop.OPERATORS[taken_for], operand)
        return workshop.HELPER.format(factor)

    workspace = coding.coding_workspace(task, 2, terse=True)
    return _random_episode(workspace, cast_of("coder", 2, "tester", coding.CHECKS), write, rng)


def _random_episode(
    workspace: Workspace, cast: Cast, write: Callable[[Action], str], rng: np.random.Generator
) -> list[Demonstration]:
    """Plays random actions, and returns every text that was written and a third of the choices.

    It goes on past a hand-off, so that late states are seen too.
    """
    calls = []
    for _ in range(_ROUNDS):
        moves = []
        for role, verbs in cast.items():
            seen = workspace.observe(role)
            offered = _STYLE.offered(workspace, verbs)
            index = int(rng.integers(len(offered)))
            names = list(map(str, offered))
            calls.append(Demonstration(role, _STYLE.choosing(seen, offered), [index], names))
            texts = {piece: write(piece) for piece in workspace.texts_needed(offered[index])}
            calls += [Demonstration(role, _STYLE.writing(seen, key), texts[key]) for key in texts]
            # Half of the tools have a result, which for a check means that it failed.
            moves.append(Move(role, offered[index], list(texts.values()), one_of(["", "x"], rng)))
        workspace.apply(moves)
    return [call for call in calls if call.choices is None or rng.random() < 1 / 3]
