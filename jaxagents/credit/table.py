"""The loss table: what each sampled token adds to the loss. It names no method and no role."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxagents.credit.rules import Batch, Credit, loss_positions, mean_returns
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Call, Tree


@dataclass(frozen=True, eq=False)
class Target:
    """Holds one call's entry in the loss table. Its weights are per token, and include divisors."""

    call: Call
    advantage: float | np.ndarray = 0.0
    """This is one value, or one for each token of the reply."""
    policy_weight: float = 0.0
    kl_weight: float = 0.0
    entropy_weight: float = 0.0
    imitation_weight: float = 0.0
    value_weight: float = 0.0
    returns: float | np.ndarray = 0.0
    """A critic is fitted to this: one value, or one for each token of the reply."""
    tree_index: int = 0
    """Targets of one tree_index share prefixes, and stay in one minibatch."""
    episode: int = 0
    """This is the index of the first episode of its tree that holds the call."""


def token_weights(calls: Sequence[Call], trees: Sequence[Tree], average: str) -> list[float]:
    """Returns the weight of one token of each call. Over all tokens the weights sum to 1.

    `average` says what weighs the same: each `token`, `call`, `episode` or `role`.
    """
    lengths = [len(loss_positions(call)) for call in calls]
    if average == "token":
        return [1 / sum(lengths)] * len(calls) if calls else []
    members: dict[Call, list[Hashable]] = {call: [] for call in calls}
    if average == "episode":
        for episode in (episode for tree in trees for episode in tree.scored):
            for call in episode.calls:
                members.get(call, []).append(episode)
    else:
        members = {call: [call.role if average == "role" else call] for call in calls}
    sizes = Counter(unit for units in members.values() for unit in units)
    return [
        sum(1 / sizes[unit] for unit in members[call]) / len(sizes) / length
        for call, length in zip(calls, lengths, strict=True)
    ]


def loss_table(
    trees: Sequence[Tree],
    credits: Mapping[Call, Credit],
    *,
    average: str,
    kl: Mapping[str, float],
    entropy: float,
    drop_flat: bool,
    keep_all: bool = False,
) -> list[Target]:
    """Returns the targets of a batch. `kl` is each role's coefficient.

    `keep_all` keeps the calls whose advantage is zero, as a user's own loss may still need them.
    """
    flat = flat_groups(credits) if drop_flat else set()
    tree_index = {
        call: index
        for index, tree in enumerate(trees)
        for call in tree.calls
        if call in credits and credits[call].group not in flat and loss_positions(call)
    }
    first: dict[Call, int] = {}
    for tree in trees:
        for number, episode in enumerate(tree.scored):
            first |= {call: number for call in episode.calls if call not in first}
    calls, targets = list(tree_index), []
    for call, weight in zip(calls, token_weights(calls, trees, average), strict=True):
        advantage = np.asarray(credits[call].advantage, np.float64)
        if advantage.shape not in ((), (len(call.reply.ids),)) or not np.isfinite(advantage).all():
            raise UserError(
                f"The credit rule gave a call of {call.role!r} the advantage {advantage}. It must "
                f"be a finite number, or one for each of the reply's {len(call.reply.ids)} tokens."
            )
        # A call that adds nothing still counts in the divisors, but need not be computed.
        if advantage.any() or kl[call.role] or entropy or keep_all:
            weights = (weight, weight * kl[call.role], weight * entropy)
            targets.append(
                Target(call, advantage, *weights, tree_index=tree_index[call], episode=first[call])
            )
    return targets


def flat_groups(credits: Mapping[Call, Credit]) -> set[Hashable]:
    """Returns the groups in which no call has an advantage."""
    groups = {credit.group for credit in credits.values() if credit.group is not None}
    return groups - {credit.group for credit in credits.values() if np.any(credit.advantage)}


def value_table(
    batch: Batch,
    credits: Mapping[Call, Credit],
    all_gather: Callable[[int], list[int]] = lambda count: [count],
) -> dict[Hashable, Target]:
    """Returns the critic's targets, by the keys of `Batch.values`. Each weighs the same."""
    wanted: dict[Hashable, tuple[Any, int]] = {}
    for index, tree in enumerate(batch.local_part().trees):
        for call, mean in mean_returns(tree).items():
            returns = credits[call].returns if call in credits else {}
            if returns is None:
                returns = {call: mean} if call in batch.critic_inputs else {}
            by_key = returns if isinstance(returns, Mapping) else {call: returns}
            for key, value in by_key.items():
                fits = np.shape(value) in ((), batch.values[key].shape)
                if not (fits and np.isfinite(value).all()):
                    raise UserError(
                        f"The credit rule gave a call of {call.role!r} the returns {value}. They "
                        "must be a finite number, or one for each of the critic's values."
                    )
                if loss_positions(batch.critic_inputs[key]):
                    wanted[key] = value, index
    count = sum(all_gather(len(wanted)))
    return {
        key: Target(
            batch.critic_inputs[key],
            returns=returns,
            value_weight=1 / count / len(loss_positions(batch.critic_inputs[key])),
            tree_index=index,
        )
        for key, (returns, index) in wanted.items()
    }


def imitation_table(calls: Sequence[Call], average: str) -> list[Target]:
    """Returns the targets of a supervised update: cross-entropy on demonstrated calls."""
    calls = [call for call in calls if loss_positions(call)]
    weights = token_weights(calls, [], "call" if average == "episode" else average)
    return [Target(call, imitation_weight=w) for call, w in zip(calls, weights, strict=True)]
