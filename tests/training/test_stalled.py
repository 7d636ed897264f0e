"""A run that has stopped learning says so, and `serve` drops work that nobody waits for."""

import asyncio
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

import jaxagents as ja
from jaxagents.assembly.method import Method
from jaxagents.config.recipes import build_config
from jaxagents.config.roles import Role
from jaxagents.inference.serving import Service
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.gateway.dialects.chat import read_request
from jaxagents.rollout.gateway.server import Caller
from jaxagents.types.engine import Request
from jaxagents.types.tree import Episode, Reward
from tests.digits import DIGITS, digits_config, guess, numbers
from tests.sampling.test_sampler import complete, make_sampler
from tests.scripted import tree_of_outcomes


@pytest.mark.parametrize(
    ("others", "steps", "cause"), [(False, 3, "no model call"), (True, 10, "no trained role for")]
)
def test_an_agent_that_answers_from_its_own_cache_stops_the_run(others, steps, cause):
    cache, taken = {}, []

    async def team(team, task):
        if others:
            await team.ask("user", task.question, choices=DIGITS)
        if not taken:
            cache[task.id] = await guess(team, task)
        return cache[task.id]

    roles = {"roles.user.weights": "frozen"} if others else {}
    trainer = ja.Trainer.from_recipe(digits_config(team=team, steps=50, **roles))
    with pytest.raises(ja.UserError, match=f"{cause}.*caches replies"):
        for _ in range(20):
            taken.append(trainer.take_step())
    assert len(taken) == steps


def test_an_episode_with_no_call_is_in_no_baseline():
    tree = tree_of_outcomes([1, 1])
    tree.episodes.append(Episode(status="failed", reward=Reward(0)))
    method = Method(build_config(digits_config()))
    assert [one.advantage for one in method.credit(method.batch(1, [tree])).values()] == [0, 0]
    assert tree.episodes[-1].status == "failed"  # The step's metrics still count it.


def test_tasks_that_are_given_by_hand_are_not_held_out():
    trainer = ja.Trainer.from_recipe(digits_config())
    trainer.take_step(numbers(200, 204))
    assert trainer.evaluate()[0]["left_out"] == 4


def test_a_cancelled_request_is_dropped_and_gives_back_its_pages(checkpoint):
    sampler = make_sampler(checkpoint, path="paged", pool_tokens=160)
    live, waiting = (Request((n,) * 20, 130, ignore_eos=True) for n in (1, 2))
    for request in (live, waiting):
        sampler.submit(request)
    assert sampler.advance() == []
    for request in (live, waiting):
        sampler.cancel(request)
    (done,) = complete(sampler, [replace(live, seed=1)])
    assert len(done.ids) == 130
    assert sampler.counts["decoded"] <= 130 + 2 * 4


def test_serve_cancels_the_work_of_callers_who_have_left(chat, checkpoint):
    begun, used, stopped = [], [], []

    async def slow_tool():
        begun.append(1)
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            stopped.append(1)
            raise

    async def team(team, task):
        if task.question == "tool":
            await team.use(slow_tool)
        begun.append(1)
        await team.ask("writer", task.question, max_tokens=2 if task.question == "stay" else None)
        return await team.use(used.append, task.question)

    role = Role(max_prompt_tokens=40, max_tokens=120, ignore_eos=True)
    config = RolloutConfig(team, None, {"": chat}, default_role=role)
    sampler = make_sampler(checkpoint)
    loaded = {"config": build_config({}), "engine": sampler, "folder": None}
    service = Service(SimpleNamespace(rollout_config=lambda **_: config, **loaded))

    def ask(question):
        body = {"model": "team", "messages": [{"role": "user", "content": question}]}
        return asyncio.ensure_future(service.answer(read_request(body), Caller()))

    async def callers():
        leaving = [ask(question) for question in ["tool", "leave"] * 90]
        deadline = time.monotonic() + 60
        while len(begun) < 180 and time.monotonic() < deadline:
            await asyncio.sleep(0.001)
        for caller in leaving:
            caller.cancel()
        return await ask("stay")

    try:
        asyncio.run(callers())
    finally:
        service.job.cancel()
    assert ("stay" in used, len(stopped)) == (True, 90)
    assert len(used) < 20
    assert sampler.counts["decoded"] < 20 * 120
