"""Worked values of GiGPO, AT-GRPO and Dr. MAS, and of games."""

from collections import Counter

import pytest

from jaxagents import Plan, Reward, Task
from jaxagents.config.roles import Role
from jaxagents.credit.assignment import RULES
from jaxagents.credit.rules import Batch
from jaxagents.credit.turns import at_grpo, dr_mas, gigpo
from jaxagents.types.tree import Episode, Tree
from tests.scripted import call, roll


def episode(outcome, *turns, **reward):
    """Each turn is a role and a state."""
    calls = []
    for role, state in turns:
        calls.append(call(role, *calls[-1:], prompt=[state]))
    return Episode(None, calls, [], Reward(outcome, **reward))


def advantages(rule, episodes, estimator="zscore", **options):
    credits = rule(Batch([Tree(Task("q"), episodes)], estimator=estimator), **options)
    return [credits[one].advantage for each in episodes for one in each.calls]


def test_gigpo_adds_the_advantage_among_steps_from_one_state():
    episodes = [
        episode(1, ("a", 1), ("a", 2)),
        episode(0, ("a", 1), ("a", 3)),
        episode(1, ("a", 1), ("a", 3), ("a", 2)),
    ]
    # Episodes: 1/3, -2/3, 1/3. Returns from state 1: 0.5, 0, 0.25; from 2: 1, 1; from 3: 0, 0.5.
    expected = [1 / 3 + 0.5, 1 / 3, -2 / 3 - 0.5, -2 / 3 - 0.5, 1 / 3, 1 / 3 + 0.5, 1 / 3]
    assert advantages(gigpo, episodes, "mean", gamma=0.5, weight=2) == pytest.approx(expected)


def test_dr_mas_normalises_each_role_by_its_own_calls():
    episodes = [
        episode(1, ("a", 1), ("b", 1)),
        episode(0, ("a", 1), ("b", 1), ("b", 1), ("b", 1)),
        episode(0, ("a", 1)),
    ]
    # a has 1, 0, 0, with a deviation of 0.577. b has 1, 0, 0, 0, with 0.5.
    expected = [1.1547, 1.5, -0.5774, -0.5, -0.5, -0.5, -0.5774]
    assert advantages(dr_mas, episodes) == pytest.approx(expected, abs=1e-4)


def test_at_grpo_compares_by_role_and_turn():
    first, second = (episode(won, ("a", 1), ("b", 2), ("a", 3)) for won in (1, 0))
    second.reward = Reward(0, local={second.calls[2]: {"own": 3}})
    expected = [1, 1, -0.5, -1, -1, 0.5]
    assert advantages(at_grpo, [first, second], "mean", alpha=2) == pytest.approx(expected)


def test_each_turn_has_its_candidates_and_follows_the_best_of_the_last(chat):
    async def team(team, task):
        said = []
        for role in "aba":
            said.append(await team.ask(role, "q", *said))
        return said

    def reward(episode, task):
        return Reward(0, local={one: {"size": int(one.reply.text)} for one in episode.calls})

    (tree,), _ = roll(chat, team, plans=[Plan(train_forks_only=True, best_of=3)], reward=reward)
    credits = at_grpo(Batch([tree], estimator="mean"))
    assert list(Counter(credit.group for credit in credits.values()).values()) == [3, 3, 3]
    best = ()
    for turn in ((0, "a", 0), (0, "b", 0), (0, "a", 1)):
        rivals = {one: int(one.reply.text) for one in credits if credits[one].group == turn}
        assert {one.parents for one in rivals} == {best}
        mean = sum(rivals.values()) / 3
        assert [credits[one].advantage for one in rivals] == pytest.approx(
            [size - mean for size in rivals.values()]
        )
        best = (max(rivals, key=rivals.get),)


@pytest.mark.parametrize("rule", ["outcome", "backward", "joint", "dr_mas", "at_grpo"])
def test_each_side_of_a_game_earns_its_own_outcome_against_its_own_baseline(rule):
    games = [
        episode(None, ("x", 1), ("o", 2), outcomes={"x": won, "o": 10 - won}) for won in (1, 1, -2)
    ]
    assert advantages(RULES[rule], games, "mean") == pytest.approx([1, -1, 1, -1, -2, 2])


def test_the_length_penalty_grows_over_the_buffer(chat):
    async def team(team, task):
        return [await team.ask("a", str(length)) for length in (53, 59, 63)]

    def script(prompt, rng):
        return "x" * next(n for n in (53, 59, 63) if str(n) in prompt)

    (tree,), _ = roll(
        chat, team, script=script, overlong=(8, 2.0), default_role=Role(max_tokens=64)
    )
    (one,) = tree.episodes
    penalties = {len(c.reply.ids): one.reward.local_to(c)["overlong"] for c in one.calls}
    assert penalties == {54: 0, 60: -1, 64: -2}
