"""Group-relative rules. They differ in what is compared with what, and by which reward."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from jaxagents.credit.failures import failures_last
from jaxagents.credit.rules import Batch, Credit, local_total, needs
from jaxagents.rollout.judging import RUBRIC
from jaxagents.types.errors import unknown
from jaxagents.types.tree import Call, Episode


class Member(NamedTuple):
    """Holds one entry of a group: some calls, what they earned, and if their episode failed."""

    calls: Sequence[Call]
    reward: float
    failed: bool = False


_Members = Callable[[Episode, str], Iterable[Member]]
"""This gives the members that one role's work in one episode adds to a group."""


@needs(reach="numbers")
def outcome(batch: Batch, *, per: str = "episode") -> dict[Call, Credit]:
    """Compares a tree's episodes by their outcome plus the role's local rewards, as GRPO does.

    `per="episode"` is Flow-GRPO as its paper states it (arXiv 2510.05592). `per="call"` is its
    code, where an episode counts once for each of the role's calls. With `per="scope"`, each of
    the role's sub-agents counts apart, as it also does if the reward has scored them apart.
    """

    def members(episode: Episode, role: str) -> Iterator[Member]:
        for calls in _units(episode, role, per):
            yield Member(calls, episode.reward.outcome_of(role) + local_total(episode, calls))

    return compare_in_trees(batch, members)


@needs(reach="numbers", reads=("local_rewards", "estimator"))
def local(batch: Batch, *, per: str = "episode") -> dict[Call, Credit]:
    """Compares a tree's episodes by the role's local rewards alone."""

    def members(episode: Episode, role: str) -> Iterator[Member]:
        for calls in filter(None, _units(episode, role, per)):
            yield Member(calls, _local_or_failure(episode, calls))

    return compare_in_trees(batch, members)


@needs(reach="numbers", reads=("local_rewards", "estimator"))
def candidates(batch: Batch) -> dict[Call, Credit]:
    """Compares a role's calls within one episode with each other, by their local rewards."""
    groups: dict[Hashable, list[Member]] = {}
    for index, tree in enumerate(batch.trees):
        # Episodes that fork after their candidates hold the same group.
        rivals: dict[tuple[Call, ...], list[Episode]] = {}
        for episode in tree.scored:
            for role in dict.fromkeys(call.role for call in episode.calls):
                if calls := tuple(filter(batch.wants, episode.calls_of(role))):
                    rivals.setdefault(calls, []).append(episode)
        for calls, episodes in rivals.items():
            groups[index, tree.scored.index(episodes[0]), calls[0].role] = [
                Member([call], fmean(local_total(episode, [call]) for episode in episodes))
                for call in calls
            ]
    return compared(batch, groups)


@needs(reach="numbers", reads=("outcomes",))
def joint(batch: Batch) -> dict[Call, Credit]:
    """Gives every role the outcome, centred over the tree's episodes (MAGRPO, arXiv 2508.04652)."""

    def members(episode: Episode, role: str) -> list[Member]:
        return [Member(episode.calls_of(role), episode.reward.outcome_of(role))]

    return compare_in_trees(batch, members, "mean")


@needs("counterfactual", reach="numbers", reads=("outcomes",))
def counterfactual(
    batch: Batch, *, replace: str = "sample", per: str = "episode"
) -> dict[Call, Credit]:
    """Gives a role the difference reward `R - R(replay without it)`, centred over the episodes.

    In the replay, the role's replies are fresh samples, or with `replace="noop"` empty. With
    `per="scope"`, each of its sub-agents is replaced alone, and gets the difference that it made.
    """
    if per not in ("episode", "scope"):
        raise unknown("credit option `per`", per, ("episode", "scope"))

    def members(episode: Episode, role: str) -> Iterator[Member]:
        for calls in episode.trajectories_of(role) if per == "scope" else [episode.calls_of(role)]:
            if any(call.trained for call in calls):
                without = episode.counterfactuals[calls[0]]
                yield Member(calls, episode.reward.outcome_of(role) - without)

    return compare_in_trees(batch, members, "mean")


@needs("judge", reach="numbers")
def judge(
    batch: Batch, *, judged: float = 1.0, team: float = 0.0, rubric: str = RUBRIC
) -> dict[Call, Credit]:
    """Has a judge score each trajectory of the role, and compares all of a tree's (M-GRPO).

    A trajectory earns `judged * the judge's score + team * the outcome + its local rewards`.
    """

    def members(episode: Episode, role: str) -> Iterator[Member]:
        for calls in episode.trajectories_of(role):
            if any(call.trained for call in calls):
                earned = judged * episode.grades[calls[0]] + team * episode.reward.outcome_of(role)
                yield Member(calls, earned + local_total(episode, calls))

    return compare_in_trees(batch, members)


def _local_or_failure(episode: Episode, calls: Sequence[Call]) -> float:
    """Returns the calls' local rewards. A failed episode has none, and earns its outcome."""
    return episode.reward.outcome if episode.status == "failed" else local_total(episode, calls)


def _units(episode: Episode, role: str, per: str) -> list[list[Call]]:
    """Splits a role's calls in an episode into the parts that each get one advantage."""
    if per not in ("episode", "scope", "call"):
        raise unknown("credit option `per`", per, ("episode", "scope", "call"))
    calls = episode.calls_of(role)
    if per == "call":
        return [[call] for call in calls]
    if per == "scope" or role in episode.reward.scored_apart:
        return episode.trajectories_of(role) or [calls]
    return [calls]


def compare_in_trees(batch: Batch, members: _Members, estimator: str = "") -> dict[Call, Credit]:
    """Makes a group for each role in each tree, from its episodes' `members`, and compares."""
    groups: dict[Hashable, list[Member]] = {
        (index, role): [
            member._replace(failed=episode.status == "failed")
            for episode in tree.scored
            for member in members(episode, role)
        ]
        for index, tree in enumerate(batch.trees)
        for role in dict.fromkeys(call.role for call in tree.calls if batch.wants(call))
    }
    return compared(batch, groups, estimator)


def compared(
    batch: Batch, groups: dict[Hashable, list[Member]], estimator: str = ""
) -> dict[Call, Credit]:
    """Compares the members of each group. A call that several share gets their mean advantage.

    No failed member ranks above another. `estimator` names one in `credit/advantages.py`. By
    default it is the config's `credit.advantage`.
    """
    earned: dict[Call, list[tuple[float, float]]] = {}
    group_of = {}
    for group, members in groups.items():
        rewards = failures_last([m.reward for m in members], [m.failed for m in members])
        shares = Counter(call for member in members for call in member.calls)
        advantages = batch.compare(rewards, estimator)
        for member, advantage, reward in zip(members, advantages, rewards, strict=True):
            for call in member.calls:
                # A call in every member has a mean of zero, but for rounding.
                is_in_all = shares[call] == len(members)
                earned.setdefault(call, []).append((0.0 if is_in_all else advantage, reward))
                group_of[call] = group
    credits = {}
    for call, pairs in earned.items():
        advantage, reward = map(fmean, zip(*pairs, strict=True))
        credits[call] = Credit(advantage, group_of[call], reward)
    return credits
