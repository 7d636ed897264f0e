import asyncio
import json
import sys
import threading
from http.client import IncompleteRead
from urllib.error import HTTPError

import httpx
import jax.numpy as jnp
import pytest

from jaxagents.assembly.episode_checks import refuse_outages
from jaxagents.config.roles import Role
from jaxagents.rollout.branching import Fork
from jaxagents.rollout.tools import tool
from jaxagents.training.metrics import rollout_metrics
from jaxagents.types.errors import ActionError, Outage, UserError
from jaxagents.types.tree import Reward, Task
from tests.scripted import roll, tree_of_outcomes

EIGHT = [Task(str(number)) for number in range(8)]


def statuses(trees):
    return [episode.status for tree in trees for episode in tree.episodes]


def using(function):
    async def team_function(team, task):
        await team.use(function, task.question)
        return await team.ask("role", task.question)

    return team_function


def fails_on_0(error):
    def function(question):
        if question == "0":
            raise error

    return function


def answered(status):
    return httpx.HTTPStatusError("no", request=None, response=httpx.Response(status))


@pytest.fixture
def hangs_on_0():
    release = threading.Event()
    yield lambda question: question == "0" and release.wait()
    release.set()


def test_a_tool_that_never_answers_costs_only_its_episode(chat, hangs_on_0):
    trees, _ = roll(chat, using(tool(timeout=0.4)(hangs_on_0)), tasks=EIGHT)
    assert statuses(trees) == ["excluded"] + ["done"] * 7
    assert "took over 0.4 s" in trees[0].episodes[0].error


def test_a_timeout_that_the_policy_caused_is_scored(chat, hangs_on_0):
    slow = tool(timeout=1, score_timeout=True)(hangs_on_0)
    trees, _ = roll(chat, using(slow), tasks=EIGHT[:2])
    assert statuses(trees) == ["failed", "done"]


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (OSError("down"), "excluded"),
        (Outage("busy"), "excluded"),
        (httpx.ReadTimeout("slow"), "excluded"),
        (answered(503), "excluded"),
        (answered(404), "failed"),
        (HTTPError("", 503, "", {}, None), "excluded"),
        (HTTPError("", 404, "", {}, None), "failed"),
        (IncompleteRead(b""), "excluded"),
        (ExceptionGroup("tasks", [ConnectionError()]), "excluded"),
        (ExceptionGroup("tasks", [KeyError()]), "failed"),
        (StopIteration(), "failed"),
        (KeyError("x"), "failed"),
        (ActionError("bad"), "failed"),
    ],
)
def test_an_outage_and_a_malformed_action_differ(chat, error, status):
    trees, _ = roll(chat, using(fails_on_0(error)), Fork(2), tasks=EIGHT[:2])
    assert statuses(trees) == [status, "done", "done"]


def test_an_outage_that_the_team_catches_still_excludes(chat):
    async def team_function(team, task):
        try:
            return await team.use(fails_on_0(OSError()), "0")
        except Exception:
            return "a guess"

    assert statuses(roll(chat, team_function)[0]) == ["excluded"]


def test_a_user_may_declare_an_error_an_outage(chat):
    declared = tool(outages=LookupError)(fails_on_0(KeyError()))
    assert statuses(roll(chat, using(declared), tasks=EIGHT[:2])[0]) == ["excluded", "done"]


@pytest.mark.parametrize("caught", [ValueError, json.JSONDecodeError, ActionError])
def test_a_team_catches_a_tools_error_as_itself_or_as_a_mistake(chat, caught):
    async def team_function(team, task):
        try:
            return await team.use(json.loads, "[1, ?")
        except caught as error:
            return error.pos

    ((episode,),) = (tree.episodes for tree in roll(chat, team_function)[0])
    assert (episode.status, episode.result, episode.reward.outcome) == ("done", 4, 1)


def test_a_caught_error_keeps_its_details(chat):
    async def team_function(team, task):
        try:
            return await team.use(compile, "\n1 +", "reply", "exec")
        except SyntaxError as error:
            return error.lineno, error.msg

    assert roll(chat, team_function)[0][0].episodes[0].result == (2, "invalid syntax")


def test_an_async_tool_that_exits_fails_only_its_episode(chat):
    async def parse(question):
        sys.exit(2)

    assert statuses(roll(chat, using(parse))[0]) == ["failed"]


def test_a_reward_may_be_async_fail_a_reply_or_meet_an_outage(chat):
    async def reward(episode, task):
        await asyncio.sleep(0.01)
        if error := {"1": ActionError(), "2": ConnectionError()}.get(task.question):
            raise error
        return jnp.float32(0.5)

    trees = [roll(chat, using(str), tasks=[task], reward=reward)[0][0] for task in EIGHT[:3]]
    assert statuses(trees) == ["done", "failed", "excluded"]
    assert json.dumps(trees[0].episodes[0].reward.outcome) == "0.5"


async def reward_through_a_tool(episode, task, team):
    return await team.use(int, episode.result.text)


@pytest.mark.parametrize(
    "reward",
    [lambda e, task: int(e.result.text), lambda e, task: float("nan"), reward_through_a_tool],
)
def test_any_other_error_in_a_reward_stops_the_run_and_shows_the_reply(chat, reward):
    with pytest.raises(UserError, match=r"the reply '\?'.*raise jaxagents.ActionError"):
        roll(chat, using(str), script=lambda prompt, rng: "?", reward=reward)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda episode, task: None, "number or a Reward, not None"),
        (lambda episode, task: Reward("1"), "must be numbers"),
        (lambda episode, task: Reward(0, {"score": 7}), "use the name 'score'"),
        (lambda episode, task: Reward(0, local={"role": -1}), "named values"),
        (
            lambda episode, task: Reward(0, local={episode.result: {"x": -1}}),
            "a Call, a role or a scope",
        ),
    ],
)
def test_a_malformed_reward_is_refused(chat, reward, message):
    with pytest.raises(UserError, match=message):
        roll(chat, using(str), reward=reward)


def test_a_semaphore_lasts_from_step_to_step(chat):
    gate = asyncio.Semaphore(1)

    async def reward(episode, task):
        async with gate:
            return await asyncio.sleep(0.001, 1.0)

    for _ in range(2):
        assert statuses(roll(chat, using(str), Fork(4), reward=reward)[0]) == ["done"] * 4


def test_a_cancellation_that_leaks_from_a_tool_is_an_outage(chat):
    async def leaky(question):
        raise asyncio.CancelledError

    assert statuses(roll(chat, using(leaky))[0]) == ["excluded"]


@pytest.mark.parametrize("choices", [[], ["x" * 200, "y"]])
def test_choices_that_cannot_be_offered_fail_their_episode(chat, choices):
    async def team_function(team, task):
        await team.ask("role", "x", choices=choices)

    assert statuses(roll(chat, team_function)[0]) == ["failed"]


def test_frequent_outages_stop_the_run_with_their_cause(chat):
    refuse_outages([tree_of_outcomes([1, None, 0])], 0.5)
    trees, _ = roll(
        chat, using(fails_on_0(OSError("disk gone"))), tasks=[EIGHT[0]] * 2 + EIGHT[1:2]
    )
    with pytest.raises(UserError, match=r"2 of 3 episodes.*OSError: disk gone"):
        refuse_outages(trees, 0.5)


def test_a_prompt_that_cannot_fit_fails_its_episode_alone_and_is_counted(chat):
    tasks, role = [Task("x" * 100), Task("x")], Role(max_prompt_tokens=50)
    trees, _ = roll(chat, using(str), tasks=tasks, default_role=role)
    metrics = rollout_metrics(trees, {})
    assert statuses(trees) == ["failed", "done"]
    assert (metrics["overflowed"], metrics["reward"]) == (1, 0.5)


def test_an_endless_loop_is_a_failure(chat):
    async def team_function(team, task):
        while True:
            await team.ask("role", "again")

    (tree,), sampler = roll(chat, team_function, max_calls=5)
    assert (statuses([tree]), sampler.sampled) == (["failed"], 5)


def test_blocking_tools_run_side_by_side(chat):
    everyone = threading.Barrier(64, timeout=30)
    trees, _ = roll(chat, using(lambda question: everyone.wait()), tasks=EIGHT * 8)
    assert statuses(trees) == ["done"] * 64
