"""Lists the shipped credit rules, and applies each role's rule to a batch."""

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
    "none": needs(reach="numbers", reads=())(lambda batch: {}),
}
"""Holds the rules that `credit.rule` takes by name. docs/methods.md lists them too."""


def batch_of_each(batch: Batch, rule_of: Callable[[str], T]) -> dict[T, Batch]:
    """Returns the batch as each rule is to see it: with the roles that it is asked about."""
    roles = dict.fromkeys(call.role for call in batch.calls)
    return {
        rule: replace(batch, roles=frozenset(role for role in roles if rule_of(role) is rule))
        for rule in dict.fromkeys(map(rule_of, roles))
    }


def assign_credit(batch: Batch, rule_of: Callable[[str], CreditRule]) -> dict[Call, Credit]:
    """Returns the credit of each of `batch.calls`, from the rule that `rule_of` gives its role."""
    batch = replace(batch, rng=deepcopy(batch.rng))  # So that a second try gives the same.
    views = batch_of_each(batch, rule_of)
    by_rule = {rule: as_credits(rule(view)) for rule, view in views.items()}
    credits = {call: by_rule[rule_of(call.role)].get(call) for call in batch.calls}
    return {call: credit for call, credit in credits.items() if credit}


def as_credits(credits: Credits) -> dict[Call, Credit]:
    """Returns what a rule gave, with each bare advantage as a `Credit`."""
    if not isinstance(credits, Mapping) or {*map(type, credits)} - {Call}:
        raise UserError("A credit rule must return a dict from calls to advantages.")
    return {
        call: credit if isinstance(credit, Credit) else Credit(credit)
        for call, credit in credits.items()
        if credit is not None
    }


def with_shuffled_rewards(trees: Sequence[Tree], rng: np.random.Generator) -> list[Tree]:
    """Returns the trees with their rewards dealt out at random, as a control for a learning claim.

    Outcomes and failures move between episodes. Local rewards, a judge's grades and the outcomes
    of replays move between the calls of one role.
    """
    episodes = [episode for tree in trees for episode in tree.scored]
    donors = (episodes[index] for index in rng.permutation(len(episodes)))
    local_piles: dict[str, list] = {}
    annotation_piles: dict[tuple[str, str], list] = {}
    for episode in episodes:
        for call in episode.calls:
            local_piles.setdefault(call.role, []).append(episode.reward.local_to(call))
        for notes in (episode.grades, episode.counterfactuals):
            # In the calls' order, as that of the notes depends on when each was made.
            for call in filter(notes.__contains__, episode.calls):
                annotation_piles.setdefault((notes.need, call.role), []).append(notes[call])
    for pile in (*local_piles.values(), *annotation_piles.values()):
        rng.shuffle(pile)

    def dealt_notes(episode: Episode, notes: Annotations) -> Annotations:
        calls = filter(notes.__contains__, episode.calls)
        dealt = {call: annotation_piles[notes.need, call.role].pop() for call in calls}
        return Annotations(notes.need, dealt)

    def dealt_episode(episode: Episode) -> Episode:
        local: dict = {call: local_piles[call.role].pop() for call in episode.calls}
        donor = next(donors)
        outcome, outcomes = donor.reward.outcome, donor.reward.outcomes
        return replace(
            episode,
            reward=replace(episode.reward, outcome=outcome, outcomes=outcomes, local=local),
            status=donor.status,
            grades=dealt_notes(episode, episode.grades),
            counterfactuals=dealt_notes(episode, episode.counterfactuals),
        )

    return [replace(tree, episodes=list(map(dealt_episode, tree.scored))) for tree in trees]
