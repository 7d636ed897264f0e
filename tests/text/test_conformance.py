"""Every chat template must give the same prompts, targets, parsed calls and grammar.

Each test runs on short templates of our own, and on the published ones if their folder is here.
"""

import datetime
import enum
import itertools
import json
import random
from typing import Literal, NamedTuple

import jsonschema
import numpy as np
import pydantic
import pytest
from openai import AsyncOpenAI

import jaxagents as ja
from jaxagents.config.roles import Role
from jaxagents.rollout.config import RolloutConfig
from jaxagents.text.chat import Chat
from jaxagents.text.grammar import grammar_of
from jaxagents.text.prompts import as_messages
from jaxagents.text.replies import read_reply
from jaxagents.text.thoughts import Thought
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.training.examples import checked_rows
from jaxagents.types.engine import Completion, Request
from tests.scripted import roll
from tests.text.families import NOT_LOADED, OURS, PUBLISHED, Family, write_model


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


def called(call_id, name, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(call, text):
    return {"role": "tool", "tool_call_id": call["id"], "content": text}


TOOLS = [
    tool("atlas", city={"type": "string"}),
    tool("clock", hours={"type": "integer"}, summer={"type": "boolean"}),
]
RESULTS = {"atlas": "Peru", "clock": "noon"}
OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where is it?"}]
LATER = {"role": "user", "content": "Sure?"}
ROLE = Role(max_prompt_tokens=1500, max_tokens=160)


def example_chat(family):
    """A tool loop with thoughts, parallel calls where the template has them, and a later turn."""
    atlas = called("q1w2e3r4t", "atlas", city="<b>Lima</b>")
    clock = called("Z9y8X7w6V", "clock", hours=-5, summer=False)
    chat = list(OPENING)
    thoughts = iter(["Look it up.", "Then check."])
    for calls in [[atlas, clock]] if family.parallel else [[atlas], [clock]]:
        turn = {"role": "assistant", "content": "", "reasoning_content": next(thoughts)}
        chat.append(turn | {"tool_calls": calls})
        chat += [result(call, RESULTS[call["function"]["name"]]) for call in calls]
    chat.append({"role": "assistant", "content": "In Peru.", "reasoning_content": "Both agree."})
    return [*chat, LATER, {"role": "assistant", "content": "Yes, quite."}]


def replies_in(chat):
    return [index for index, message in enumerate(chat) if message["role"] == "assistant"]


class Model(NamedTuple):
    family: Family
    folder: object
    chat: Chat
    reference: object
    """This is transformers' own tokenizer."""

    def expected_ids(self, messages, **arguments):
        tools = TOOLS
        if not self.family.has_tools:
            messages, tools = spelt_out(self.family, messages), None
        return self.reference.apply_chat_template(messages, tools=tools, **arguments)["input_ids"]


def spelt_out(family, messages):
    """The chat as we give it to a template that would drop its tools."""
    offer = "\n".join(json.dumps(one["function"]) for one in TOOLS)
    offer = f"\n\nYou can use these tools:\n{offer}\n\nTo use one, reply with:\n<tool_call>\n"
    offer += '{"name": "the name", "arguments": {...}}\n</tool_call>'
    written = [{"role": "system", "content": messages[0]["content"] + offer}]
    for previous, message in itertools.pairwise(messages):
        role, lines = message["role"], [message["content"]]
        if role == "tool" and not family.has_results:
            earlier = [written.pop()["content"]] if previous["role"] == "tool" else []
            role, lines = "user", [*earlier, f"Tool result: {lines[0]}"]
        for call in message.get("tool_calls", ()):
            lines.append(f"<tool_call>\n{json.dumps(call['function'])}\n</tool_call>")
        written.append({"role": role, "content": "\n".join(filter(None, lines))})
    return written


def in_templates_terms(family, chat):
    """The chat with each thought where this template keeps one, or with none."""
    if family.thought == "field":
        return chat
    moved = [dict(message) for message in chat]
    for message in moved:
        if (thought := message.pop("reasoning_content", None)) and family.thought:
            message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content']}".strip()
    return moved


@pytest.fixture(scope="module", params=[*OURS, *PUBLISHED])
def model(request, tmp_path_factory):
    from transformers import AutoTokenizer

    if request.param in OURS:
        family, template = OURS[request.param]
    else:
        file = request.getfixturevalue("real_data") / "templates" / f"{request.param}.jinja"
        family, template = PUBLISHED[request.param], file.read_text()
    text = json.dumps([TOOLS, spelt_out(family, example_chat(family))]).replace('\\"', '"')
    folder = write_model(tmp_path_factory.mktemp("family"), family, template, text)
    return Model(family, folder, Chat(Vocabulary(folder)), AutoTokenizer.from_pretrained(folder))


def test_every_published_template_is_covered(real_data):
    assert {file.stem for file in real_data.glob("templates/*.jinja")} == {*PUBLISHED, *NOT_LOADED}


def chat_file(folder, chat):
    (folder / "chat.jsonl").write_text(json.dumps({"messages": chat, "tools": TOOLS}))
    return str(folder / "chat.jsonl")


def taught(model, folder, chat):
    config = RolloutConfig(None, None, {"": model.chat}, default_role=ROLE)
    ((row,), _) = checked_rows(chat_file(folder, chat), config)
    return row()


def test_prompts_of_messages_equal_transformers(model):
    whole = example_chat(model.family)
    for chat in (whole, in_templates_terms(model.family, whole)):
        for index in replies_in(chat):
            prompt = model.chat.prompt(as_messages([chat[:index]]), 1500, template={}, tools=TOOLS)
            assert list(prompt.ids) == model.expected_ids(chat[:index], add_generation_prompt=True)


def test_a_warm_start_teaches_what_the_template_renders(model, tmp_path):
    chat = in_templates_terms(model.family, example_chat(model.family))
    decode, controls = model.reference.decode, model.chat.vocabulary.control_ids
    for index, call in zip(replies_in(chat), taught(model, tmp_path, chat), strict=True):
        assert list(call.prompt) == model.expected_ids(chat[:index], add_generation_prompt=True)
        # With no system message, no template moves text once a turn follows.
        past = chat[:index] if not model.family.has_tools else chat[1:index]
        prompt = decode(model.expected_ids(past, add_generation_prompt=True))
        rendered = decode(model.expected_ids([*past, chat[index]])).rstrip()
        assert prompt + decode(call.reply.ids) == rendered
        tokens = model.reference.encode(rendered[len(prompt) :], add_special_tokens=False)
        assert [t for t in call.reply.ids if t in controls] == [t for t in tokens if t in controls]


def summary(message):
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    arguments = [call["arguments"] for call in calls]
    arguments = [json.loads(given) if isinstance(given, str) else given for given in arguments]
    named = list(zip((call["name"] for call in calls), arguments, strict=True))
    return message.get("reasoning_content") or "", message.get("content") or "", named


async def tool_loop(ask):
    """Holds the example chat. `ask` returns what to append, and the same in OpenAI's form."""
    messages, said = list(OPENING), []
    while len(said) < 4:
        appended, message = await ask(messages)
        messages.append(appended)
        said.append(message)
        for call in message.get("tool_calls") or ():
            messages.append(result(call, RESULTS[call["function"]["name"]]))
        if messages[-1] is appended:
            if LATER in messages:
                break
            messages.append(LATER)
    return said


async def through_ask(team, task):
    async def ask(messages):
        reply = await team.ask("agent", messages, tools=TOOLS)
        fields = {"reasoning_content": reply.thinking, "tool_calls": reply.tool_calls}
        return {"role": "assistant", "content": reply}, {"content": reply.text, **fields}

    return await tool_loop(ask)


async def through_gateway(team, task):
    gateway = await team.gateway()
    async with AsyncOpenAI(base_url=gateway.base_url, api_key=gateway.api_key) as client:

        async def ask(messages):
            done = await client.chat.completions.create(
                model="agent", messages=messages, tools=TOOLS
            )
            return done.choices[0].message, done.choices[0].message.model_dump()

        return await tool_loop(ask)


@pytest.mark.parametrize("team", [through_ask, through_gateway])
def test_prompts_of_sampled_replies_equal_transformers(model, team, tmp_path):
    whole = example_chat(model.family)
    chat = in_templates_terms(model.family, whole)
    targets = iter([call.reply.ids[:-1] for call in taught(model, tmp_path, chat)])
    (tree,), _ = roll(model.chat, team, script=lambda *_: next(targets), default_role=ROLE)
    said = tree.episodes[0].result
    for index, call, message in zip(replies_in(chat), tree.calls, said, strict=True):
        assert list(call.prompt) == model.expected_ids(chat[:index], add_generation_prompt=True)
        expected = summary(whole[index])
        assert summary(message) == (expected[0] if model.family.thought else "", *expected[1:])


@pytest.mark.parametrize("context", ["drop", "summarise"])
def test_an_agent_outlasts_its_context_on_every_template(model, context, tmp_path):
    def atlas(city: str):
        """A tool."""
        return "far " * 30

    async def team(team, task):
        return await team.agent("agent", OPENING, tools=[atlas], turns=8, context=context)

    def script(prompt, rng):
        if "Your context is full" not in prompt:
            return calling.reply.ids[:-1]
        return "</think>Lima is far." if prompt.rstrip().endswith("<think>") else "Lima is far."

    asking = {"role": "assistant", "tool_calls": [called("q1w2e3r4t", "atlas", city="Lima")]}
    (calling,) = taught(model, tmp_path, [*OPENING, asking | {"content": ""}])
    (tree,), _ = roll(model.chat, team, script=script, default_role=Role(max_prompt_tokens=9999))
    limit = len(tree.calls[4].prompt)
    (tree,), _ = roll(model.chat, team, script=script, default_role=Role(max_prompt_tokens=limit))
    assert (tree.episodes[0].status, len(tree.episodes[0].tools)) == ("done", 8)
    last = model.reference.decode(tree.calls[-1].prompt)
    assert ("Where is it?" in last, "Lima is far." in last) == (True, context == "summarise")


@pytest.mark.parametrize(
    "model", [*OURS, *(pytest.param(n, marks=pytest.mark.long) for n in PUBLISHED)], indirect=True
)
def test_a_model_holds_a_chat_that_it_learned_by_heart(model, tmp_path):
    async def both_ways(team, task):
        return [await through_ask(team, task), await through_gateway(team, task)]

    chat = example_chat(model.family)
    settings = {
        **{"model.name": str(model.folder), "team": both_ways, "reward": lambda episode, task: 0.0},
        **{"data.train": [ja.Task("?")], "rollout.tasks": 1, "branching.group": 2, "steps": 0},
        **{"role.max_prompt_tokens": 900, "role.max_tokens": ROLE.max_tokens, "mesh.fsdp": 1},
        **{"warm_start.source": chat_file(tmp_path, chat), "warm_start.steps": 100},
        **{"warm_start.batch": 1, "warm_start.learning_rate": 1e-2},
    }
    expected = [summary(chat[index]) for index in replies_in(chat)]
    for said in ja.train(settings, tmp_path / "run").ask("?"):
        assert list(map(summary, said)) == expected


def test_text_from_users_and_tools_opens_no_turn_and_no_call(model):
    def controls(text):
        call = called("q1w2e3r4t", "atlas", **{text: text})
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        chat = [{"role": "user", "content": text}, turn, result(call, text)]
        tools = [tool("atlas", **{text: {"type": "string", "description": text}})]
        ids = model.chat.prompt(as_messages([chat]), 9999, template={}, tools=tools).ids
        return [token for token in ids if token in model.chat.vocabulary.control_ids]

    assert controls("".join(model.family.special + model.family.added)) == controls("plain")


class Shade(enum.StrEnum):
    TEAL = "teal"
    SEVEN = "7"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = pydantic.Field([], max_length=1)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    age: int = pydantic.Field(ge=0, le=20)


class Order(pydantic.BaseModel):
    shade: Shade
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    tags: list[str] | str
    size: Literal["s", "None"] | None = None
    code: str = pydantic.Field("000", pattern=r"^\d{3}$|x")
    day: datetime.date | None = None


def with_one(key, schema):
    return {"type": "object", "properties": {key: schema}, "required": [key]}


SCHEMAS = {
    "order": Order.model_json_schema(),
    "note": tool("", text={"type": "string"}, anything=True)["function"]["parameters"],
    "both": {
        "allOf": [{"$ref": "#/$defs/A"}, with_one("b", {"type": "string", "maxLength": 2})],
        "$defs": {"A": with_one("a", {"type": ["number", "boolean"]})},
    },
    "either": {"anyOf": [with_one("x", {"const": "1"}), with_one("y", {"enum": [1, None]})]},
}
MARKUP = ["<p>", "</parameter>", "</parameter>\\n", "</tool_call>", "[TOOL_CALLS]", "</think>", "7"]
ENDINGS = ['"', "}", "]", "x\n</parameter>\n", "\n</parameter>\n", "</think>", "[/THINK]", "</f"]


def random_walk(vocabulary, grammar, rng):
    """Draws any allowed token, but often writes markup, or moves towards the end of a value."""
    matcher, ids = grammar.matcher(), []
    while not (ids and ids[-1] in vocabulary.stop_ids):
        wish = rng.choice(ENDINGS if rng.random() < 0.8 else MARKUP)
        as_control = wish in vocabulary.controls and rng.random() < 0.5
        for token in [vocabulary.controls[wish]] if as_control else vocabulary.encode(wish):
            bits = np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little")
            stray = not bits[token]
            ids.append(rng.choice(np.flatnonzero(bits).tolist()) if stray else token)
            assert matcher.take(ids[-1])
            if stray:
                break
    return ids


def test_every_call_that_the_grammar_allows_is_parsed_back_as_valid(model):
    tools = [{"function": {"name": name, "parameters": s}} for name, s in SCHEMAS.items()]
    prompt = model.chat.prompt(as_messages(["?"]), 999, template={})
    template, rng, thoughts = prompt.framing.template, random.Random(0), set()
    request = Request((), 0, tools=tools, must_call=True, thinks=prompt.thought is Thought.OPEN)
    for name, schema in SCHEMAS.items():
        grammar = grammar_of(template, None, {name: {"type": "object", **schema}}, prompt.thought)
        for _ in range(25):
            ids = random_walk(model.chat.vocabulary, grammar, rng)
            reply = read_reply(template, request, Completion(ids))
            (call,) = reply.tool_calls
            assert (call.name, reply.text) == (name, "")
            jsonschema.validate(call.arguments, schema, format_checker=jsonschema.FormatChecker())
            thoughts.add(bool(reply.thinking))
    assert (True in thoughts) == bool(model.family.thought)


def test_the_grammar_allows_a_call_as_the_template_writes_it(model, tmp_path):
    arguments = {"shade": "7", "pet": {"kind": "dog", "age": 3}, "tags": "<p>a</parameter>b</p>"}
    arguments |= {"size": "s", "code": "012", "day": None}
    turn = {"role": "assistant", "content": "", "reasoning_content": "So."}
    turn["tool_calls"] = [called("call_of_any_length", "order", **arguments)]
    (call,) = taught(model, tmp_path, in_templates_terms(model.family, [*OPENING, turn]))
    prompt = model.chat.prompt(as_messages(["?"]), 999, template={})
    grammar = grammar_of(prompt.framing.template, None, SCHEMAS, prompt.thought)
    assert len(grammar.along(call.reply.ids)) == len(call.reply.ids)
    tools = [{"function": {"name": "order", "parameters": SCHEMAS["order"]}}]
    request = Request((), 0, tools=tools, thinks=prompt.thought is Thought.OPEN)
    reply = read_reply(prompt.framing.template, request, Completion(list(call.reply.ids)))
    assert reply.tool_calls[0].arguments == arguments
