"""What a credit rule takes and gives."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, TypeVar

import numpy as np

from jaxagents.credit.advantages import advantages
from jaxagents.types.errors import UserError, unknown
from jaxagents.types.tree import Annotations, Call, Episode, Tree


@dataclass(frozen=True)
class Credit:
    """What a credit rule may give a call in place of a bare advantage."""

    advantage: float | Sequence[float] | np.ndarray
    """One value, or one for each token of the reply."""
    group: Hashable | None = None
    """An id for the calls that were compared. It lets flat groups be counted and left out."""
    reward: float | None = None
    """What the call earned before the comparison. It is logged."""
    returns: Any = field(default=None, repr=False, kw_only=True)
    """What the critic is fitted to: one value, one for each token, or a dict by the keys of
    `Batch.values`. By default it is the call's mean outcome plus local rewards."""


@dataclass(frozen=True)
class Batch:
    """The scored and annotated trees of one step."""

    trees: Sequence[Tree] = field(repr=False)
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    group_size: int = 4
    estimator: str = "zscore"
    roles: frozenset[str] | None = None
    """The roles that the rule is asked about. None stands for all."""
    teacher: Annotations = field(default_factory=lambda: Annotations("teacher"), repr=False)
    """For each call, the teacher's log-prob of each token of its reply."""
    values: Annotations = field(default_factory=lambda: Annotations("critic"), repr=False)
    """For each call, the critic's value before each token of its reply."""
    critic_inputs: Mapping[Hashable, Call] = field(default_factory=dict, repr=False)
    """What the critic read, by the keys of `values`."""
    own: frozenset[int] | None = field(default=None, repr=False)
    """Among several hosts, the indices of the trees that this one learns from."""
    group_sizes: set[int] = field(default_factory=set, repr=False)
    """Of what has been compared. It tells a run whose groups all have one member."""

    @property
    def calls(self) -> list[Call]:
        """The calls to give credit to: trained, in a scored episode, and of the rule's roles."""
        return [call for tree in self.trees for call in episodes_with(tree) if self.wants(call)]

    def own_part(self) -> "Batch":
        """With other hosts' trees emptied, so that the rest keep their indices."""
        if self.own is None:
            return self
        trees = [
            tree if n in self.own else Tree(tree.task, []) for n, tree in enumerate(self.trees)
        ]
        return replace(self, trees=trees)

    def compare(self, rewards: Sequence[float], estimator: str = "") -> list[float]:
        """The advantages of one group's rewards, by default by the run's estimator."""
        self.group_sizes.add(len(rewards))
        return advantages(rewards, estimator or self.estimator)

    def wants(self, call: Call) -> bool:
        return call.trained and (self.roles is None or call.role in self.roles)


Credits = Mapping[Call, Credit | float | Sequence[float]]
CreditRule = Callable[[Batch], Credits]
"""Calls that a rule leaves out are not trained."""

CriticInputs = Callable[
    [Batch, Callable[[str], list[int]]], Mapping[Hashable, Call | Sequence[int]]
]
"""Given a batch and a tokenizer, what the critic reads. Token ids get one value, after them."""

R = TypeVar("R", bound=Callable[..., Any])
_NEEDS = ("teacher", "critic", "judge", "counterfactual")


def needs(
    *names: str, reach: str = "", critic_inputs: CriticInputs | None = None
) -> Callable[[R], R]:
    """Marks a credit rule that reads annotations, so that the run makes them.

    Args:
        *names: Any of `teacher` (`Batch.teacher`), `critic` (`Batch.values`), `judge`
            (`Episode.grades`) and `counterfactual` (`Episode.counterfactuals`).
        reach: `tree` if a call's credit depends on its own tree alone, or `numbers` if the rule
            reads no text and no token ids. Hosts then exchange only numbers for it.
        critic_inputs: What the critic reads, in place of each call.
    """
    for name in names:
        if name not in _NEEDS:
            raise unknown("need of a credit rule", str(name), _NEEDS)
    if reach not in ("", "tree", "numbers"):
        raise unknown("reach of a credit rule", reach, ("tree", "numbers"))
    if reach == "numbers" and {"teacher", "critic"} & set(names):
        raise UserError('A teacher and a critic read token ids, so the reach cannot be "numbers".')
    if critic_inputs and "critic" not in names:
        raise UserError('A rule with critic_inputs must also need "critic".')

    def mark(rule: R) -> R:
        marks = vars(rule)
        marks["needs"] = frozenset((*names, *marks.get("needs", ())))
        marks["reach"] = reach or marks.get("reach", "")
        marks["critic_inputs"] = critic_inputs or marks.get("critic_inputs")
        return rule

    return mark


def decided(call: Call) -> list[int]:
    """The indices of the reply's tokens that were not forced. Only these carry loss."""
    if call.allowed:
        return [index for index, allowed in enumerate(call.allowed) if len(allowed) > 1]
    return list(range(len(call.reply.ids)))


def local_total(episode: Episode, calls: Sequence[Call]) -> float:
    return sum(value for call in calls for value in episode.reward.local_to(call).values())


def mean_returns(tree: Tree) -> dict[Call, float]:
    """Each call's outcome plus its local rewards, over the episodes that it is in."""
    return {
        call: fmean(
            episode.reward.outcome_of(call.role) + local_total(episode, [call])
            for episode in episodes
        )
        for call, episodes in episodes_with(tree).items()
    }


def episodes_with(tree: Tree) -> dict[Call, list[Episode]]:
    """The scored episodes that each call is in. A call with none is absent."""
    found: dict[Call, list[Episode]] = {}
    for episode in tree.scored:
        for call in episode.calls:
            found.setdefault(call, []).append(episode)
    return found
