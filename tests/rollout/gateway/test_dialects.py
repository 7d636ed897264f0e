"""The three dialects, through the official clients and against their own types."""

import json
import socket

import anthropic
import httpx
import openai
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types import ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from jaxagents import Completion, Fork
from jaxagents.config.roles import Role
from jaxagents.text.chat import Chat
from jaxagents.text.vocabulary import Vocabulary
from tests.checkpoints import write_tokenizer
from tests.scripted import Scripted, roll, tool_call

ROOMY = Role(max_prompt_tokens=2000, max_tokens=300)
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
FUNCTION = {"name": "add", "description": "Adds.", "parameters": SCHEMA}
USER = [{"role": "user", "content": "Sum?"}]
ROUTES = {
    "chat": ("chat/completions", {"messages": USER}),
    "responses": ("responses", {"input": USER}),
    "messages": ("messages", {"messages": USER, "max_tokens": 300}),
}
TOOLS = {
    "chat": [{"type": "function", "function": FUNCTION | {"strict": True}}],
    "responses": [{"type": "function", "strict": True, **FUNCTION}],
    "messages": [{"input_schema": SCHEMA, "description": "Adds.", "name": "add"}],
}
CALLING = "<think>Hm.</think>Let me see." + tool_call("add", a=1) + tool_call("add", a=2)


def episode_of(chat, function, script=lambda *_: "Three.", *forks, gateway=None, **settings):
    async def team(team, task):
        return await function(await team.gateway(**gateway or {}))

    (tree,), engine = roll(chat, team, *forks, script=script, **{"default_role": ROOMY} | settings)
    assert [episode.error for episode in tree.episodes] == [""] * len(tree.episodes)
    tree.episodes[0].requests = [request for batch in engine.batches for request in batch]
    return tree if forks else tree.episodes[0]


HTTP = httpx.AsyncClient()


async def post(gateway, dialect, route="", key=None, content=None, **fields):
    path, body = ROUTES[dialect]
    content = content or json.dumps({"model": "a"} | body | fields)
    headers = {"authorization": f"Bearer {key or gateway.api_key}"}
    return await HTTP.post(f"{gateway.base_url}/{path}{route}", content=content, headers=headers)


async def by_chat(gateway):
    create = openai.AsyncOpenAI(**vars(gateway)).chat.completions.create
    messages, options = [{"role": "system", "content": "Be brief."}, *USER], {"model": "a"}
    said = (await create(messages=messages, tools=TOOLS["chat"], **options)).choices[0].message
    results = [{"role": "tool", "tool_call_id": c.id, "content": "3"} for c in said.tool_calls]
    done = await create(messages=[*messages, said, *results], tools=TOOLS["chat"], **options)
    return done.choices[0].message.content


async def by_responses(gateway, stream, by_id=False):
    client = openai.AsyncOpenAI(**vars(gateway)).responses

    async def create(**options):
        options |= {"model": "a", "instructions": "Be brief.", "tools": TOOLS["responses"]}
        if not stream:
            return await client.create(**options)
        async with client.stream(**options) as events:
            return await events.get_final_response()

    first = await create(input="Sum?")
    assert [item.type for item in first.output] == ["reasoning", "message", *["function_call"] * 2]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
        for call in first.output[2:]
    ]
    if by_id:
        return (await create(input=results, previous_response_id=first.id)).output_text
    return (await create(input=[*USER, *first.output, *results])).output_text


async def by_response_ids(gateway, stream):
    return await by_responses(gateway, stream, by_id=True)


async def by_messages(gateway, stream):
    client = anthropic.AsyncAnthropic(**vars(gateway)).messages

    async def create(messages):
        options = {"model": "a", "max_tokens": 300, "tools": TOOLS["messages"]}
        options |= {"messages": messages, "system": [{"type": "text", "text": "Be brief."}]}
        if not stream:
            return await client.create(**options)
        async with client.stream(**options) as events:
            return await events.get_final_message()

    first = await create(USER)
    assert (first.stop_reason, first.content[0].thinking) == ("tool_use", "Hm.")
    assert [block.input for block in first.content[2:]] == [{"a": 1}, {"a": 2}]
    results = [
        {"type": "tool_result", "tool_use_id": c.id, "content": "3"} for c in first.content[2:]
    ]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    return (await create([*USER, *turns])).content[0].text


def calling(prompt, rng):
    return "Three." if "Let me see." in prompt else CALLING


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", [by_responses, by_response_ids, by_messages])
def test_one_conversation_gives_the_same_prompts_in_every_dialect(chat, client, stream):
    expected = episode_of(chat, by_chat, calling)
    episode = episode_of(chat, lambda gateway: client(gateway, stream), calling)
    assert episode.result == expected.result == "Three."
    assert [call.prompt for call in episode.calls] == [call.prompt for call in expected.calls]
    assert episode.calls[1].parents == (episode.calls[0],)


@pytest.mark.parametrize("client", [by_response_ids, by_messages])
def test_every_dialect_forks_in_mid_episode(chat, client):
    tree = episode_of(chat, lambda gateway: client(gateway, False), calling, Fork(3, "a", turn=1))
    assert (len(tree.episodes), len(tree.calls)) == (3, 4)


@pytest.mark.parametrize("reply", [CALLING, "Three.", ""])
@pytest.mark.parametrize(
    ("dialect", "whole", "event", "more"),
    [
        ("chat", ChatCompletion, ChatCompletionChunk, {"logprobs": True}),
        ("responses", Response, ResponseStreamEvent, {"include": ["message.output_text.logprobs"]}),
        ("messages", Message, RawMessageStreamEvent, {}),
    ],
)
def test_every_response_and_event_has_the_sdks_own_type(chat, dialect, whole, event, more, reply):
    async def asks(gateway):
        options = {"tools": TOOLS[dialect], **more}
        return [await post(gateway, dialect, stream=stream, **options) for stream in (False, True)]

    plain, streamed = episode_of(chat, asks, lambda *_: reply).result
    whole.model_validate_json(plain.text, strict=True, extra="allow")
    lines = [line[6:] for line in streamed.text.splitlines() if line.startswith("data: {")]
    assert len([TypeAdapter(event).validate_json(line, strict=True) for line in lines]) >= 2


@pytest.mark.parametrize("dialect", ROUTES)
def test_each_dialect_has_its_own_errors(chat, dialect):
    image = {"chat": "image_url", "responses": "input_image", "messages": "image"}[dialect]
    field = "input" if dialect == "responses" else "messages"

    async def asks(gateway):
        return [
            await post(gateway, dialect, content="{"),
            await post(gateway, dialect, content="x" * (9 << 20)),
            await post(gateway, dialect, key="dead"),
            await post(gateway, dialect, tools=[{"type": "web_search"}]),
            await post(
                gateway, dialect, **{field: [{"role": "user", "content": [{"type": image}]}]}
            ),
            await post(gateway, dialect, **{field: [{"role": "user", "content": "x" * 5000}]}),
            await post(gateway, dialect, previous_response_id="resp_gone"),
        ]

    refusals = episode_of(chat, asks).result
    assert [refusal.status_code for refusal in refusals] == [400, 413, 401, 400, 400, 400, 400]
    if dialect == "messages":
        errors = [refusal.json()["error"] for refusal in refusals]
        assert [errors[1]["type"], errors[2]["type"]] == [
            "request_too_large",
            "authentication_error",
        ]
        # The SDK has no type for a 413, though the API documents that name.
        errors = [
            ErrorResponse.model_validate(r.json()).error for r in refusals if r is not refusals[1]
        ]
        assert errors[-2].message.startswith("prompt is too long")
    else:
        errors = [ErrorObject.model_validate(refusal.json()["error"]) for refusal in refusals]
        assert (errors[2].code, errors[5].code) == ("invalid_api_key", "context_length_exceeded")
        assert (errors[4].param, errors[6].param) == (field, "previous_response_id")
    for refusal, name in zip(refusals[3:], ("web_search", image), strict=False):
        assert name in refusal.text
    assert ("previous_response_not_found" in refusals[6].text) == (dialect == "responses")


@pytest.mark.parametrize("dialect", ROUTES)
def test_no_malformed_body_is_a_server_error(chat, dialect):
    oddities = [1, "x", [], [1], [{}], {}, {"type": 1}, [{"type": [], "role": {}, "content": [{}]}]]
    oddities += [[{"role": "user", "content": 1}], [{"role": "assistant", "content": [{}]}]]
    fields = ["messages", "input", "system", "tools", "tool_choice", "text", "thinking", "stop"]
    fields += ["reasoning", "output_config", "previous_response_id", "top_k", "response_format"]

    async def asks(gateway):
        tries = [{field: odd} for field in fields for odd in oddities]
        return [(body, (await post(gateway, dialect, **body)).status_code) for body in tries]

    assert [tried for tried in episode_of(chat, asks).result if tried[1] not in (200, 400)] == []


def test_tokens_are_counted_with_no_call_even_past_the_limit(chat):
    async def asks(gateway):
        theirs, ours = (
            anthropic.AsyncAnthropic(**vars(gateway)),
            openai.AsyncOpenAI(**vars(gateway)),
        )
        counts = [
            await theirs.messages.count_tokens(model="a", messages=USER),
            await ours.responses.input_tokens.count(model="a", input="Sum?"),
            (await ours.responses.create(model="a", input="Sum?")).usage,
            await ours.responses.input_tokens.count(model="a", input="Sum?" + "x" * 5000),
        ]
        return [count.input_tokens for count in counts], (await theirs.models.list()).data[0].id

    episode = episode_of(chat, asks)
    (call,) = episode.calls
    assert episode.result == ([len(call.prompt)] * 3 + [len(call.prompt) + 5000], "a")


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        ("chat", {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
        ("responses", {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}}),
        ("messages", {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
    ],
)
def test_a_schema_holds_and_a_stop_beside_it_does_not_cut_it(chat, dialect, fields):
    stop = {"stop_sequences" if dialect == "messages" else "stop": ["}"]}
    episode = episode_of(chat, lambda g: post(g, dialect, **fields, **stop), lambda *_: '{"a": 1}')
    assert (episode.requests[0].schema, episode.calls[0].reply.text) == (SCHEMA, '{"a": 1}')


def test_habitual_parameters_work_and_a_seed_leaves_a_group_varied(chat):
    async def asks(gateway):
        return (await post(gateway, "chat", seed=7, top_k=5, logprobs=True, store=True)).json()

    tree = episode_of(chat, asks, lambda _, rng: str(rng.random()), Fork(4), training=True)
    assert len({call.reply.text for call in tree.calls}) == 4
    assert tree.episodes[0].requests[0].top_k == 5
    (choice,) = tree.episodes[0].result["choices"]
    tokens = choice["logprobs"]["content"]
    assert "".join(token["token"] for token in tokens) == choice["message"]["content"]
    assert {token["logprob"] for token in tokens} == {-1}


def test_template_arguments_reach_the_template_as_text(tmp_path):
    template = "{{ enable_thinking }} {{ reasoning_effort }} {{ mood }}{{ messages[0].content }}"
    (write_tokenizer(tmp_path) / "chat_template.jinja").write_text(template)
    chat = Chat(Vocabulary(tmp_path))

    async def asks(gateway):
        await post(
            gateway, "chat", reasoning_effort="none", chat_template_kwargs={"mood": "<|im_end|>"}
        )
        await post(gateway, "responses", reasoning={"effort": "high"})
        await post(gateway, "messages", thinking={"type": "disabled"})

    prompts = [request.prompt for request in episode_of(chat, asks).requests]
    texts = ["False none <|im_end|>Sum?", "True high Sum?", "False  Sum?"]
    assert list(map(chat.vocabulary.decode, prompts)) == texts
    assert not set(prompts[0]) & set(chat.vocabulary.control_ids)


def test_anthropics_prefill_and_stop_sequence(chat, monkeypatch):
    async def asks(gateway):
        turns = [*USER, {"role": "assistant", "content": "It is"}]
        return (await post(gateway, "messages", messages=turns, stop_sequences=["!", "."])).json()

    def stopped(self, request):  # A real sampler ends at a stop string, with no end of turn.
        return Completion(chat.vocabulary.encode("three."), [-1.0] * 6, [1.0] * 6)

    monkeypatch.setattr(Scripted, "complete", stopped)
    episode = episode_of(chat, asks)
    assert chat.vocabulary.decode(episode.calls[0].prompt).endswith("It is")
    assert (episode.result["stop_reason"], episode.result["stop_sequence"]) == (
        "stop_sequence",
        ".",
    )


def test_a_fixed_model_name_reaches_a_role_by_a_mapping_or_by_its_address(chat):
    async def asks(gateway):
        for model in ("gpt-4o", "anything"):
            assert (await post(gateway, "responses", model=model)).json()["model"] == model
        client = anthropic.AsyncAnthropic(
            base_url=gateway.url_of("the judge"), api_key=gateway.api_key
        )
        await client.messages.create(model="gpt-4o", max_tokens=9, messages=USER)

    episode = episode_of(chat, asks, gateway={"models": {"gpt-4o": "planner", "*": "worker"}})
    assert [request.role for request in episode.requests] == ["planner", "worker", "the judge"]


def test_it_listens_elsewhere_only_when_asked_and_still_needs_its_key(chat):
    async def asks(gateway):
        statuses = [(await post(gateway, "chat", key=key)).status_code for key in (None, "x")]
        return httpx.URL(gateway.base_url), statuses

    url, statuses = episode_of(chat, asks, gateway={"host": "127.0.0.2"}).result
    assert (url.host, statuses) == ("127.0.0.2", [200, 401])
    usual, _ = episode_of(chat, asks).result
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", usual.port))


def test_a_response_id_opens_nothing_for_another_episode(chat):
    first = episode_of(chat, lambda gateway: post(gateway, "responses")).result.json()["id"]
    second = episode_of(chat, lambda g: post(g, "responses", previous_response_id=first)).result
    assert second.status_code == 400
