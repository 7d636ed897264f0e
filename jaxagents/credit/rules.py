"""What a credit rule takes and gives, and the simplest rule."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from jaxagents.credit.advantages import advantages
from jaxagents.tree import Call, Episode, Tree


@dataclass(frozen=True)
class Credit:
    """What a credit rule may give a call in place of a bare advantage."""

    advantage: float | Sequence[float]
    """One value, or one for each token of the reply."""
    group: Hashable | None = None
    """An id for the calls that were compared. It lets flat groups be counted and left out."""
    reward: float | None = None
    """What the call earned before the comparison. It is logged."""


@dataclass(frozen=True)
class Batch:
    """The scored trees of one step."""

    trees: Sequence[Tree]
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    group_size: int = 4
    estimator: str = "zscore"

    def compare(self, rewards: Sequence[float]) -> list[float]:
        """The advantages of one group's rewards, by the run's estimator."""
        return advantages(rewards, self.estimator)


CreditRule = Callable[[Batch], Mapping[Call, Credit | float | Sequence[float]]]
"""Calls that a rule leaves out are not trained."""


def episodes_with(tree: Tree) -> dict[Call, list[Episode]]:
    """The scored episodes that each call is in. A call with none is absent."""
    found: dict[Call, list[Episode]] = {}
    for episode in tree.scored:
        for call in episode.calls:
            found.setdefault(call, []).append(episode)
    return found


def outcome(batch: Batch) -> dict[Call, Credit]:
    """GRPO: episodes are compared by outcome, and each call gets its episodes' mean advantage.

    A role's local rewards in an episode are added to the outcome that this role is judged by.
    """
    credits = {}
    for index, tree in enumerate(batch.trees):
        members = episodes_with(tree)
        for role in dict.fromkeys(call.role for call in members):
            rewards = {
                episode: episode.reward.outcome
                + sum(sum(episode.reward.local_to(c).values()) for c in episode.calls_of(role))
                for episode in tree.scored
            }
            advantage = dict(zip(rewards, batch.compare(list(rewards.values())), strict=True))
            for call, episodes in members.items():
                if call.role == role:
                    mean = fmean(advantage[episode] for episode in episodes)
                    credits[call] = Credit(
                        # A call in every episode has a mean of zero, but for rounding.
                        mean if len(episodes) < len(rewards) else 0.0,
                        group=(index, role),
                        reward=fmean(rewards[episode] for episode in episodes),
                    )
    return credits
