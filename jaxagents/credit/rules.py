"""What a credit rule takes and gives, and what it may declare about itself."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, TypeVar

import numpy as np

from jaxagents.credit.advantages import advantages
from jaxagents.types.errors import UserError, unknown
from jaxagents.types.tree import Annotations, Call, Episode, Tree


@dataclass(frozen=True)
class Credit:
    """Holds what a credit rule may give a call in place of a bare advantage.

    Attributes:
        advantage: One number, or one for each token of the reply.
        group: Any id that the calls which were compared have in common. It lets groups with equal
            rewards be counted, and be left out under `loss.drop_flat`.
        reward: What the call earned before the comparison. It is logged.
        returns: What a critic is fitted to: one number, one for each token, or a dict by the keys
            of `Batch.values`. By default it is the call's mean outcome plus its local rewards.

    Example:
        credits[call] = jaxagents.Credit(advantage=0.7, group=(tree_index, call.role), reward=1.0)
    """

    advantage: float | Sequence[float] | np.ndarray
    group: Hashable | None = None
    reward: float | None = None
    returns: Any = field(default=None, repr=False, kw_only=True)


@dataclass(frozen=True)
class Batch:
    """Holds the scored trees of one step. A credit rule maps it to each call's advantage.

    Attributes:
        trees: The step's trees, one or more for each task.
        calls: The calls that the rule should give credit to.
        rng: A NumPy generator, which the run's seed and the step decide.
        group_size: The config's `branching.group`.
        estimator: The config's `credit.advantage`, which `compare` uses by default.
        teacher: For each call, the teacher's log-prob of each token of its reply.
        values: For each call, the critic's value before each token of its reply. The run makes
            these two only for a rule that declares them with `needs`.

    Example:
        def last_call_only(batch):
            credits = {}
            for tree in batch.trees:
                advantages = batch.compare([episode.reward.outcome for episode in tree.scored])
                for episode, advantage in zip(tree.scored, advantages):
                    credits[episode.calls[-1]] = advantage
            return credits
    """

    trees: Sequence[Tree] = field(repr=False)
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    group_size: int = 4
    estimator: str = "zscore"
    roles: frozenset[str] | None = None
    """The rule is asked about these roles. None stands for all."""
    teacher: Annotations = field(default_factory=lambda: Annotations("teacher"), repr=False)
    values: Annotations = field(default_factory=lambda: Annotations("critic"), repr=False)
    critic_inputs: Mapping[Hashable, Call] = field(default_factory=dict, repr=False)
    """This is what the critic read, by the keys of `values`."""
    on_compare: Callable[[int], None] = field(default=lambda size: None, repr=False)
    """This is told the size of each group that is compared."""

    @property
    def calls(self) -> list[Call]:
        """Returns the calls that are trained, in a scored episode, and of the rule's roles."""
        return [call for tree in self.trees for call in episodes_with(tree) if self.wants(call)]

    def local_part(self) -> "Batch":
        """Returns the batch with other hosts' trees emptied, so the rest keep their indices."""
        trees = [tree if tree.is_local else replace(tree, episodes=[]) for tree in self.trees]
        return replace(self, trees=trees)

    def compare(self, rewards: Sequence[float], estimator: str = "") -> list[float]:
        """Returns the advantages of one group's rewards, by default as `credit.advantage` says."""
        self.on_compare(len(rewards))
        return advantages(rewards, estimator or self.estimator)

    def wants(self, call: Call) -> bool:
        """Returns whether the rule is asked to give this call credit."""
        return call.trained and (self.roles is None or call.role in self.roles)


Credits = Mapping[Call, Credit | float | Sequence[float]]
CreditRule = Callable[[Batch], Credits]
"""A credit rule gives calls their credit. Calls that it leaves out are not trained."""

CriticInputs = Callable[
    [Batch, Callable[[str], list[int]]], Mapping[Hashable, Call | Sequence[int]]
]
"""This takes a batch and a tokenizer, and gives what the critic reads. Ids get one value each."""

R = TypeVar("R", bound=Callable[..., Any])
_NEEDS = ("teacher", "critic", "judge", "counterfactual")
_READS = ("outcomes", "local_rewards", "estimator")


@dataclass(frozen=True)
class Declaration:
    """Holds what a rule has declared with `needs`, whose arguments these are."""

    needs: frozenset[str] = frozenset()
    reach: str = ""
    critic_inputs: CriticInputs | None = None
    reads: Collection[str] = _READS


def declaration_of(rule: Any) -> Declaration:
    """Returns what a rule has declared. A `functools.partial` has that of its function."""
    if "declaration" in getattr(rule, "__dict__", ()):
        return rule.declaration
    return declaration_of(rule.func) if hasattr(rule, "func") else Declaration()


def needs(
    *names: str,
    reach: str = "",
    critic_inputs: CriticInputs | None = None,
    reads: Collection[str] | None = None,
) -> Callable[[R], R]:
    """Returns a decorator that declares what a credit rule needs, so that the run provides it.

    Args:
        *names: Any of `teacher` (`Batch.teacher`), `critic` (`Batch.values`), `judge`
            (`Episode.grades`) and `counterfactual` (`Episode.counterfactuals`).
        reach: `tree` if a call's credit depends on its own tree alone, or `numbers` if the rule
            reads no text and no token ids. Hosts then exchange only numbers for it.
        critic_inputs: What the critic reads, in place of each call.
        reads: Which of `outcomes`, `local_rewards` and `estimator` (the config's
            `credit.advantage`) the rule reads. By default it is taken to read all three. The run
            then refuses a setting that the rule would ignore, or warns of it if it is harmless.

    Example:
        @jaxagents.needs("critic", reach="tree")
        def surprise(batch):
            return {
                call: episode.reward.outcome - batch.values[call]
                for tree in batch.trees
                for episode in tree.scored
                for call in episode.calls
                if call in batch.values
            }
    """
    for kind, given, known in (("need", names, _NEEDS), ("input", reads or (), _READS)):
        for name in set(given) - set(known):
            raise unknown(f"{kind} of a credit rule", str(name), known)
    if reach not in ("", "tree", "numbers"):
        raise unknown("reach of a credit rule", reach, ("tree", "numbers"))
    if reach == "numbers" and {"teacher", "critic"} & set(names):
        raise UserError('A teacher and a critic read token ids, so the reach cannot be "numbers".')
    if critic_inputs and "critic" not in names:
        raise UserError('A rule with critic_inputs must also need "critic".')

    def declare(rule: R) -> R:
        earlier = declaration_of(rule)
        vars(rule)["declaration"] = Declaration(
            earlier.needs | set(names),
            reach or earlier.reach,
            critic_inputs or earlier.critic_inputs,
            earlier.reads if reads is None else reads,
        )
        return rule

    return declare


def loss_positions(call: Call) -> list[int]:
    """Returns a reply's loss mask, as indices. A token that was forced carries no loss."""
    if call.allowed:
        return [index for index, allowed in enumerate(call.allowed) if len(allowed) > 1]
    return list(range(len(call.reply.ids)))


def local_total(episode: Episode, calls: Sequence[Call]) -> float:
    """Returns the sum of the local rewards that these calls got in one episode."""
    return sum(value for call in calls for value in episode.reward.local_to(call).values())


def mean_returns(tree: Tree) -> dict[Call, float]:
    """Returns each call's outcome plus its local rewards, averaged over its episodes."""
    return {
        call: fmean(
            episode.reward.outcome_of(call.role) + local_total(episode, [call])
            for episode in episodes
        )
        for call, episodes in episodes_with(tree).items()
    }


def episodes_with(tree: Tree) -> dict[Call, list[Episode]]:
    """Returns the scored episodes that each call is in. A call with none is absent."""
    episodes: dict[Call, list[Episode]] = {}
    for episode in tree.scored:
        for call in episode.calls:
            episodes.setdefault(call, []).append(episode)
    return episodes
