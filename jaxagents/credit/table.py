"""The loss table: what each sampled token adds to the loss. It knows no method and no role."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxagents.credit.rules import Batch, Credit, decided, mean_returns
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Call, Tree


@dataclass(frozen=True, eq=False)
class Target:
    """The rows of one call. Weights are per token, with every divisor folded in."""

    call: Call
    advantage: float | np.ndarray = 0.0
    """One value, or one for each token of the reply."""
    policy_weight: float = 0.0
    kl_weight: float = 0.0
    entropy_weight: float = 0.0
    imitation_weight: float = 0.0
    value_weight: float = 0.0
    returns: float | np.ndarray = 0.0
    """What a critic is fitted to: one value, or one for each token of the reply."""
    tree_index: int = 0
    """Targets of one tree_index share prefixes, and stay in one minibatch."""
    episode: int = 0
    """The first of its tree's that holds the call."""


def token_weights(calls: Sequence[Call], trees: Sequence[Tree], average: str) -> list[float]:
    """For each call, the weight of one of its tokens. Over all tokens the weights sum to 1."""
    lengths = [len(decided(call)) for call in calls]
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
    """The targets of a batch. `kl` is each role's coefficient.

    `keep_all` is for a loss that need not be zero where the advantage is.
    """
    flat = flat_groups(credits) if drop_flat else set()
    tree_index = {
        call: index
        for index, tree in enumerate(trees)
        for call in tree.calls
        if call in credits and credits[call].group not in flat and decided(call)
    }
    first = {c: n for tree in trees for n, e in [*enumerate(tree.scored)][::-1] for c in e.calls}
    targets = []
    for call, weight in zip(
        tree_index, token_weights(list(tree_index), trees, average), strict=True
    ):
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
    """The groups in which no call has an advantage."""
    groups = {credit.group for credit in credits.values() if credit.group is not None}
    return groups - {credit.group for credit in credits.values() if np.any(credit.advantage)}


def value_table(
    batch: Batch,
    credits: Mapping[Call, Credit],
    share: Callable[[int], list[int]] = lambda own: [own],
) -> dict[Hashable, Target]:
    """The critic's targets, by the keys of `Batch.values`. Each weighs the same, however long."""
    wanted: dict[Hashable, tuple[Any, int]] = {}
    for index, tree in enumerate(batch.own_part().trees):
        for call, mean in mean_returns(tree).items():
            returns = credits[call].returns if call in credits else {}
            if returns is None:
                returns = {call: mean} if call in batch.critic_inputs else {}
            for key, value in (
                returns if isinstance(returns, Mapping) else {call: returns}
            ).items():
                if (
                    np.shape(value) not in ((), batch.values[key].shape)
                    or not np.isfinite(value).all()
                ):
                    raise UserError(
                        f"The credit rule gave a call of {call.role!r} the returns {value}. They "
                        "must be a finite number, or one for each of the critic's values."
                    )
                if decided(batch.critic_inputs[key]):
                    wanted[key] = value, index
    count = sum(share(len(wanted)))
    return {
        key: Target(
            batch.critic_inputs[key],
            returns=returns,
            value_weight=1 / count / len(decided(batch.critic_inputs[key])),
            tree_index=index,
        )
        for key, (returns, index) in wanted.items()
    }


def imitation_table(calls: Sequence[Call], average: str) -> list[Target]:
    """Cross-entropy on demonstrated calls."""
    calls = [call for call in calls if decided(call)]
    weights = token_weights(calls, [], "call" if average == "episode" else average)
    return [Target(call, imitation_weight=w) for call, w in zip(calls, weights, strict=True)]
