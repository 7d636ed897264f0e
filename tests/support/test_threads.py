import asyncio
import threading
import time

import pytest

from jaxagents.rollout.outages import MissedDeadline
from jaxagents.rollout.tools import run_tool
from jaxagents.support import threads
from jaxagents.types.tree import Task
from tests.scripted import roll


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(threads, "SHARED_THREADS", 2)
    monkeypatch.setattr(threads, "RESERVED_THREADS", 1)


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


def test_a_thousand_blocking_tools_and_rewards_share_few_threads(chat):
    used = set()

    async def team_function(team, task):
        await team.use(lambda: used.add(threading.current_thread()) or time.sleep(0.01))

    def reward(episode, task):
        return used.add(threading.current_thread()) or 1

    trees, _ = roll(chat, team_function, tasks=[Task("q")] * 1000, reward=reward)
    assert all(tree.episodes[0].status == "done" for tree in trees)
    assert 64 <= len(used) < 200


def test_the_wait_for_a_thread_is_no_part_of_a_deadline(two_threads, release):
    def work(slow):
        return release.wait() if slow else "done"

    async def main():
        slow = [asyncio.create_task(run_tool(work, (True,), {}, 60)) for _ in range(2)]
        late = asyncio.create_task(run_tool(work, (False,), {}, 0.5))
        await asyncio.sleep(0.6)
        assert not late.done()
        release.set()
        return await asyncio.gather(late, *slow)

    assert asyncio.run(main()) == ["done", True, True]


def test_a_tool_that_holds_every_thread_starves_no_other(two_threads, release):
    async def main():
        hung = [asyncio.create_task(run_tool(lambda: release.wait(), (), {}, 60)) for _ in range(9)]
        others = asyncio.gather(*(run_tool(str, (n,), {}, 60) for n in range(3)))
        assert await asyncio.wait_for(others, 30) == ["0", "1", "2"]
        assert not any(task.done() for task in hung)

    asyncio.run(main())


def test_a_call_past_its_deadline_or_cancelled_gives_its_place_up(two_threads, release):
    def work(hangs):
        return release.wait() if hangs else "done"

    async def main():
        hung = [asyncio.create_task(run_tool(work, (True,), {}, 0.05)) for _ in range(5)]
        await asyncio.sleep(0)
        hung.pop().cancel()
        assert await asyncio.wait_for(run_tool(work, (False,), {}, 30), 30) == "done"
        return await asyncio.gather(*hung, return_exceptions=True)

    assert list(map(type, asyncio.run(main()))) == [MissedDeadline] * 4
