"""Applies each role's credit rule to a batch."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import TypeVar

import numpy as np

from jaxagents.credit import critics, groups, turns
from jaxagents.credit.backward import backward
from jaxagents.credit.distillation import teacher
from jaxagents.credit.rules import Batch, Credit, CreditRule, Credits, needs
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Annotations, Call, Episode, Tree

T = TypeVar("T")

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
    "gigpo": turns.gigpo,
    "at_grpo": turns.at_grpo,
    "dr_mas": turns.dr_mas,
    "none": needs(reach="numbers")(lambda batch: {}),
}


def batch_of_each(batch: Batch, rule_of: Callable[[str], T]) -> dict[T, Batch]:
    """The batch as each rule is to see it: with the roles that the rule is asked about."""
    roles = dict.fromkeys(call.role for call in batch.calls)
    return {
        rule: replace(batch, roles=frozenset(role for role in roles if rule_of(role) is rule))
        for rule in dict.fromkeys(map(rule_of, roles))
    }


def assign_credit(batch: Batch, rule_of: Callable[[str], CreditRule]) -> dict[Call, Credit]:
    """Credit for the calls that can train: on trained weights, and in a scored episode."""
    batch = replace(batch, rng=deepcopy(batch.rng))  # So that a second try gives the same.
    given = {rule: as_credits(rule(own)) for rule, own in batch_of_each(batch, rule_of).items()}
    return {call: credit for call in batch.calls if (credit := given[rule_of(call.role)].get(call))}


def as_credits(given: Credits) -> dict[Call, Credit]:
    if not isinstance(given, Mapping) or {*map(type, given)} - {Call}:
        raise UserError("A credit rule must return a dict from calls to advantages.")
    return {
        call: credit if isinstance(credit, Credit) else Credit(credit)
        for call, credit in given.items()
        if credit is not None
    }


def with_shuffled_rewards(trees: Sequence[Tree], rng: np.random.Generator) -> list[Tree]:
    """The control for a learning claim: the same rewards, dealt out at random.

    Outcomes and failures move between episodes. Local rewards, a judge's grades and the outcomes
    of replays move between the calls of one role.
    """
    episodes = [episode for tree in trees for episode in tree.scored]
    others = (episodes[index] for index in rng.permutation(len(episodes)))
    earned: dict[str, list] = {}
    noted: dict[tuple[str, str], list] = {}
    for episode in episodes:
        for call in episode.calls:
            earned.setdefault(call.role, []).append(episode.reward.local_to(call))
        for notes in (episode.grades, episode.counterfactuals):
            # In the calls' order, as that of the notes depends on when each was made.
            for call in filter(notes.__contains__, episode.calls):
                noted.setdefault((notes.need, call.role), []).append(notes[call])
    for pile in (*earned.values(), *noted.values()):
        rng.shuffle(pile)

    def dealt(episode: Episode) -> Episode:
        local: dict = {call: earned[call.role].pop() for call in episode.calls}
        other = next(others)
        reward = replace(
            episode.reward,
            outcome=other.reward.outcome,
            outcomes=other.reward.outcomes,
            local=local,
        )
        grades, counterfactuals = (
            Annotations(
                notes.need,
                {
                    call: noted[notes.need, call.role].pop()
                    for call in episode.calls
                    if call in notes
                },
            )
            for notes in (episode.grades, episode.counterfactuals)
        )
        return replace(
            episode,
            reward=reward,
            status=other.status,
            grades=grades,
            counterfactuals=counterfactuals,
        )

    return [Tree(tree.task, list(map(dealt, tree.scored))) for tree in trees]
