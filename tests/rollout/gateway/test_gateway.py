"""The real `openai` client against a scripted engine."""

import asyncio
import json
import re
import sys
import time
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

import openai
import pytest

from jaxagents import Fork, Task, UserError
from jaxagents.config.roles import Role
from jaxagents.rollout.gateway import session
from tests.scripted import Scripted, roll
from tests.text.test_tool_calls import TOOLS

ROOMY = Role(max_prompt_tokens=2000)


@cache
def pool():
    return openai.DefaultAsyncHttpxClient()  # One for all, as each reads its certificates anew.


@asynccontextmanager
async def client_of(team, **options):
    gateway = await team.gateway()
    options = {"max_retries": 0, "http_client": pool()} | options
    yield openai.AsyncOpenAI(base_url=gateway.base_url, api_key=gateway.api_key, **options)


def user(text):
    return [{"role": "user", "content": text}]


async def say(client, role, text, **options):
    done = await client.chat.completions.create(model=role, messages=user(text), **options)
    return done.choices[0].message.content


def agent(function):
    async def team(team, task):
        async with client_of(team) as client:
            return await function(client, task)

    return team


def only_episode(chat, function, **settings):
    ((episode,),) = (tree.episodes for tree in roll(chat, agent(function), **settings)[0])
    return episode


def test_256_episodes_at_once_lose_and_mix_up_nothing(chat):
    everyone = asyncio.Barrier(256)

    async def two_turns(client, task):
        await everyone.wait()
        return await say(client, "b", await say(client, "a", task.question))

    tasks = [Task(f"<{n}>") for n in range(256)]
    echo = {"script": lambda prompt, rng: re.search(r"<\d+>!?", prompt)[0] + "!"}
    for tree in roll(chat, agent(two_turns), tasks=tasks, **echo)[0]:
        ((first, second),) = (episode.calls for episode in tree.episodes)
        assert (tree.episodes[0].result, second.parents) == (f"{tree.task.question}!!", (first,))


def test_streams_candidates_stops_usage_and_models(chat):
    async def asks(client, task):
        options = {"model": "a", "messages": user("x"), "n": 2, "stop": [" 7"]}
        whole = await client.chat.completions.create(**options)
        usage = {"include_usage": True}
        async with client.chat.completions.stream(**options, stream_options=usage) as stream:
            streamed = await stream.get_final_completion()
        return whole, streamed, [model.id async for model in client.models.list()]

    script = {"script": lambda prompt, rng: f"{rng.randrange(10**8, 10**9)} 7 more"}
    episode = only_episode(chat, asks, roles={"named": Role()}, **script)
    whole, streamed, models = episode.result
    texts = [choice.message.content for done in (whole, streamed) for choice in done.choices]
    assert sorted(texts) == sorted({call.reply.text for call in episode.calls})
    assert all(text.isdecimal() for text in texts)
    tokens = len(episode.calls[0].prompt) + 2 * len(episode.calls[0].reply.ids)
    assert whole.usage.total_tokens == streamed.usage.total_tokens == tokens
    assert models == ["a", "named"]


def test_a_repeated_message_keeps_its_ids_though_its_arguments_are_written_anew(chat):
    async def loop(client, task):
        options = {"model": "a", "tools": TOOLS}
        async with client.chat.completions.stream(
            messages=user("x"),
            **options
            | {
                "tools": [
                    {"type": "function", "function": tool["function"] | {"strict": True}}
                    for tool in TOOLS
                ]
            },
        ) as stream:
            (call,) = (await stream.get_final_completion()).choices[0].message.tool_calls
        arguments = json.dumps(json.loads(call.function.arguments), sort_keys=True, indent=1)
        again = {
            "id": "other",
            "type": "function",
            "function": {"name": "add", "arguments": arguments},
        }
        turns = [{"role": "assistant", "content": None, "tool_calls": [again]}]
        turns.append({"role": "tool", "tool_call_id": "other", "content": "3"})
        await client.chat.completions.create(messages=user("x") + turns, **options)

    odd = '<tool_call>{"arguments":{"b":2,  "a":1},"name":"add"}</tool_call>'
    first, second = only_episode(chat, loop, script=lambda *_: odd, default_role=ROOMY).calls
    assert odd in chat.vocabulary.decode(second.prompt)
    assert chat.vocabulary.decode(second.prompt).count('"b":') == 2  # And in the tool's schema.
    assert second.parents == (first,)


async def diamond(client, task):
    plan = await say(client, "planner", "go")
    parts = await asyncio.gather(*(say(client, "worker", plan) for _ in range(3)))
    return await say(client, "writer", " ".join(sorted(parts)))


@pytest.mark.parametrize(
    ("forks", "calls", "episodes"),
    [
        ([Fork(3)], 15, 3),
        ([Fork(3, "worker")], 13, 3),
        ([Fork(3, "writer")], 7, 3),
        ([Fork(2), Fork(2, "writer")], 12, 4),
    ],
)
def test_an_unchanged_agent_forks_anywhere(chat, forks, calls, episodes):
    (tree,), engine = roll(chat, agent(diamond), *forks)
    assert (len(tree.calls), engine.sampled, len(tree.episodes)) == (calls, calls, episodes)
    assert len({call.reply.text for call in tree.calls}) == calls  # Equal requests are samples.
    for episode in tree.episodes:
        planner, *workers, writer = episode.calls
        assert [worker.parents for worker in workers] == [(planner,)] * 3
        assert (set(writer.parents), writer.reply.text) == (set(workers), episode.result)
    again = roll(chat, agent(diamond), *forks)[0][0]
    assert [e.result for e in again.episodes] == [e.result for e in tree.episodes]


def test_a_timestamp_allows_a_fork_only_at_the_start(chat):
    async def dated(client, task):
        await say(client, "clerk", f"at {time.perf_counter_ns()}")
        return await say(client, "writer", "go on")

    (tree,), _ = roll(chat, agent(dated), Fork(3))
    assert len(tree.calls) == 6
    assert all(episode.calls[1].parents == (episode.calls[0],) for episode in tree.episodes)
    with pytest.raises(UserError, match=r"call to 'clerk'.*fork at 'writer'.*not deterministic"):
        roll(chat, agent(dated), Fork(3, "writer"))


@pytest.fixture
def slow_engine(monkeypatch):
    advance = Scripted.advance
    monkeypatch.setattr(Scripted, "advance", lambda self: time.sleep(0.6) or advance(self))


def test_a_retry_is_served_again_and_a_timeout_is_never_scored(chat, slow_engine):
    async def impatient(client, task):
        return await say(client.with_options(timeout=0.4, max_retries=3), "a", "x")

    episode = only_episode(chat, impatient)
    assert (episode.status, [call.reply.text for call in episode.calls]) == (
        "done",
        [episode.result],
    )

    async def gives_up(client, task):
        try:
            return await say(client.with_options(timeout=0.2), "a", "x")
        except openai.APITimeoutError:
            if task.question == "raise":
                raise

    trees, _ = roll(chat, agent(gives_up), tasks=[Task("raise"), Task("catch")])
    assert [tree.episodes[0].status for tree in trees] == ["excluded"] * 2


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"extra_body": {"top_k": 1}}, "top_k"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": ""}}}, "chat_template_kwargs"),
        ({"temperature": 0}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"n": 1000}, "n"),
        ({"stop": [3]}, "stop"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])}, "messages"),
    ],
)
def test_a_parameter_that_cannot_be_honoured_is_named(chat, options, named):
    async def asks(client, task):
        with pytest.raises(openai.BadRequestError) as refusal:
            await client.chat.completions.create(**{"model": "a", "messages": user("x")} | options)
        await say(client, "a", "x", presence_penalty=0, user="me")
        return refusal.value.param

    assert only_episode(chat, asks, training=True).result == named


def test_a_key_opens_one_episode_and_dies_with_it(chat):
    keys = []

    async def first(client, task):
        keys.append(client.api_key)

    async def second(client, task):
        for key in (keys[0], client.api_key[:-1], "x"):
            with pytest.raises(openai.AuthenticationError):
                await say(client.with_options(api_key=key), "a", "x")
        with pytest.raises(openai.APIStatusError, match="8 MB at most"):
            await say(client, "a", "x" * (9 << 20))
        with pytest.raises(openai.BadRequestError) as refusal:
            await say(client, "a", "x" * 5000)
        assert refusal.value.code == "context_length_exceeded"
        return client.base_url.host

    only_episode(chat, first)
    episode = only_episode(chat, second)
    assert not episode.error
    assert (episode.result, episode.calls) == ("127.0.0.1", [])


def test_an_agent_that_hangs_crashes_or_loops_costs_one_episode(chat):
    async def wayward(client, task):
        text = await say(client, "a", "x")
        while task.question == "loop":
            try:
                await say(client, "a", "x")
            except openai.APIError:
                await asyncio.sleep(0.01)
        if task.question == "hang":
            await asyncio.Event().wait()
        return {"fine": text}[task.question]

    tasks = list(map(Task, ("hang", "crash", "loop", "fine")))
    trees, _ = roll(chat, agent(wayward), tasks=tasks, tool_timeout=2, max_calls=5)
    assert [t.episodes[0].status for t in trees] == ["excluded", "failed", "failed", "done"]
    assert "KeyError" in trees[1].episodes[0].error


def test_an_agent_that_cannot_open_what_a_reply_names_fails(chat):
    async def reader(client, task):
        return Path(await say(client, "a", "x")).read_text()

    episode = only_episode(chat, reader)
    assert (episode.status, "FileNotFoundError" in episode.error) == ("failed", True)


@pytest.mark.parametrize("error", [KeyError("MY_SETTING"), FileNotFoundError("prompts.yaml")])
def test_an_agent_that_raises_before_its_first_call_stops_the_run(chat, error):
    async def unready(client, task):
        raise error

    with pytest.raises(type(error), match=str(error.args[0])):
        only_episode(chat, unready)


@pytest.mark.parametrize("then", ["raises", "retries"])
@pytest.mark.parametrize("turns", [0, 1])
def test_a_full_context_is_told_in_openais_words_and_fails_the_episode(chat, then, turns):
    told = []

    async def wordy(client, task):
        for _ in range(turns):
            await say(client, "a", "x")
        while True:
            try:
                await say(client, "a", "x" * 5000)
            except openai.BadRequestError as error:
                told.append(error.body["message"])
                if then == "raises":
                    raise
                await asyncio.sleep(0.2)

    episode = only_episode(chat, wordy, tool_timeout=1, default_role=ROOMY)
    assert told[0].startswith("This model's maximum context length is 2000 tokens.")
    assert (episode.status, episode.error.partition(":")[0]) == ("failed", "PromptOverflow")


def blocking_agent(base_url, api_key):
    with openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:
        done = client.chat.completions.create(model="a", messages=user("x"))
    return done.choices[0].message.content


CHILD = """
import json, sys, urllib.request as web
body = json.dumps({"model": "a", "messages": [{"role": "user", "content": "x"}]}).encode()
asked = web.Request(sys.argv[1] + "/chat/completions", body, {"Authorization": "Bearer " + input()})
print(json.load(web.urlopen(asked))["choices"][0]["message"]["content"])
"""


@pytest.mark.parametrize("where", ["thread", "tool", "child"])
def test_a_blocking_agent_runs_in_a_thread_or_a_child(chat, where):
    async def team(team, task):
        gateway = await team.gateway()
        if where != "child":
            run = asyncio.to_thread if where == "thread" else team.use
            return await run(blocking_agent, gateway.base_url, gateway.api_key)
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-c", CHILD, gateway.base_url, **pipes
        )
        return (await child.communicate(gateway.api_key.encode()))[0].decode().strip()

    (tree,), _ = roll(chat, team, Fork(2))
    assert [episode.result for episode in tree.episodes] == [call.reply.text for call in tree.calls]


def test_a_client_that_blocks_the_loop_is_told_so(chat, monkeypatch):
    async def team(team, task):
        gateway = await team.gateway()
        return blocking_agent(gateway.base_url, gateway.api_key)

    monkeypatch.setattr(session, "_BLOCKED_SECONDS", 0.3)
    with pytest.raises(UserError, match=r"asyncio\.to_thread"):
        roll(chat, team, tasks=[Task("a"), Task("b")])
