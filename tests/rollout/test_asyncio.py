"""Ordinary asyncio in a team."""

import asyncio
import time

import pytest

from jaxagents import Fork, Task, UserError
from tests.scripted import Scripted, roll


def test_deadlines_that_hold_and_helper_tasks_change_nothing(chat):
    async def plain(team, task):
        return [(await team.ask(role, "x")).text for role in "abcd"]

    async def wrapped(team, task):
        async def helper():
            await asyncio.sleep(0.01)
            return [await team.ask(role, "x") for role in "cd"]

        replies = [await asyncio.wait_for(team.ask("a", "x"), 60)]
        async with asyncio.timeout(60):
            replies.append(await team.ask("b", "x"))
        return [reply.text for reply in replies + await asyncio.create_task(helper())]

    trees = [roll(chat, team, Fork(3, "b"))[0][0] for team in (plain, wrapped)]
    assert [e.result for e in trees[0].episodes] == [e.result for e in trees[1].episodes]
    assert len(trees[1].calls) == 10


@pytest.mark.parametrize("overlap", [False, True])
def test_a_deadline_that_fires_excludes_its_episode_alone(chat, monkeypatch, overlap):
    async def team(team, task):
        calls = team.gather(team.ask("a", "x"), team.ask("b", "x"))
        try:
            await asyncio.wait_for(calls, 60 if task.question == "patient" else 0.05)
        except TimeoutError:
            if task.question == "raises":
                raise
        return await team.ask("c", "x") if task.question != "returns" else "fallback"

    advance = Scripted.advance
    monkeypatch.setattr(Scripted, "advance", lambda self: time.sleep(0.2) or advance(self))
    tasks = list(map(Task, ("raises", "goes on", "returns", "patient")))
    trees, _ = roll(chat, team, Fork(2), tasks=tasks, overlap=overlap)
    assert [{e.status for e in tree.episodes} for tree in trees] == [{"excluded"}] * 3 + [{"done"}]


def test_a_call_that_outlives_its_team_is_a_race(chat):
    async def team(team, task):
        left = asyncio.create_task(team.ask("a", "x"))
        await asyncio.sleep(0)
        return left.done()

    with pytest.raises(UserError, match="outlived the team"):
        roll(chat, team)
