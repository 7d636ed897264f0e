import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from jaxagents import ActionError, Fork, Task, UserError
from jaxagents.assembly.method import Method
from jaxagents.config.recipes import build_config
from jaxagents.config.roles import Role
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.runner import roll_out
from tests.scripted import Scripted, roll, tool_call

SERVER = [sys.executable, str(Path(__file__).with_name("notes_server.py"))]
ROOMY = Role(max_prompt_tokens=4000)


@pytest.fixture
def stdio():
    """The server's command. No test may leave one of its processes behind."""
    mark = f"mark{uuid.uuid4().hex}"
    yield [*SERVER, mark]
    left = [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())]
    assert [p for p in psutil.wait_procs(left, timeout=3)[1] if p.status() != "zombie"] == []


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture(scope="module")
def http():
    port = free_port()
    with subprocess.Popen([*SERVER, str(port)], stderr=subprocess.DEVNULL) as server:
        for _ in range(600):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/mcp"
        server.kill()


def noting(prompt, rng):
    return tool_call("clock") + tool_call("add", note=str(rng.randrange(10**9)))


def forked(chat, server, turn=2, **options):
    async def team(team, task):
        await team.agent("writer", "Go.", tools=await team.mcp(server, **options), turns=4)

    return roll(chat, team, Fork(3, "writer", turn), script=noting, default_role=ROOMY)[0][0]


@pytest.mark.parametrize(("transport", "options"), [("stdio", {}), ("http", {"state": "session"})])
def test_a_server_with_state_gives_each_branch_its_own_results(chat, transport, options, request):
    tree = forked(chat, request.getfixturevalue(transport), **options)
    for episode in tree.episodes:
        written = [call.reply.calls[1].arguments["note"] for call in episode.calls]
        assert episode.tools[-1].result.split() == written
    assert len(tree.calls) == 2 + 3 * 2


def test_a_shared_server_is_never_written_to_twice(chat, http):
    tree = forked(chat, http, state="none")
    notes = max((episode.tools[-1].result.split() for episode in tree.episodes), key=len)
    assert len(notes) == len(set(notes)) == 8
    with pytest.raises(UserError, match=r'state="session".*branching\.rule=independent'):
        forked(chat, http)

    async def team(team, task):
        await team.agent("writer", "Go.", tools=await team.mcp(http), turns=1)

    method = Method(build_config({"credit.rule": "counterfactual"}))
    config = RolloutConfig(team, lambda *_: 0, {"": chat}, default_role=ROOMY)
    with pytest.raises(UserError, match="would do that again"):
        roll_out(config, Scripted(chat.vocabulary, noting), method.rollouts(1, [Task("q")]))


def test_its_tools_go_to_ask_and_its_errors_are_the_models(chat, stdio):
    async def team(team, task):
        tools = await team.mcp({"command": stdio[0], "args": stdio[1:]})
        reply = await team.ask("writer", "Go.", tools=tools)
        for arguments, message in (({"note": ""}, "cannot be empty"), ({}, "note")):
            with pytest.raises(ActionError, match=message):
                await tools.call("add", **arguments)
        return await tools.call(reply.tool_calls[0])

    (tree,), engine = roll(
        chat, team, script=lambda *_: tool_call("add", note="milk"), default_role=ROOMY
    )
    assert tree.episodes[0].result == "milk"
    assert "Keeps a note" in chat.vocabulary.decode(engine.batches[0][0].prompt)


def test_a_server_that_dies_is_an_outage_and_leaves_no_process(chat, stdio):
    async def team(team, task):
        await team.agent("writer", "Go.", tools=await team.mcp(stdio))

    (tree,), _ = roll(chat, team, script=lambda *_: tool_call("die"), default_role=ROOMY)
    assert tree.episodes[0].status == "excluded"
    assert "out of luck" in tree.episodes[0].error


def test_a_server_that_is_down_or_silent_is_an_outage(chat, stdio):
    silent = [sys.executable, "-c", "import time; time.sleep(99)", stdio[-1]]
    for server in (f"http://127.0.0.1:{free_port()}/mcp", silent):

        async def team(team, task, server=server):
            await team.mcp(server)

        assert roll(chat, team, tool_timeout=0.5)[0][0].episodes[0].status == "excluded"


@pytest.mark.parametrize(
    ("server", "message"),
    [("no-such-program x", "was not found"), ({"url": "x", "header": {}}, "headers"), (3, "is a")],
)
def test_a_bad_server_is_refused(chat, server, message):
    with pytest.raises(UserError, match=message):
        forked(chat, server)
