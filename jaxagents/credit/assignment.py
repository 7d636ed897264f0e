"""Applies each role's credit rule to a batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxagents.credit import critics, groups
from jaxagents.credit.backward import backward
from jaxagents.credit.distillation import teacher
from jaxagents.credit.rules import Batch, Credit, CreditRule, episodes_with
from jaxagents.errors import UserError
from jaxagents.tree import Call, Episode, Tree

RULES: dict[str, CreditRule] = {
    "outcome": groups.outcome,
    "backward": backward,
    "local": groups.local,
    "candidates": groups.candidates,
    "teacher": teacher,
    "judge": groups.judge,
    "critic": critics.critic,
    "joint": groups.joint,
    "counterfactual": groups.counterfactual,
    "central": critics.central,
    "factorised": critics.factorised,
    "none": lambda batch: {},
}


def assign_credit(batch: Batch, rule_of: Callable[[str], CreditRule]) -> dict[Call, Credit]:
    """Credit for the calls that can train: on trained weights, and in a scored episode."""
    calls = [call for tree in batch.trees for call in episodes_with(tree) if call.trained]
    roles = dict.fromkeys(call.role for call in calls)
    given: dict[CreditRule, Mapping] = {}
    for rule in dict.fromkeys(map(rule_of, roles)):
        asked = frozenset(role for role in roles if rule_of(role) is rule)
        given[rule] = rule(replace(batch, roles=asked))
        if not isinstance(given[rule], Mapping) or {*map(type, given[rule])} - {Call}:
            raise UserError("A credit rule must return a dict from calls to advantages.")
    return {
        call: credit if isinstance(credit, Credit) else Credit(credit)
        for call in calls
        if (credit := given[rule_of(call.role)].get(call)) is not None
    }


def with_shuffled_rewards(trees: Sequence[Tree], rng: np.random.Generator) -> list[Tree]:
    """The control for a learning claim: the same rewards, dealt out at random.

    Outcomes move between episodes. Local rewards, a judge's grades and the outcomes of replays
    move between the calls of one role.
    """
    episodes = [episode for tree in trees for episode in tree.scored]
    outcomes = iter(rng.permutation([episode.reward.outcome for episode in episodes]).tolist())
    earned: dict[str, list] = {}
    noted: dict[str, list] = {}
    for episode in episodes:
        for call in episode.calls:
            earned.setdefault(call.role, []).append(episode.reward.local_to(call))
        for call, note in episode.notes.items():
            noted.setdefault(call.role, []).append(note)
    for pile in (*earned.values(), *noted.values()):
        rng.shuffle(pile)

    def dealt(episode: Episode) -> Episode:
        local: dict = {call: earned[call.role].pop() for call in episode.calls}
        reward = replace(episode.reward, outcome=next(outcomes), local=local)
        notes = {call: noted[call.role].pop() for call in episode.notes}
        return replace(episode, reward=reward, notes=notes)

    return [Tree(tree.task, list(map(dealt, tree.scored))) for tree in trees]
