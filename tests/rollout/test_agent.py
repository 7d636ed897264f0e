"""`team.agent`: its tools, its context and its sub-agents."""

import asyncio
import re
from typing import Literal

import pytest

import jaxagents as ja
from jaxagents import Fork, Reward, Task, UserError
from jaxagents.assembly.method import Method
from jaxagents.config.recipes import build_config
from jaxagents.config.roles import Role
from jaxagents.distributed.wire import from_outline, to_outline
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.runner import roll_out
from tests.scripted import Scripted, roll, tool_call

ROOMY = Role(max_prompt_tokens=4000, max_tokens=400)


def divide(a: int, b: int = 1, form: Literal["plain", "list"] = "plain"):
    """Divides a by b."""
    return a / b if form == "plain" else [a / b, None]


def run(chat, replies, role=ROOMY, roles=None, **options):
    """Returns the episode of an agent that gives these replies, and each prompt as text."""

    async def team(team, task):
        tools = options["tools"](team) if callable(options.get("tools")) else options.get("tools")
        return await team.agent("agent", task.question, **options | {"tools": tools or [divide]})

    script = replies if callable(replies) else lambda *_, left=iter(replies): next(left)  # noqa: B008
    (tree,), _ = roll(chat, team, script=script, default_role=role, roles=roles or {})
    (episode,) = tree.episodes
    return episode, [chat.vocabulary.decode(call.prompt) for call in episode.calls]


@pytest.mark.parametrize(
    ("reply", "result"),
    [
        (tool_call("divide", a="6", b=4), "1.5"),
        (tool_call("divide", a=6, form="list"), "[6.0, null]"),
        (tool_call("divide", a=1, b=0), "Error: divide raised ZeroDivisionError"),
        (tool_call("divide", a="six"), "Error: a: Input should be a valid integer"),
        (tool_call("multiply"), "Error: the tool call is malformed"),
        ("<tool_call>\n{", "Error: the tool call is malformed"),
    ],
)
def test_a_result_or_an_error_goes_back_to_the_model(chat, reply, result):
    episode, (first, second) = run(chat, [reply, "Done."])
    assert (episode.status, episode.result.text) == ("done", "Done.")
    assert '"enum": ["plain", "list"]' in first
    assert second.startswith(first)
    assert result in second.removeprefix(first)


def test_parallel_calls_run_together_but_keep_their_order_in_one_environment(chat):
    both = asyncio.Barrier(2)

    async def meet():
        """Waits for another call."""
        await asyncio.wait_for(both.wait(), 5)
        return "met"

    class Stack(list):
        def push(self, item: int):
            """Adds an item."""
            self.append(item)
            return list(self)

    calls = [tool_call("meet"), tool_call("push", item=1), tool_call("push", item=2)]
    reply = "".join([*calls, calls[0]])
    _, prompts = run(chat, [reply, "Done."], tools=lambda team: [meet, team.env(Stack).push])
    assert re.findall(r"tool\n([^\n<]*)", prompts[1]) == ["met", "[1]", "[1, 2]", "met"]


def test_when_turns_run_out_the_work_so_far_is_scored(chat):
    episode, prompts = run(chat, lambda *_: tool_call("divide", a=1), turns=3)
    assert (episode.status, episode.reward.outcome) == ("done", 1)
    assert len(prompts) == len(episode.tools) == 3


def page(number: int):
    """Reads a page."""
    return f"page{number}. " + "x" * (100 if number < 100 else 5000)


def reading(first=0):
    numbers = iter(range(first, 999))

    def script(prompt, rng):
        if "Your context is full" in prompt:
            return "notes:" + ",".join(dict.fromkeys(re.findall(r"page\d+", prompt)))
        return tool_call("page", number=next(numbers))

    return script


TIGHT = Role(max_prompt_tokens=1300, max_tokens=200)


def test_a_full_context_fails_or_drops_its_oldest_turns(chat):
    episode, _ = run(chat, reading(), TIGHT, tools=[page], turns=12)
    assert (episode.status, episode.error[:14]) == ("failed", "PromptOverflow")
    episode, prompts = run(chat, reading(), TIGHT, tools=[page], turns=12, context="drop")
    assert (episode.status, len(prompts)) == ("done", 12)
    seen = list(map(int, re.findall(r"page(\d+)", prompts[-1])))
    assert seen == list(range(seen[0], 11))
    assert seen[0] > 5


def test_a_summary_carries_every_turn_and_is_an_ordinary_call(chat):
    options = {"tools": [page], "turns": 12, "context": "summarise", "summariser": "scribe"}
    episode, prompts = run(chat, reading(), TIGHT, **options)
    assert set(re.findall(r"page\d+", prompts[-1])) == {f"page{n}" for n in range(11)}
    assert len(episode.calls_of("scribe")) > 1
    assert all(call.trained and not call.trimmed for call in episode.calls)
    for before, call in zip(episode.calls, episode.calls[1:], strict=False):
        assert (call.parents, call.scope) == ((before,), before.scope)


@pytest.mark.parametrize("context", ["drop", "summarise"])
def test_a_result_that_is_longer_than_the_context_is_cut(chat, context):
    episode, prompts = run(chat, reading(100), TIGHT, tools=[page], turns=4, context=context)
    assert (episode.status, "page102" in prompts[-1]) == ("done", True)


def test_a_reply_that_is_longer_than_the_room_for_it_is_dropped(chat):
    role = Role(max_prompt_tokens=1300, max_tokens=2000)
    replies = ["x" * 1200 + tool_call("page", number=1), "Done."]
    episode, prompts = run(chat, replies, role, tools=[page], context="drop")
    assert (episode.result.text, prompts[1]) == ("Done.", prompts[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": "summarize"}, "summarise"),
        ({"turns": 0}, "above zero"),
        ({"tools": [3]}, "not a int"),
        ({"tools": [divide, divide]}, "two that are named divide"),
    ],
)
def test_bad_options_are_refused(chat, options, message):
    with pytest.raises(UserError, match=message):
        run(chat, [], **options)


async def orchestra(team, task):
    worker = team.subagent("worker", tools=[divide], turns=2)
    return await team.agent("boss", "boss", task.question, tools=[worker])


def delegating(prompt, rng):
    """The boss spawns three workers, and adds their numbers. Worker n reports about n."""
    if job := re.search(r"job (\d)<", prompt):
        if job[1] == "1" and "tool\n" not in prompt:
            return tool_call("divide", a=rng.randrange(10**6))
        return f"{int(job[1]) + rng.random() / 9:.4f}"
    if "tool\n" in prompt:
        return str(sum(map(float, re.findall(r"tool\n([\d.]+)", prompt))))
    return "".join(tool_call("worker", task=f"job {n}") for n in (1, 2, 4))


def total(episode, task):
    return float(episode.result.text)


def tree_of(chat, *forks, reward=total, **settings):
    trees, _ = roll(
        chat, orchestra, *forks, script=delegating, reward=reward, default_role=ROOMY, **settings
    )
    return trees[0]


def test_each_sub_agent_has_a_scope_within_its_parents(chat):
    (episode,) = tree_of(chat).episodes
    (boss,) = {call.scope for call in episode.calls_of("boss")}
    scopes = [call.scope for call in episode.calls_of("worker")]
    assert list(map(scopes.count, dict.fromkeys(scopes))) == [2, 1, 1]
    assert all(scope[: len(boss)] == boss != scope for scope in scopes)


@pytest.mark.parametrize(("sibling", "differ"), [(None, [4, 4, 4]), (1, [1, 4, 1]), (5, [1, 1, 4])])
def test_a_fork_can_pick_one_sibling(chat, sibling, differ):
    tree = tree_of(chat, Fork(4, "worker", sibling=sibling))
    reports = [[calls[-1] for calls in e.trajectories_of("worker")] for e in tree.episodes]
    assert [len(set(of_worker)) for of_worker in zip(*reports, strict=True)] == differ


def test_a_reward_that_scores_each_worker_gives_each_its_own_advantage(chat):
    def reward(episode, task):
        workers = episode.trajectories_of("worker")
        return Reward(0, local={w[0].scope: {"paid": n} for n, w in enumerate(workers, 1)})

    tree = tree_of(chat, Fork(2, "worker"), reward=reward)
    method = Method(build_config({"credit.advantage": "mean"}))
    for seen in (tree, from_outline(to_outline(tree), tree.task)):
        credits = method.credit(method.batch(1, [seen]))
        # The first worker has two calls, and is paid once.
        assert [credits[c].advantage for c in seen.episodes[0].calls_of("worker")] == [-1, -1, 0, 1]
    with pytest.raises(UserError, match="scope` of no call"):
        tree_of(chat, reward=lambda *_: Reward(0, local={(9,): {"paid": 1}}))


def test_a_counterfactual_can_replace_one_worker(chat):
    rule = {"credit": "counterfactual", "credit_options": {"per": "scope", "replace": "noop"}}
    method = Method(build_config({"roles.worker": rule, "branching.group": 1}))
    config = RolloutConfig(orchestra, total, {"": chat}, default_role=ROOMY)
    engine = Scripted(chat.vocabulary, delegating)
    (tree,) = roll_out(config, engine, method.rollouts(1, [Task("q")]))
    credits = method.credit(method.batch(1, [tree]))
    for calls in tree.episodes[0].trajectories_of("worker"):
        assert credits[calls[0]].reward == pytest.approx(float(calls[-1].reply.text))


def test_an_episode_has_a_bound_over_all_its_scopes(chat):
    async def spawn(team, depth):
        await team.ask("worker", "x")
        if depth:
            await team.gather(spawn(team, depth - 1), spawn(team, depth - 1))

    async def team(team, task):
        try:
            await spawn(team, 8)
        except ja.ActionError:
            return "caught"

    assert roll(chat, team, max_calls=8)[1].sampled == 511
    (tree,), engine = roll(chat, team, max_calls=8, max_episode_calls=40)
    assert (engine.sampled, tree.episodes[0].status) == (40, "failed")
    assert "rollout.max_episode_calls" in tree.episodes[0].error
