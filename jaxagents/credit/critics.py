"""Rules that compare what happened with what a critic expected."""

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import fmean

import numpy as np

from jaxagents.credit.rules import Batch, Credit, episodes_with, loss_positions, mean_returns, needs
from jaxagents.support.describe import describe
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Call, Episode

_TOOL_RESULT_TOKENS = 64
_Encode = Callable[[str], list[int]]


def gae(values: np.ndarray, reward: float, gamma: float, lam: float) -> np.ndarray:
    """Returns the advantages [steps] of steps whose only reward follows the last (GAE, 2016).

    `A_t = d_t + gamma * lam * A_{t+1}`, where `d_t = gamma * V_{t+1} - V_t`.
    """
    advantages = np.append(gamma * values[1:], reward) - values
    for step in reversed(range(len(values) - 1)):
        advantages[step] += gamma * lam * advantages[step + 1]
    return advantages


@needs("critic", reach="tree", reads=("outcomes", "local_rewards"))
def critic(batch: Batch, *, gamma: float = 1.0, lam: float = 1.0) -> dict[Call, Credit]:
    """Takes GAE over a call's tokens, as MAPPO does. The last earns the call's whole return."""
    rewards = {call: mean for tree in batch.trees for call, mean in mean_returns(tree).items()}
    credits = {}
    for call in filter(loss_positions, batch.calls):
        values, steps = batch.values[call], loss_positions(call)
        advantage = np.zeros_like(values)
        advantage[steps] = gae(values[steps], rewards[call], gamma, lam)
        credits[call] = Credit(advantage, reward=rewards[call], returns=values + advantage)
    return credits


def _global_states(batch: Batch, encode: _Encode) -> dict[Hashable, tuple[int, ...]]:
    """Returns the state before each round: the first prompt, and every reply and result since."""
    states: dict[Hashable, tuple[int, ...]] = {}
    for episode in _episodes(batch):
        ids, tools = episode.calls[0].prompt, list(episode.tools)
        for number, calls in enumerate(rounds(episode)):
            while tools and tools[0].place < calls[0].place:
                use = tools.pop(0)
                # As JSON holds it, since that is how it reaches the other hosts.
                result = json.loads(describe(use.result))
                ids += tuple(encode(f"\n{use.error or result}")[:_TOOL_RESULT_TOKENS])
            states[episode, number] = ids
            for call in calls:
                ids += (*encode(f"\n{call.role}: "), *call.reply.ids)
    return states


@needs("critic", reach="tree", critic_inputs=_global_states, reads=("outcomes",))
def central(batch: Batch, *, gamma: float = 1.0, lam: float = 0.95) -> dict[Call, Credit]:
    """Takes GAE over rounds, from a critic that reads what every role has said and been told."""
    shares = []
    for episode in _episodes(batch):
        states = [(episode, number) for number in range(len(rounds(episode)))]
        values = np.array([batch.values[state][0] for state in states])
        advantages = gae(values, episode.reward.outcome, gamma, lam)
        # Each call carries them all, as a round of frozen roles enters the others' advantages.
        returns = dict(zip(states, values + advantages, strict=True))
        for calls, advantage in zip(rounds(episode), advantages, strict=True):
            shares += [(call, episode, advantage, returns) for call in calls]
    return _averaged(shares)


def _before_and_after(batch: Batch, encode: _Encode) -> dict[Hashable, tuple[int, ...]]:
    calls = [call for tree in batch.trees for call in episodes_with(tree)]
    before: dict[Hashable, tuple[int, ...]] = {(call, "v"): call.prompt for call in calls}
    return before | {(call, "q"): call.prompt + call.reply.ids for call in calls}


@needs("critic", reach="tree", critic_inputs=_before_and_after, reads=("outcomes",))
def factorised(batch: Batch, *, lam: float = 1.0) -> dict[Call, Credit]:
    """Gives a call `Q(o, a) - V(o)`, where a round's Qs sum to the outcome (VDN, 2017).

    The Qs share the error of their sum, and V follows Q. The advantage also gets `lam` times that
    error. With 1 it is unbiased: the others' Qs are then only a baseline (Wu et al. 2018).
    """
    shares = []
    for episode in _episodes(batch):
        for together in rounds(episode):
            q = {call: batch.values[call, "q"][0] for call in together}
            error = episode.reward.outcome - sum(q.values())
            for call in together:
                target = q[call] + error / len(together)
                advantage = q[call] + lam * error - batch.values[call, "v"][0]
                returns = {(call, "q"): target, (call, "v"): target}
                shares.append((call, episode, advantage, returns))
    return _averaged(shares)


def _episodes(batch: Batch) -> list[Episode]:
    episodes = [episode for tree in batch.trees for episode in tree.scored if episode.calls]
    if any(episode.reward.outcomes for episode in episodes):
        raise UserError(
            "This credit rule values one shared outcome. With Reward.outcomes, use `critic`."
        )
    return episodes


def rounds(episode: Episode) -> list[list[Call]]:
    """Returns an episode's calls, grouped by the length of the longest chain before them."""
    depth: dict[Call, int] = {}
    for call in episode.calls:
        depth[call] = max((depth[parent] + 1 for parent in call.parents), default=0)
    count = max(depth.values(), default=-1) + 1
    return [[call for call in depth if depth[call] == number] for number in range(count)]


def _averaged(shares: Sequence[tuple[Call, Episode, float, Mapping]]) -> dict[Call, Credit]:
    """Returns each call's credit, as the mean over the episodes that share it."""
    of_call: dict[Call, list[tuple]] = {}
    for call, *share in shares:
        of_call.setdefault(call, []).append(tuple(share))
    credits = {}
    for call, its_shares in of_call.items():
        episodes, advantages, returns = zip(*its_shares, strict=True)
        keys = dict.fromkeys(key for by_key in returns for key in by_key)
        credits[call] = Credit(
            fmean(advantages),
            reward=fmean(episode.reward.outcome for episode in episodes),
            returns={key: fmean(r[key] for r in returns if key in r) for key in keys},
        )
    return credits
