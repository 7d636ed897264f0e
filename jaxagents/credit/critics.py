"""Rules that compare what happened with what a critic expected."""

from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from jaxagents.credit.rules import (
    Batch,
    Credit,
    Fit,
    Models,
    decided,
    episodes_with,
    local_total,
    needs,
)
from jaxagents.tree import Call, Episode, Reply

_TOOL_RESULT_TOKENS = 64


def gae(values: np.ndarray, reward: float, gamma: float, lam: float) -> np.ndarray:
    """Advantages of steps whose only reward follows the last (Schulman et al. 2016).

    `A_t = d_t + gamma * lam * A_{t+1}`, where `d_t = gamma * V_{t+1} - V_t`.
    """
    advantages = np.append(gamma * values[1:], reward) - values
    for step in reversed(range(len(values) - 1)):
        advantages[step] += gamma * lam * advantages[step + 1]
    return advantages


@needs("critic")
def critic(batch: Batch, *, gamma: float = 1.0, lam: float = 1.0) -> dict[Call, Credit]:
    """MAPPO: GAE over a call's tokens. The last one earns the outcome and its local rewards."""
    rewards = {
        call: fmean(e.reward.outcome + local_total(e, [call]) for e in episodes)
        for tree in batch.trees
        for call, episodes in episodes_with(tree).items()
        if batch.wants(call) and decided(call)
    }
    credits = {}
    for call, values in batch.models.critic(list(rewards)).items():
        advantage, steps = np.zeros_like(values), decided(call)
        advantage[steps] = gae(values[steps], rewards[call], gamma, lam)
        fit = Fit(call, values + advantage, values)
        credits[call] = Credit(advantage, reward=rewards[call], fits=[fit])
    return credits


@needs("critic")
def central(batch: Batch, *, gamma: float = 1.0, lam: float = 0.95) -> dict[Call, Credit]:
    """GAE over rounds, from a critic that reads all that every role has said and been told."""
    states = {
        episode: list(_global_states(episode, batch.models))
        for tree in batch.trees
        for episode in tree.scored
        if episode.calls
    }
    scores = batch.models.critic([state for some in states.values() for state in some])
    shares = []
    for episode, readings in states.items():
        values = np.array([scores[reading][0] for reading in readings])
        advantages = gae(values, episode.reward.outcome, gamma, lam)
        # Each call carries them all, as a round of frozen roles enters the others' advantages.
        fits = list(map(Fit, readings, values + advantages, values))
        for calls, advantage in zip(rounds(episode), advantages, strict=True):
            shares += [(call, episode, advantage, fits) for call in calls]
    return _averaged(shares)


@needs("critic")
def factorised(batch: Batch) -> dict[Call, Credit]:
    """`Q(o, a) - V(o)`, where a round's Qs sum to the outcome (VDN, Sunehag et al. 2017).

    Moving each Q by the error of the sum is the gradient of that error's square. V follows Q.
    """
    calls = [call for tree in batch.trees for call in episodes_with(tree)]
    before = {call: _reading(call.prompt, batch.models) for call in calls}
    after = {call: _reading(call.prompt + call.reply.ids, batch.models) for call in calls}
    scores = batch.models.critic([*before.values(), *after.values()])
    v, q = ({call: scores[readings[call]][0] for call in calls} for readings in (before, after))
    shares = []
    for episode in (episode for tree in batch.trees for episode in tree.scored):
        for together in rounds(episode):
            error = episode.reward.outcome - sum(q[call] for call in together)
            for call in together:
                fits = [Fit(after[call], q[call] + error, q[call])]
                fits.append(Fit(before[call], q[call], v[call]))
                shares.append((call, episode, q[call] - v[call], fits))
    return _averaged(shares)


def rounds(episode: Episode) -> list[list[Call]]:
    """Calls by the length of the longest chain that they depend on."""
    depth: dict[Call, int] = {}
    for call in episode.calls:
        depth[call] = max((depth[parent] + 1 for parent in call.parents), default=0)
    count = max(depth.values(), default=-1) + 1
    return [[call for call in depth if depth[call] == number] for number in range(count)]


def _global_states(episode: Episode, models: Models) -> Iterator[Call]:
    """Before each round: the opening prompt, then every reply and tool result so far."""
    ids, tools = episode.calls[0].prompt, list(episode.tools)
    for calls in rounds(episode):
        while tools and tools[0].place < calls[0].place:
            use = tools.pop(0)
            ids += tuple(models.encode(f"\n{use.error or use.result}")[:_TOOL_RESULT_TOKENS])
        yield _reading(ids, models)
        for call in calls:
            ids += (*models.encode(f"\n{call.role}: "), *call.reply.ids)


def _reading(ids: tuple[int, ...], models: Models) -> Call:
    """Asks for one value, after `ids`. Too long a history loses its middle."""
    if len(ids) >= (limit := models.max_length):
        ids = ids[: limit // 2 - 1] + ids[-(limit // 2) :]
    return Call("critic", Reply("", ids=(0,)), prompt=ids)


def _averaged(shares: Sequence[tuple[Call, Episode, float, list[Fit]]]) -> dict[Call, Credit]:
    """A call that several episodes share gets the mean of their advantages."""
    of_call: dict[Call, list[tuple]] = {}
    for call, *share in shares:
        of_call.setdefault(call, []).append(tuple(share))
    return {
        call: Credit(
            fmean(advantage for _, advantage, _ in own),
            reward=fmean(episode.reward.outcome for episode, _, _ in own),
            fits=[fit for _, _, fits in own for fit in fits],
        )
        for call, own in of_call.items()
    }
