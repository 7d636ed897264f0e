import random
import sqlite3

import pytest

from jaxagents.rollout.branching import Fork
from jaxagents.types.errors import ActionError, UserError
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
