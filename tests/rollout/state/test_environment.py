import random
import sqlite3
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from jaxagents import ActionError, Fork, Plan, Task, UserError
from jaxagents.assembly.method import Method
from jaxagents.config.recipes import build_config
from jaxagents.config.roles import Role, WeightsName
from tests.scripted import roll


class Ledger:
    def __init__(self, log):
        self.entries, self.log = [], log
        log.append("open")

    def write(self, entry):
        self.log.append("write")
        self.entries.append(entry)
        if len(self.entries) == 1:
            raise ActionError("the first entry is kept, but frowned upon")
        return list(self.entries)

    def close(self):
        self.log.append("close")


class RestorableLedger(Ledger):
    def snapshot(self):
        return self.entries

    def restore(self, entries):
        self.entries = entries


@pytest.mark.parametrize(("kind", "writes"), [(Ledger, 3 * 5), (RestorableLedger, 2 + 3 * 3)])
def test_a_fork_at_turn_3_rebuilds_the_environment(chat, kind, writes):
    log = []

    async def play(team, task):
        ledger, seen = team.env(kind, log), []
        for _ in range(5):
            move = await team.ask("player", "Seen: ", seen)
            try:
                seen = await ledger.write(move.text)
            except ActionError as error:
                seen = [str(error)]
        return seen

    (tree,), sampler = roll(chat, play, Fork(3, "player", turn=2))
    for episode in tree.episodes:
        assert episode.result == [call.reply.text for call in episode.calls]
    assert [len({e.result[turn] for e in tree.episodes}) for turn in range(5)] == [1, 1, 3, 3, 3]
    assert sampler.sampled == 2 + 3 * 3
    assert (log.count("open"), log.count("write"), log.count("close")) == (3, writes, 3)


def test_an_environment_is_closed_when_its_episode_fails(chat):
    log = []

    async def play(team, task):
        await team.env(Ledger, log).write("x")

    (tree,), _ = roll(chat, play)
    assert (tree.episodes[0].status, log[-1]) == ("failed", "close")


def test_parallel_children_cannot_share_an_environment(chat):
    async def play(team, task):
        ledger = team.env(Ledger, [])
        await team.gather(ledger.write("x"), ledger.write("y"))

    with pytest.raises(UserError, match="share an environment"):
        roll(chat, play)


def test_an_environment_that_does_not_repeat_itself_is_refused(chat):
    async def play(team, task):
        dice = team.env(random.Random)
        await team.ask("player", await dice.random())
        await dice.random()

    with pytest.raises(UserError, match=r"Random\.random gave another result"):
        roll(chat, play, Fork(2))


def test_an_environment_stays_on_one_thread(chat):
    class Database:
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")

        def ask(self):
            return self.connection.execute("select 7").fetchone()[0]

    async def play(team, task):
        database = team.env(Database)
        return [await database.ask() for _ in await team.ask("player", "x", n=5)]

    assert [e.result for e in roll(chat, play, Fork(8))[0][0].episodes] == [[7] * 5] * 8


class Clock:
    """No step repeats, so a branch can catch up only from a snapshot."""

    def __init__(self, log):
        self.ticks, self.log = [], log
        log.append("open")

    def tick(self, word=""):
        self.log.append("tick")
        self.ticks.append((word, time.monotonic_ns()))
        return list(self.ticks)

    def close(self):
        self.log.append("close")


class RestorableClock(Clock):
    def snapshot(self):
        self.log.append("snapshot")
        return SimpleNamespace(ticks=list(self.ticks), close=lambda: self.log.append("free"))

    def restore(self, snapshot):
        self.ticks = list(snapshot.ticks)


def ticking(kind, log, turns=4):
    async def play(team, task):
        clock, ticks = team.env(kind, log), []
        for _ in range(turns):
            ticks = await clock.tick((await team.ask("player", str(len(ticks)))).text)
        return ticks

    return play


@pytest.mark.parametrize(
    ("plan", "snapshots", "ticks"),
    [
        (Plan((Fork(3),)), 0, 12),
        (Plan((Fork(1, "player", 2),)), 0, 4),
        (Plan((Fork(3, "player", 2),)), 1, 2 + 3 * 2),
        (Plan((Fork(2, "player", 1), Fork(2, "player", 3))), 1 + 2, 1 + 2 * 2 + 4),
        (Plan(best_of=2), 2 * 3, 2 * (4 + 3 + 2 + 1)),
        (Plan(independent=3), 0, 12),
    ],
)
def test_a_snapshot_is_taken_only_at_a_fork_and_is_freed(chat, plan, snapshots, ticks):
    log = []
    (tree,), _ = roll(chat, ticking(RestorableClock, log), plans=[plan])
    for episode in tree.episodes:
        assert [word for word, _ in episode.result] == [call.reply.text for call in episode.calls]
    counts = Counter(log)
    assert (counts["snapshot"], counts["free"], counts["tick"]) == (snapshots, snapshots, ticks)
    assert counts["open"] == counts["close"]


def test_a_snapshot_is_freed_when_its_own_tree_ends(chat):
    log = []

    async def play(team, task):
        await ticking(RestorableClock, log if task.question == "short" else [], 3)(team, task)
        for _ in range(5 if task.question == "long" else 0):
            await team.ask("player", "more")
            await team.use(time.sleep, 0.01)
        return "free" in log

    trees, _ = roll(chat, play, Fork(2, "player", 1), tasks=[Task("short"), Task("long")])
    assert [[e.result for e in tree.episodes] for tree in trees] == [[False] * 2, [True] * 2]


def test_independent_episodes_suit_what_can_be_neither_seeded_nor_copied(chat):
    async def play(team, task):
        clock = team.env(Clock, [])
        await team.ask("user", str(await team.use(time.monotonic_ns)))
        await team.ask("player", str(await clock.tick()))
        return await clock.tick()

    roles = {"user": Role(weights=WeightsName("frozen"))}
    with pytest.raises(UserError, match=r"Clock\.tick.*branching\.rule=independent"):
        roll(chat, play, Fork(3), roles=roles)
    method = Method(build_config({"branching": {"rule": "independent", "group": 3}}))
    (plan,) = (rollout.plan for rollout in method.rollouts(1, [Task("q")]))
    scores = iter([0.0, 1.0, 2.0])
    (tree,), _ = roll(chat, play, plans=[plan], roles=roles, reward=lambda *_: next(scores))
    assert len({call.reply.text for call in tree.calls}) == 6
    credits = method.credit(method.batch(1, [tree])).values()
    assert sorted(credit.advantage for credit in credits) == pytest.approx([-1, 0, 1], abs=1e-5)


def test_a_branch_that_takes_no_step_leaves_the_object_to_the_others(chat):
    log = []

    async def play(team, task):
        clock = team.env(RestorableClock, log)
        await clock.tick("first")
        goes_on = await team.ask("player", "Go on?", choices=["no", "yes"])
        if goes_on.text == "yes":
            await team.ask("player", "Later.")
            return len(await clock.tick())
        return None

    (tree,), _ = roll(chat, play, Fork(8))
    assert {episode.result for episode in tree.episodes} == {None, 2}
    assert log.count("open") == log.count("close")
