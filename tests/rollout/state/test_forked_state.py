"""A fork neither repeats a tool's effect nor loses its state."""

import asyncio
import sqlite3
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import jaxagents as ja
from jaxagents.config.roles import Role
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.counterfactual import outcome_without
from jaxagents.rollout.runner import Rollout, roll_out
from tests.rollout.gateway.test_gateway import blocking_agent, client_of, say
from tests.scripted import Scripted, roll


class Cart:
    def __init__(self):
        self.items = []

    def add(self, item):
        self.items.append(item)
        return len(self.items)

    __call__ = add


class Folder:
    """Its state is on disk, so the object itself never changes."""

    def __init__(self):
        self.path = Path(tempfile.mkdtemp())

    def add(self, item):
        self.path.rmdir()


@dataclass
class Shell:
    folder: str = field(default_factory=tempfile.mkdtemp)

    def add(self, item):
        Path(self.folder).rmdir()


@dataclass(slots=True, frozen=True)
class Notes:
    items: list = field(default_factory=list)

    def add(self, item):
        self.items.append(item)


@dataclass(frozen=True)
class Reader:
    file: Path

    def name(self, item):
        return str(self.file)


def with_a_closure():
    items = []
    return lambda item: items.append(item)


def with_a_variable():
    count = 0

    def add(item):
        nonlocal count
        count += 1

    return add


def with_a_database():
    connection = sqlite3.connect(":memory:", check_same_thread=False)
    return lambda item: connection.execute("create table t (x)").rowcount


def with_an_array():
    board = np.zeros(9)
    return lambda item: board.put(0, 1)


STATEFUL = {
    "method": lambda: Cart().add,
    "callable": Cart,
    "built-in method": lambda: [].append,
    "partial": lambda: partial(Cart.add, Cart()),
    "on disk": lambda: Folder().add,
    "dataclass": lambda: Shell().add,
    "frozen, with slots": lambda: Notes().add,
    "closure": with_a_closure,
    "variable": with_a_variable,
    "database": with_a_database,
    "array": with_an_array,
}


def using_first(make_tool):
    async def team(team, task):
        result = await team.use(make_tool(), (await team.ask("first", "x")).text)
        await team.ask("second", "y")
        return result

    return team


@pytest.mark.parametrize("make_tool", STATEFUL.values(), ids=STATEFUL)
def test_a_served_tool_with_the_episodes_own_state_stops_the_run(chat, make_tool):
    (tree,), _ = roll(chat, using_first(make_tool), ja.Fork(2, "first"))  # Nothing is served.
    assert [episode.status for episode in tree.episodes] == ["done"] * 2
    with pytest.raises(ja.UserError, match=r"keeps state in a .*team\.env"):
        roll(chat, using_first(make_tool), ja.Fork(2, "second"))


def test_an_argument_that_is_changed_in_place_must_be_returned(chat):
    def add(items, gives_back):
        items.append(1)
        return items if gives_back else None

    async def team(team, task):
        items = await team.use(add, [], task.question == "returns")
        await team.ask("second", "y")
        return items

    (tree,), _ = roll(chat, team, ja.Fork(2), tasks=[ja.Task("returns")])
    assert [episode.result for episode in tree.episodes] == [[1], [1]]
    with pytest.raises(ja.UserError, match="keeps state in a list"):
        roll(chat, team, ja.Fork(2))


def test_shared_and_stateless_objects_are_served(chat):
    class Calculator:
        def length(self, text):
            return len(text)

    shared = Cart()

    def reading_a_local():
        known = {"a": [1]}
        return lambda text: len(known)

    tools = [lambda: Calculator().length, lambda: "-".join, reading_a_local, lambda: shared.add]
    tools.append(lambda: Reader(Path("a") / "b").name)
    for make_tool in [*tools, lambda: lambda text: shared.add(text)]:
        (tree,), _ = roll(chat, using_first(make_tool), ja.Fork(3, "second"))
        assert len({episode.result for episode in tree.episodes}) == 1
    assert len(shared.items) == 2


def test_a_counterfactual_replay_loses_no_state_either(chat):
    config = RolloutConfig(using_first(STATEFUL["method"]), lambda *_: 1.0, {"": chat})
    annotator = partial(outcome_without, replace="sample")
    rollout = Rollout(ja.Task("q"), (), annotators_of=lambda role: [annotator] * (role == "second"))
    with pytest.raises(ja.UserError, match="keeps state in a Cart"):
        roll_out(config, Scripted(chat.vocabulary), [rollout])


@pytest.mark.parametrize(("fork", "sends"), [("first", 1 + 3 * 3), ("second", 1 + 2 + 3)])
def test_behind_the_gateway_a_use_before_the_fork_runs_once(chat, fork, sends):
    sent = []

    def send(text):
        sent.append(text)
        return len(sent)

    async def team(team, task):
        async with client_of(team) as client:
            receipts = [await team.use(send, "opening")]
            await say(client, "first", "x")
            receipts += await asyncio.gather(team.use(send, "twice"), team.use(send, "twice"))
            await say(client, "second", "y")
            return [*receipts, await team.use(send, "closing")]

    (tree,), _ = roll(chat, team, ja.Fork(3, fork))
    assert len(sent) == len({n for episode in tree.episodes for n in episode.result}) == sends
    assert {use.result for use in tree.episodes[2].tools} == set(tree.episodes[2].result)


def test_behind_the_gateway_a_tool_with_state_is_refused_too(chat):
    async def team(team, task):
        async with client_of(team) as client:
            await team.use(Cart().add, "x")
            await say(client, "first", "x")

    with pytest.raises(ja.UserError, match=r"team\.env"):
        roll(chat, team, ja.Fork(2))


def test_a_tool_that_is_the_agent_runs_in_every_branch(chat):
    async def team(team, task):
        gateway = await team.gateway()
        return await team.use(lambda: blocking_agent(gateway.base_url, gateway.api_key))

    (tree,), _ = roll(chat, team, ja.Fork(3))
    assert [episode.result for episode in tree.episodes] == [call.reply.text for call in tree.calls]
    assert len(tree.calls) == 3


@pytest.mark.parametrize("gateway", [False, True])
def test_the_default_fork_is_at_the_first_trained_call(chat, gateway):
    async def team(team, task):
        roles = ("user", "user", "agent", "user", "agent")
        if not gateway:
            return [(await team.ask(role, "x")).text for role in roles]
        async with client_of(team) as client:
            return [await say(client, role, "x") for role in roles]

    (tree,), _ = roll(chat, team, ja.Fork(3), roles={"user": Role(weights="frozen")})
    turns = zip(*(episode.result for episode in tree.episodes), strict=True)
    assert [len(set(replies)) for replies in turns] == [1, 1, 3, 3, 3]
