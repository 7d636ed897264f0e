"""Applies each role's credit rule to a batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxagents.credit.backward import backward
from jaxagents.credit.rules import Batch, Credit, CreditRule, episodes_with, outcome
from jaxagents.errors import UserError
from jaxagents.tree import Call, Tree

RULES: dict[str, CreditRule] = {"backward": backward, "outcome": outcome, "none": lambda batch: {}}


def assign_credit(batch: Batch, rule_of: Callable[[str], CreditRule]) -> dict[Call, Credit]:
    """Credit for the calls that can train: on the policy's weights, and in a scored episode."""
    given: dict[CreditRule, Mapping] = {}
    credits = {}
    for call in (call for tree in batch.trees for call in episodes_with(tree) if call.trained):
        rule = rule_of(call.role)
        if rule not in given:
            given[rule] = rule(batch)
            if not isinstance(given[rule], Mapping) or {*map(type, given[rule])} - {Call}:
                raise UserError("A credit rule must return a dict from calls to advantages.")
        if (credit := given[rule].get(call)) is not None:
            credits[call] = credit if isinstance(credit, Credit) else Credit(credit)
    return credits


def with_shuffled_outcomes(trees: Sequence[Tree], rng: np.random.Generator) -> list[Tree]:
    """The control for a learning claim: the same outcomes, dealt to episodes at random."""
    outcomes = [episode.reward.outcome for tree in trees for episode in tree.scored]
    dealt = iter(rng.permutation(outcomes).tolist())
    return [
        Tree(t.task, [replace(e, reward=replace(e.reward, outcome=next(dealt))) for e in t.scored])
        for t in trees
    ]
