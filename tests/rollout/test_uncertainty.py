"""The branching rule `entropy`. A scripted reply's entropy is the number that ends its prompt."""

import re
from collections import Counter

import pytest

from jaxagents import Plan, Task, UserError
from jaxagents.assembly.method import Method
from jaxagents.config.recipes import build_config
from jaxagents.config.roles import FROZEN, Role, WeightsName
from jaxagents.credit.backward import backward
from jaxagents.credit.groups import outcome
from jaxagents.credit.rules import Batch
from jaxagents.rollout.uncertainty import uncertainty
from tests.rollout.gateway.test_gateway import agent, say
from tests.rollout.state.test_environment import RestorableClock
from tests.scripted import Scripted, call, roll


@pytest.fixture(autouse=True)
def entropies_from_prompts(monkeypatch):
    complete = Scripted.complete

    def with_entropies(self, request):
        completion = complete(self, request)
        doubt = re.search(r"doubt (\d)", self.vocabulary.decode(request.prompt))
        completion.entropies = [float(doubt[1])] * len(completion.ids)
        return completion

    monkeypatch.setattr(Scripted, "complete", with_entropies)


def chain(*doubts):
    async def team(team, task):
        return [(await team.ask("player", f"doubt {doubt}")).text for doubt in doubts]

    return team


def replies_at_each_turn(tree):
    return [len(set(texts)) for texts in zip(*(e.result for e in tree.episodes), strict=True)]


@pytest.mark.parametrize(
    ("doubts", "widths", "replies"),
    [
        ((1, 2, 9, 1), (4,), [1, 1, 4, 4]),
        ((1, 5, 1, 9), (4, 2), [1, 2, 2, 5]),
        ((5, 5, 5), (3,), [3, 3, 3]),
        ((0, 3, 0), (2, 2), [1, 2, 2]),
        ((0, 0), (4,), [1, 1]),
    ],
)
def test_it_forks_where_the_policy_was_least_sure(chat, doubts, widths, replies):
    (tree,), engine = roll(chat, chain(*doubts), plans=[Plan(least_sure=widths)])
    assert replies_at_each_turn(tree) == replies
    assert engine.sampled == len(tree.calls) == sum(replies)
    (unforked,), _ = roll(chat, chain(*doubts))
    assert tree.episodes[0].result == unforked.episodes[0].result


def test_a_frozen_role_is_not_forked(chat):
    async def team(team, task):
        return [(await team.ask(*ask)).text for ask in (("clerk", "doubt 9"), ("boss", "doubt 1"))]

    roles = {"clerk": Role(weights=WeightsName(FROZEN))}
    (tree,), _ = roll(chat, team, plans=[Plan(least_sure=(3,))], roles=roles)
    assert replies_at_each_turn(tree) == [1, 3]


def test_forced_tokens_and_length_do_not_count():
    forced = call(ids=(1, 2, 3), entropies=(0.0, 0.6, 0.0), allowed=((1,), (2, 5), (3,)))
    assert uncertainty(forced) == 0.6
    assert uncertainty(call(ids=(1, 2, 3), entropies=(0.1, 0.2, 0.6))) == pytest.approx(0.3)


def test_the_first_episodes_call_is_compared_with_its_siblings(chat):
    async def team(team, task):
        await team.ask("a", "doubt 1")
        choice = await team.ask("b", "doubt 9")
        await team.ask("c", "doubt 1")
        return int(choice.text)

    plans = [Plan(least_sure=(3,))]
    (tree,), _ = roll(chat, team, plans=plans, reward=lambda episode, task: episode.result)
    assert [[c.branch for c in e.calls] for e in tree.episodes] == [
        [(), ((0, n),), ((0, n),)] for n in range(3)
    ]
    batch = Batch([tree], estimator="mean")
    mean = sum(e.result for e in tree.episodes) / 3
    for credits in (backward(batch), outcome(batch)):
        for episode in tree.episodes:
            advantages = [credits[call].advantage for call in episode.calls]
            assert advantages == pytest.approx([0, episode.result - mean, episode.result - mean])


def test_one_of_several_parallel_calls_forks_alone_also_behind_the_gateway(chat):
    async def ask_three(team, task):
        replies = await team.gather(*(team.ask("worker", f"doubt {n}") for n in (1, 9, 2)))
        return [*(reply.text for reply in replies), (await team.ask("boss", "doubt 1")).text]

    async def in_turn(client, task):
        first = await say(client, "a", "doubt 1")
        second = await say(client, "b", f"doubt 9 {first}")
        return [first, second, await say(client, "c", f"doubt 1 {second}")]

    for team, replies in ((ask_three, [1, 3, 1, 3]), (agent(in_turn), [1, 3, 3])):
        (tree,), _ = roll(chat, team, plans=[Plan(least_sure=(3,))])
        assert replies_at_each_turn(tree) == replies


@pytest.mark.parametrize(
    ("doubts", "snapshots", "ticks"),
    [((1, 3, 2, 9, 1, 1), 2, 6 + 2 * 3), ((9, 1, 1), 0, 3 * 3), ((1, 1, 9), 1, 3 + 2)],
)
def test_only_a_call_that_may_yet_be_chosen_gets_a_snapshot(chat, doubts, snapshots, ticks):
    log = []

    async def play(team, task):
        clock = team.env(RestorableClock, log)
        for doubt in doubts:
            seen = await clock.tick((await team.ask("player", f"doubt {doubt}")).text)
        return seen

    (tree,), _ = roll(chat, play, plans=[Plan(least_sure=(3,))])
    for episode in tree.episodes:
        assert [word for word, _ in episode.result] == [call.reply.text for call in episode.calls]
    counts = Counter(log)
    assert (counts["snapshot"], counts["free"], counts["tick"]) == (snapshots, snapshots, ticks)
    assert counts["open"] == counts["close"]


def test_the_rule_takes_its_number_of_forks_from_its_options():
    def plans(**options):
        config = build_config({"branching": {"rule": "entropy", "group": 3, "options": options}})
        return [rollout.plan for rollout in Method(config).rollouts(1, [Task("q")])]

    assert plans() == [Plan(least_sure=(3, 3))]
    assert plans(forks=1) == [Plan(least_sure=(3,))]
    with pytest.raises(UserError, match="forks must be"):
        plans(forks=0)
