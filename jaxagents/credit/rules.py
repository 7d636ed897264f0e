"""What a credit rule takes and gives."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np

from jaxagents.credit.advantages import advantages
from jaxagents.tree import Call, Episode, Tree


@dataclass(frozen=True, eq=False)
class Fit:
    """What the critic should have said of a reading."""

    reading: Call
    """The critic gives a value before each token of this call's reply."""
    returns: float | np.ndarray
    values: float | np.ndarray
    """What it did say."""


@dataclass(frozen=True)
class Credit:
    """What a credit rule may give a call in place of a bare advantage."""

    advantage: float | Sequence[float] | np.ndarray
    """One value, or one for each token of the reply."""
    group: Hashable | None = None
    """An id for the calls that were compared. It lets flat groups be counted and left out."""
    reward: float | None = None
    """What the call earned before the comparison. It is logged."""
    fits: Sequence[Fit] = field(default=(), repr=False, kw_only=True)


@dataclass(frozen=True)
class Models:
    """The run's other models, for the rules that need them. Each scores every token of a reply."""

    teacher: Callable[[Sequence[Call]], Mapping[Call, np.ndarray]]
    critic: Callable[[Sequence[Call]], Mapping[Call, np.ndarray]]
    encode: Callable[[str], list[int]]
    max_length: int
    """The most tokens that the critic reads at once."""


@dataclass(frozen=True)
class Batch:
    """The scored trees of one step."""

    trees: Sequence[Tree]
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    group_size: int = 4
    estimator: str = "zscore"
    roles: frozenset[str] | None = None
    """The roles that the rule is asked about. None stands for all."""
    models: Any = field(default=None, repr=False)

    def compare(self, rewards: Sequence[float]) -> list[float]:
        """The advantages of one group's rewards, by the run's estimator."""
        return advantages(rewards, self.estimator)

    def wants(self, call: Call) -> bool:
        return call.trained and (self.roles is None or call.role in self.roles)


CreditRule = Callable[[Batch], Mapping[Call, Credit | float | Sequence[float]]]
"""Calls that a rule leaves out are not trained."""

Need = Literal["teacher", "critic", "judge", "counterfactual"]
R = TypeVar("R", bound=Callable[..., Any])


def needs(need: Need) -> Callable[[R], R]:
    """Marks a rule that reads `Batch.models` or `Episode.notes`, so that the run provides them."""

    def mark(rule: R) -> R:
        rule.need = need  # type: ignore[attr-defined]
        return rule

    return mark


def decided(call: Call) -> list[int]:
    """The indices of the reply's tokens that were not forced. Only these carry loss."""
    if call.allowed:
        return [index for index, allowed in enumerate(call.allowed) if len(allowed) > 1]
    return list(range(len(call.reply.ids)))


def local_total(episode: Episode, calls: Sequence[Call]) -> float:
    return sum(value for call in calls for value in episode.reward.local_to(call).values())


def episodes_with(tree: Tree) -> dict[Call, list[Episode]]:
    """The scored episodes that each call is in. A call with none is absent."""
    found: dict[Call, list[Episode]] = {}
    for episode in tree.scored:
        for call in episode.calls:
            found.setdefault(call, []).append(episode)
    return found
