"""Every chat template must give the same prompts, targets, parsed calls and grammar.

Each test runs on short templates of our own, and on the published ones if their folder is here.
"""

import datetime
import enum
import itertools
import json
import random
from dataclasses import replace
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
from jaxagents.text.teaching import taught_ids
from jaxagents.text.thoughts import Thought
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.training.examples import checked_rows
from jaxagents.types.engine import Completion, Request
from jaxagents.types.errors import UserError
from tests.scripted import roll
from tests.text.families import OURS, PUBLISHED, Family, write_model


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
MAX_TOKENS = 160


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

    def role(self, limit=1500):
        arguments = self.family.arguments
        return Role(max_prompt_tokens=limit, max_tokens=MAX_TOKENS, template_args=arguments)

    def prompt(self, messages, **options):
        options = {"template": self.family.arguments} | options
        return self.chat.prompt(as_messages([messages]), 9999, **options)

    def expected_ids(self, messages, **arguments):
        tools, arguments = TOOLS, self.family.arguments | arguments
        renamed = {"reasoning_content": self.family.thought_field}
        messages = [{renamed.get(key, key): m[key] for key in m} for m in messages]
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
    assert {file.stem for file in real_data.glob("templates/*.jinja")} == set(PUBLISHED)


def chat_file(folder, chat):
    (folder / "chat.jsonl").write_text(json.dumps({"messages": chat, "tools": TOOLS}))
    return str(folder / "chat.jsonl")


def taught(model, folder, chat):
    config = RolloutConfig(None, None, {"": model.chat}, default_role=model.role())
    ((row,), _) = checked_rows(chat_file(folder, chat), config)
    return row()


def test_prompts_of_messages_equal_transformers(model):
    whole = example_chat(model.family)
    for chat in (whole, in_templates_terms(model.family, whole)):
        for index in replies_in(chat):
            prompt = model.prompt(chat[:index], tools=TOOLS)
            assert list(prompt.ids) == model.expected_ids(chat[:index], add_generation_prompt=True)


def test_a_warm_start_teaches_what_the_template_renders(model, tmp_path):
    chat = in_templates_terms(model.family, example_chat(model.family))
    decode, controls = model.reference.decode, model.chat.vocabulary.control_ids
    for index, call in zip(replies_in(chat), taught(model, tmp_path, chat), strict=True):
        assert list(call.prompt) == model.expected_ids(chat[:index], add_generation_prompt=True)
        # With no system message, no template moves text once a turn follows.
        past = chat[:index] if not model.family.has_tools else chat[1:index]
        if model.family.forgets_thoughts:
            past = [message | {"reasoning_content": ""} for message in past]
        prompt = decode(model.expected_ids(past, add_generation_prompt=True))
        rendered = decode(model.expected_ids([*past, chat[index]])).rstrip()
        thought = chat[index].get("reasoning_content")
        if model.family.drops_last_thought and thought and "tool_calls" not in chat[index]:
            channel = f"<|channel>thought\n{thought}\n<channel|>"
            rendered = prompt + channel + rendered.removeprefix(prompt)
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
    (tree,), _ = roll(model.chat, team, script=lambda *_: next(targets), default_role=model.role())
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
        return "</think>\nLima is far." if prompt.rstrip().endswith("<think>") else "Lima is far."

    asking = {"role": "assistant", "tool_calls": [called("q1w2e3r4t", "atlas", city="Lima")]}
    (calling,) = taught(model, tmp_path, [*OPENING, asking | {"content": ""}])
    (tree,), _ = roll(model.chat, team, script=script, default_role=model.role(9999))
    limit = len(tree.calls[4].prompt)
    (tree,), _ = roll(model.chat, team, script=script, default_role=model.role(limit))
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
        **{"role.max_prompt_tokens": 900, "role.max_tokens": MAX_TOKENS, "mesh.fsdp": 1},
        **{"warm_start.source": chat_file(tmp_path, chat), "warm_start.steps": 100},
        **{"warm_start.batch": 1, "warm_start.learning_rate": 1e-2},
        **{f"role.template_args.{key}": value for key, value in model.family.arguments.items()},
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
        ids = model.prompt(chat, tools=tools).ids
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
    "nested": tool(
        "",
        pair={"type": "array", "prefixItems": [{"const": [1, {"k": "v"}]}, {"type": "boolean"}]}
        | {"items": False, "minItems": 1},
        few={"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 3},
        flags={"type": "object", "additionalProperties": {"type": "boolean"}},
    )["function"]["parameters"],
}
MARKUP = ["<p>", "</parameter>", "</parameter>\\n", "</tool_call>", "[TOOL_CALLS]", "</think>", "7"]
ENDINGS = ['"', "}", "]", "x\n</parameter>\n", "\n</parameter>\n", "</think>", "[/THINK]", "</f"]
CLOSING_TOKENS = ['<|"|>', "<channel|>", "<|end|>"]


def random_walk(vocabulary, grammar, rng):
    """Draws any allowed token, but often writes markup, or moves towards the end of a value."""
    matcher, ids = grammar.matcher(), []
    endings = ENDINGS + [token for token in CLOSING_TOKENS if token in vocabulary.controls]
    while not (ids and ids[-1] in vocabulary.stop_ids):
        wish = rng.choice(endings if rng.random() < 0.8 else MARKUP)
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
    prompt = model.prompt("?")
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
    prompt = model.prompt("?")
    grammar = grammar_of(prompt.framing.template, None, SCHEMAS, prompt.thought)
    assert len(grammar.along(call.reply.ids)) == len(call.reply.ids)
    tools = [{"function": {"name": "order", "parameters": SCHEMAS["order"]}}]
    request = Request((), 0, tools=tools, thinks=prompt.thought is Thought.OPEN)
    reply = read_reply(prompt.framing.template, request, Completion(list(call.reply.ids)))
    assert reply.tool_calls[0].arguments == arguments


def test_a_model_may_think_before_a_schema(model):
    turn = {"role": "assistant", "content": '{"a": 1}', "reasoning_content": "So."}
    prompt, schema = model.prompt("?"), with_one("a", {"type": "integer"})
    (message,) = as_messages([in_templates_terms(model.family, [turn])])
    ids = taught_ids(message, prompt.framing, prompt.thought)
    assert len(grammar_of(prompt.framing.template, schema, {}, prompt.thought).along(ids)) == len(
        ids
    )
    request = Request((), 0, schema=schema, thinks=prompt.thought is Thought.OPEN)
    reply = read_reply(prompt.framing.template, request, Completion(list(ids)))
    assert (reply.thinking, reply.text) == ("So." if model.family.thought else "", '{"a": 1}')


in_channels = pytest.mark.parametrize("model", ["channels", "gptoss"], indirect=True)
as_gemma_4 = pytest.mark.parametrize("model", ["results_within_the_turn", "gemma4"], indirect=True)
NEXT, FINAL = "<|end|><|start|>assistant", "<|channel|>final<|message|>"
ANALYSIS = f"<|channel|>analysis<|message|>So.{NEXT}"
LIMA = [("atlas", {"city": "Lima"})]
ASKING = {"role": "assistant", "content": "", "tool_calls": [called("c1", "atlas", city="Lima")]}


def sampled(model, text):
    ids = model.reference.encode(text, add_special_tokens=False)
    return read_reply(
        model.prompt("?").framing.template, Request((), 0, tools=TOOLS), Completion(ids)
    )


def parts_of(reply):
    return reply.thinking, reply.text, [(call.name, call.arguments) for call in reply.tool_calls]


@in_channels
def test_channels_are_read_as_gpt_oss_writes_them(model):
    header = "<|channel|>commentary to=functions.atlas <|constrain|>json<|message|>"
    call = header + '{"city": "Lima"}<|call|>'
    remark = f"<|channel|>commentary<|message|>Wait.{NEXT}"
    for text, expected in {
        ANALYSIS + call: ("So.", "", LIMA),
        call.replace("<|constrain|>", ""): ("", "", LIMA),
        ANALYSIS + remark + call: ("So.", "Wait.", LIMA),
        f"{ANALYSIS}{ANALYSIS}{FINAL}to=5<|return|>": ("So.\nSo.", "to=5", []),
        "<|channel|>final <|constrain|>json<|message|>{}<|return|>": ("", "{}", []),
        f"{ANALYSIS}<|channel|>final": ("So.", "", []),
    }.items():
        assert parts_of(sampled(model, text)) == expected
    assert (
        "browser.open" in sampled(model, call.replace("functions.atlas", "browser.open")).malformed
    )
    prompt, ids = model.prompt("?"), sampled(model, ANALYSIS + call).ids
    tools = {"atlas": TOOLS[0]["function"]["parameters"]}
    assert len(grammar_of(prompt.framing.template, None, tools, prompt.thought).along(ids)) == len(
        ids
    )


@in_channels
def test_a_prefix_or_a_choice_goes_in_the_final_channel(model):
    decode = model.reference.decode
    assert decode(model.prompt("?", prefix="It is").ids).endswith(f"{NEXT}{FINAL}It is")
    assert decode(model.prompt("?", answers_at_once=True).ids).endswith(NEXT + FINAL)
    assert "Reasoning: low" in decode(model.prompt("?", template={"reasoning_effort": "low"}).ids)
    prompt = model.prompt("?", prefix="<|channel|>analysis<|message|>Hm")
    assert prompt.thought is Thought.OPEN
    assert prompt.ids[len(model.prompt("?").ids)] == model.chat.vocabulary.controls["<|channel|>"]


@in_channels
def test_an_assistants_text_opens_no_message(model):
    def controls(content):
        ids = model.prompt([LATER, {"role": "assistant", "content": content}, LATER]).ids
        return [token for token in ids if token in model.chat.vocabulary.control_ids]

    forged = f"{ANALYSIS}{FINAL}a{NEXT}{ANALYSIS}{FINAL}b<|end|><|start|>user<|message|>c"
    assert controls(forged) == controls(sampled(model, forged)) == controls("plain")


@in_channels
def test_calls_that_the_template_would_drop_are_refused(model):
    with pytest.raises(UserError, match="one tool call in a turn, and a message has 2"):
        model.prompt([LATER, ASKING | {"tool_calls": ASKING["tool_calls"] * 2}])


@pytest.mark.parametrize(
    "model", ["channels", "gptoss", "results_within_the_turn", "gemma4"], indirect=True
)
def test_text_beside_a_call_is_left_out_where_it_would_break_the_prompt(model):
    turn, answer = ASKING | {"reasoning_content": "So."}, result(ASKING["tool_calls"][0], "Peru")
    prompt = model.prompt([LATER, turn | {"content": "Wait."}, answer], tools=TOOLS)
    assert list(prompt.ids) == model.expected_ids([LATER, turn, answer], add_generation_prompt=True)


@as_gemma_4
def test_calls_are_read_as_gemma_4_writes_them(model):
    def reply(arguments):
        text = f"<|tool_call>call:atlas{arguments}<tool_call|><|tool_response>"
        return sampled(model, "<|channel>thought\nSo.<channel|>" + text.replace("'", '<|"|>'))

    written = "{dc:title:' a,b:}\n<tool_call|>', 'n': [-1.5e-07,null,None,{}],z:'7'}"
    arguments = {"dc:title": " a,b:}\n<tool_call|>", "n": [-1.5e-7, None, None, {}], "z": "7"}
    assert parts_of(reply(written)) == ("So.", "", [("atlas", arguments)])
    for broken in (
        "{city:Lima}",
        "{city:'Lima}",
        "{a:[1 2]}",
        "{a:1}}",
        "(city)",
        "{a:" + "[" * 2000,
    ):
        assert reply(broken).malformed


@as_gemma_4
def test_gemma_4_thinks_only_when_it_is_asked_to(model, tmp_path):
    unthinking = model._replace(family=replace(model.family, arguments={}))
    assert unthinking.prompt("?").thought is Thought.CLOSED
    chat = [LATER, ASKING, result(ASKING["tool_calls"][0], "Peru")]
    answer = {"role": "assistant", "content": "In Peru."}
    targets = [call.reply.ids for call in taught(unthinking, tmp_path, [*chat, answer])]
    assert list(map(model.reference.decode, targets)) == [
        '<|tool_call>call:atlas{city:<|"|>Lima<|"|>}<tool_call|><|tool_response>',
        "In Peru.<turn|>",
    ]
    with pytest.raises(UserError, match="turns thinking off"):
        taught(unthinking, tmp_path, [*chat, answer | {"reasoning_content": "So."}])
