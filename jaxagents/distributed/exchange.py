"""Shares a step's trees and credit between hosts.

Each host that samples rolls out its share of the trees, and each tree goes to one host that learns.
The others get its outline, which is all that groups, divisors and metrics need.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from jaxagents.credit.rules import Batch, Credit
from jaxagents.distributed import hosts
from jaxagents.distributed.wire import from_outline, from_wire, to_outline, to_wire
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.runner import Rollout, roll_out
from jaxagents.support.describe import describe
from jaxagents.support.prefixes import shared_prefixes
from jaxagents.types.engine import Engine
from jaxagents.types.tree import Call, Tree

T = TypeVar("T")
AllGather = Callable[[Any], list[Any]]
"""This gathers a JSON value from each of the hosts that learn."""

_IMBALANCE = 1.05
"""A host may have this many times the mean of tokens before trees move away from it."""


def own_share(items: Sequence[T], samplers: Sequence[int]) -> Sequence[T]:
    """Returns the items that this host samples, when they are dealt out to `samplers` in turn."""
    if hosts.index() not in samplers:
        return []
    return items[samplers.index(hosts.index()) :: len(samplers)]


def _gathered_in_order(share: Sequence[Any], samplers: Sequence[int]) -> list[Any]:
    """Returns every sampler's share, in the order of the items that `own_share` dealt out."""
    shares, count = hosts.all_gather(share), len(samplers)
    return [shares[samplers[n % count]][n // count] for n in range(sum(map(len, shares)))]


def roll_out_together(
    config: RolloutConfig,
    engine: Engine,
    rollouts: Sequence[Rollout],
    samplers: Sequence[int],
    on_episode: Callable[[], None],
) -> list[Tree]:
    """Rolls out this host's share, and returns every host's trees."""
    sampled = roll_out(config, engine, own_share(rollouts, samplers), on_episode)
    if hosts.is_alone():
        return sampled
    sent = _gathered_in_order(list(map(to_wire, sampled)), samplers)
    return [from_wire(tree, rollout.task) for tree, rollout in zip(sent, rollouts, strict=True)]


def exchange_trees(
    sampled: list[Tree],
    rollouts: Sequence[Rollout],
    samplers: Sequence[int],
    learners: Sequence[int],
    whole: bool,
) -> list[Tree]:
    """Returns the trees of all the `rollouts`, given those that this host has `sampled`.

    The trees that this host learns from have `is_local` set. The others are outlines, unless a
    credit rule needs them `whole`.
    """
    if hosts.is_alone():
        return sampled
    write, read = (to_wire, from_wire) if whole else (to_outline, from_outline)
    sent = _gathered_in_order([(write(tree), _tokens(tree)) for tree in sampled], samplers)
    # With `whole` a host reads back its own trees too, so that a rule sees the same on every host.
    trees = [read(tree, rollout.task) for (tree, _), rollout in zip(sent, rollouts, strict=True)]
    homes = [samplers[index % len(samplers)] for index in range(len(trees))]
    owners = balanced([tokens for _, tokens in sent], homes, learners)
    local = {index for index, owner in enumerate(owners) if owner == hosts.index()}
    if not whole:
        outgoing: dict[int, list] = {}
        for index, tree in zip(own_share(range(len(trees)), samplers), sampled, strict=True):
            if index in local:
                trees[index] = tree
            else:
                outgoing.setdefault(owners[index], []).append((index, to_wire(tree)))
        senders = sorted({homes[index] for index in local} - {hosts.index()})
        for received in hosts.send(outgoing, senders).values():
            for index, wired in received:
                trees[index] = from_wire(wired, rollouts[index].task)
    return [replace(tree, is_local=index in local) for index, tree in enumerate(trees)]


def _tokens(tree: Tree) -> int:
    """Returns how many tokens an update computes for a tree, with each shared prefix once."""
    sequences = [call.prompt + call.reply.ids for call in tree.calls if call.trained]
    return sum(len(sequences[index]) - shared for index, _, shared in shared_prefixes(sequences))


def balanced(tokens: Sequence[int], homes: Sequence[int], learners: Sequence[int]) -> list[int]:
    """Returns the host that learns from each tree. It stays home unless moving evens the load."""
    owners, loads = list(homes), dict.fromkeys(learners, 0)
    for index in sorted(range(len(owners)), key=lambda n: (homes[n] not in loads, -tokens[n])):
        if owners[index] not in loads:
            owners[index] = min(loads, key=loads.__getitem__)
        loads[owners[index]] += tokens[index]
    while max(loads.values()) > _IMBALANCE * sum(tokens) / len(loads):
        full, light = max(loads, key=loads.__getitem__), min(loads, key=loads.__getitem__)
        gap = loads[full] - loads[light]
        movable = [n for n, owner in enumerate(owners) if owner == full and 0 < tokens[n] < gap]
        if not movable:
            break
        index = min(movable, key=lambda n: abs(2 * tokens[n] - gap))
        owners[index] = light
        loads[full] -= tokens[index]
        loads[light] += tokens[index]
    return owners


def dealt_out(items: Sequence[T], all_gather: AllGather | None) -> Sequence[T]:
    """Returns this host's stretch of items that all the hosts that learn have."""
    if all_gather is None or not items:
        return items
    members = all_gather(hosts.index())
    start, end = (len(items) * (members.index(hosts.index()) + n) // len(members) for n in (0, 1))
    return items[start:end]


def exchange_credits(
    batch: Batch, credits: Mapping[Call, Credit], all_gather: AllGather
) -> dict[Call, Credit]:
    """Returns every call's credit, when a rule has seen only this host's trees.

    Of another host's call it is known only whether it has an advantage, with its group and reward.
    That is enough for the divisors and the metrics.
    """
    if hosts.is_alone():
        return dict(credits)
    calls, local_calls = batch.calls, set(batch.local_part().calls)
    local: dict[Call, Credit] = {}
    numbers = []
    for index, call in enumerate(calls):
        if call in local_calls and (credit := credits.get(call)):
            group = None if credit.group is None else describe(credit.group)
            reward = None if credit.reward is None else float(credit.reward)
            local[call] = replace(credit, group=group)
            numbers.append((index, float(np.any(credit.advantage)), group, reward))
    of_hosts = {calls[n]: Credit(*rest) for of_host in all_gather(numbers) for n, *rest in of_host}
    return {call: local.get(call, of_hosts[call]) for call in calls if call in of_hosts}
