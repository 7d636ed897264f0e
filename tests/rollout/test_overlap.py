import threading

import pytest

from jaxagents import Fork, Task
from jaxagents.rollout.tools import tool
from tests.scripted import roll


@pytest.mark.parametrize(("overlap", "scored"), [(True, 64), (False, 0)])
def test_sampling_goes_on_while_tools_wait(chat, overlap, scored):
    """Episodes reach the tool after one to four calls, and it returns once all 64 are in it."""
    everyone = threading.Barrier(64, timeout=60 if overlap else 0.5)

    async def team(team, task):
        for _ in range(int(task.question)):
            await team.ask("role", "q")
        await team.use(everyone.wait)
        return await team.ask("role", "after")

    trees, _ = roll(chat, team, tasks=[Task(str(1 + n % 4)) for n in range(64)], overlap=overlap)
    assert sum(tree.episodes[0].status == "done" for tree in trees) == scored


def test_overlap_gives_the_same_trees(chat):
    @tool(timeout=30)
    def shout(text):
        return text + "!"

    async def team(team, task):
        async def child(name):
            return await team.ask(name, await team.use(shout, (await team.ask(name, "q")).text))

        return await team.ask("last", await team.gather(child("a"), child("b")))

    def rolled_out(overlap):
        (tree,), _ = roll(chat, team, Fork(3, "a", 1), Fork(2, "last"), overlap=overlap)
        return [[(c.prompt, c.reply.ids) for c in episode.calls] for episode in tree.episodes]

    assert rolled_out(True) == rolled_out(False)
    assert len(rolled_out(True)) == 6
