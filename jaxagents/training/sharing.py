"""How hosts share a step's work.

Each host that samples rolls out its share of the trees, and each tree goes to one host that learns.
The others get its outline, which is all that groups, divisors and metrics need.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from jaxagents.credit.assignment import as_credits
from jaxagents.credit.rules import Batch, Credit, CreditRule
from jaxagents.distributed import hosts
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.runner import Rollout, roll_out
from jaxagents.rollout.tools import describe
from jaxagents.support.prefixes import shared_prefixes
from jaxagents.training.wire import from_outline, from_wire, to_outline, to_wire
from jaxagents.types.engine import Engine
from jaxagents.types.tree import Call, Tree

T = TypeVar("T")
Share = Callable[[Any], list[Any]]
"""Among the hosts that learn."""

_IMBALANCE = 1.05
"""A host may have this many times the mean of tokens before trees move away from it."""


def own_share(items: Sequence[T], samplers: Sequence[int]) -> Sequence[T]:
    if hosts.index() not in samplers:
        return []
    return items[samplers.index(hosts.index()) :: len(samplers)]


def _in_order(shares: Sequence[Sequence[T]], samplers: Sequence[int]) -> list[T]:
    count = len(samplers)
    return [shares[samplers[n % count]][n // count] for n in range(sum(map(len, shares)))]


def roll_out_together(
    config: RolloutConfig,
    engine: Engine,
    rollouts: Sequence[Rollout],
    samplers: Sequence[int],
    on_episode: Callable[[], None],
) -> list[Tree]:
    """Every host gets every tree."""
    mine = roll_out(config, engine, own_share(rollouts, samplers), on_episode)
    if hosts.is_alone():
        return mine
    sent = _in_order(hosts.all_gather(list(map(to_wire, mine))), samplers)
    return [from_wire(one, rollout.task) for one, rollout in zip(sent, rollouts, strict=True)]


def exchange(
    mine: list[Tree],
    rollouts: Sequence[Rollout],
    samplers: Sequence[int],
    learners: Sequence[int],
    whole: bool,
) -> tuple[list[Tree], frozenset[int] | None]:
    """All the trees, and the indices of this host's. The others are outlines, unless `whole`."""
    if hosts.is_alone():
        return mine, None
    write, read = (to_wire, from_wire) if whole else (to_outline, from_outline)
    sent = _in_order(hosts.all_gather([(write(tree), _tokens(tree)) for tree in mine]), samplers)
    # With `whole` a host reads back its own trees too, so that a rule sees the same on every host.
    trees = [read(one, rollout.task) for (one, _), rollout in zip(sent, rollouts, strict=True)]
    homes = [samplers[index % len(samplers)] for index in range(len(trees))]
    owners, me = balanced([tokens for _, tokens in sent], homes, learners), hosts.index()
    own = frozenset(index for index, owner in enumerate(owners) if owner == me)
    if whole:
        return trees, own
    outgoing: dict[int, list] = {}
    for index, tree in zip(own_share(range(len(trees)), samplers), mine, strict=True):
        if index in own:
            trees[index] = tree
        else:
            outgoing.setdefault(owners[index], []).append((index, to_wire(tree)))
    for some in hosts.send(outgoing, sorted({homes[index] for index in own} - {me})).values():
        for index, one in some:
            trees[index] = from_wire(one, rollouts[index].task)
    return trees, own


def _tokens(tree: Tree) -> int:
    sequences = [call.prompt + call.reply.ids for call in tree.calls if call.trained]
    return sum(len(sequences[index]) - shared for index, _, shared in shared_prefixes(sequences))


def balanced(tokens: Sequence[int], homes: Sequence[int], learners: Sequence[int]) -> list[int]:
    """The host that learns from each tree. A tree stays at home unless moving evens the load."""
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


def dealt_out(items: Sequence[T], share: Share | None) -> Sequence[T]:
    """This host's stretch of what all the hosts that learn have."""
    if share is None or not items:
        return items
    members = share(hosts.index())
    start, end = (len(items) * (members.index(hosts.index()) + n) // len(members) for n in (0, 1))
    return items[start:end]


def credit_in_parts(rule: CreditRule, share: Share, batch: Batch) -> dict[Call, Credit]:
    """Of another host's call it is known only whether it has an advantage."""
    own = as_credits(rule(batch.own_part()))
    calls = batch.calls

    def group(credit: Credit) -> str | None:
        return None if credit.group is None else describe(credit.group)

    numbers = [
        (n, float(np.any(c.advantage)), group(c), None if c.reward is None else float(c.reward))
        for n, call in enumerate(calls)
        if (c := own.get(call))
    ]
    theirs = {calls[n]: Credit(*rest) for some in share(numbers) for n, *rest in some}
    return theirs | {call: replace(credit, group=group(credit)) for call, credit in own.items()}
