"""MHGPO's credit: backward reward propagation and heterogeneous groups (arXiv 2506.02718)."""

from collections.abc import Callable, Hashable, Sequence
from statistics import fmean

from jaxagents.credit.failures import failures_last
from jaxagents.credit.rules import Batch, Credit, episodes_with, local_total, needs
from jaxagents.types.errors import unknown
from jaxagents.types.tree import Call, Tree

_AGGREGATES: dict[str, Callable[[Sequence[float]], float]] = {"mean": fmean, "max": max, "min": min}


@needs(reach="numbers")
def backward(batch: Batch, *, aggregate: str = "mean") -> dict[Call, Credit]:
    """Gives a call the mean reward of the calls that consumed it, plus its own local rewards.

    A role's calls at or after a tree's forks are one group, whatever their prompts. Lone calls
    before a fork are pooled by role across the batch, shuffled and cut into groups. `aggregate`
    may be `max` or `min` in place of the mean.
    """
    if aggregate not in _AGGREGATES:
        raise unknown("aggregate", aggregate, _AGGREGATES)
    rewards: dict[Call, float] = {}
    groups: dict[Hashable, list[Call]] = {}
    lone: dict[str, list[Call]] = {}
    failed: set[Call] = set()
    for index, tree in enumerate(batch.trees):
        sides = {"", *(role for episode in tree.scored for role in episode.reward.outcomes)}
        shared = {role: shared_rewards(tree, _AGGREGATES[aggregate], role) for role in sides}
        for call, episodes in episodes_with(tree).items():
            if not call.trained:
                continue
            local = fmean(local_total(episode, [call]) for episode in episodes)
            rewards[call] = shared.get(call.role, shared[""])[call] + local
            if all(episode.status == "failed" for episode in episodes):
                failed.add(call)
            if call.branch:
                groups.setdefault((index, call.role), []).append(call)
            else:
                lone.setdefault(call.role, []).append(call)

    for role, calls in sorted(lone.items()):
        last = max(len(calls) // batch.group_size - 1, 0)  # A remainder joins the last group.
        for rank, drawn in enumerate(batch.rng.permutation(len(calls))):
            number = min(rank // batch.group_size, last)
            groups.setdefault((f"pool {number}", role), []).append(calls[drawn])

    credits = {}
    for group, calls in groups.items():
        earned = failures_last([rewards[c] for c in calls], [call in failed for call in calls])
        for call, advantage, reward in zip(calls, batch.compare(earned), earned, strict=True):
            credits[call] = Credit(advantage, group, reward)
    return credits


def shared_rewards(
    tree: Tree, aggregate: Callable[[Sequence[float]], float] = fmean, role: str = ""
) -> dict[Call, float]:
    """Returns each call's share of the outcomes, as `role` earns them.

    An episode's outcome goes to its calls that nothing consumed, and flows back from there.
    """
    received: dict[Call, list[float]] = {call: [] for call in episodes_with(tree)}
    for episode in tree.scored:
        consumed = {parent for call in episode.calls for parent in call.parents}
        for call in episode.calls:
            if call not in consumed:
                received[call].append(episode.reward.outcome_of(role))
    shared = {}
    for call in reversed(received):
        shared[call] = aggregate(received[call])
        for parent in call.parents:
            received[parent].append(shared[call])
    return shared
