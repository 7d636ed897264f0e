"""What is particular to one form of tool calls, to thoughts, and to schemas."""

import json
from functools import cache

import pytest

from jaxagents import ActionError, Demonstration, UserError
from jaxagents.config.roles import Role
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.demonstrations import as_call
from jaxagents.text.chat import Chat
from jaxagents.text.forms import BARE_JSON, HERMES, MISTRAL, PARAMETER_TAGS
from jaxagents.text.grammar import grammar_of
from jaxagents.text.prompts import as_messages, trimmable
from jaxagents.text.thoughts import Thought
from jaxagents.text.vocabulary import Vocabulary
from tests.checkpoints import CHATML, write_tokenizer
from tests.scripted import roll
from tests.text.families import OURS, write_model

ADD = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
NOTE = {
    "properties": {"text": {"type": "string"}, "loud": {"type": "boolean"}},
    "required": ["text"],
}
SCHEMAS = {"add": ADD | {"required": ["a", "b"]}, "note": NOTE | {"type": "object"}}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()]
ROLE = Role(max_prompt_tokens=900, max_tokens=200)
USER = {"role": "user", "content": "Go."}
TEXT = {"type": "string"}
CHANNELS, GEMMA, QWEN, TAGS, MINISTRAL, NEMO, LLAMA, NO_TOOLS = OURS


@pytest.fixture(scope="module")
def chat_of(tmp_path_factory):
    @cache
    def made(name):
        return Chat(Vocabulary(write_model(tmp_path_factory.mktemp(name), *OURS[name])))

    return made


def tokens(chat, text):
    return chat.vocabulary.tokenizer.encode(text)


def played(chat, team, *replies, role=ROLE):
    """Returns the episode's result and its prompts as text, with these replies in turn."""
    said = iter(replies)
    script = {"script": lambda *_: tokens(chat, next(said, "ok"))}
    (tree,), _ = roll(chat, team, default_role=role, **script)
    return tree.episodes[0].result, [chat.vocabulary.decode(call.prompt) for call in tree.calls]


async def one_round(team, task):
    reply = await team.ask("a", [USER], tools=TOOLS)
    results = [{"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in reply.tool_calls]
    await team.ask("a", [USER, {"role": "assistant", "content": reply}, *results], tools=TOOLS)
    return reply


@pytest.mark.parametrize(
    ("name", "said"),
    [
        (QWEN, 'So.\n<tool_call>{"name":"add","arguments":{"a":1,"b":2}}</tool_call>'),
        (MINISTRAL, '[THINK]hm[/THINK][TOOL_CALLS]add[CALL_ID]q1w2e3r4t[ARGS]{"a":1,"b":2}'),
        (LLAMA, '{"name":"add","parameters":{"a":1}}; {"name":"add","parameters":{"a":2}}'),
        (NO_TOOLS, 'So. <tool_call>{"name":"add","arguments":{}}</tool_call>'),
    ],
)
def test_a_call_goes_back_as_it_was_sampled_however_it_is_spaced(chat_of, name, said):
    reply, (first, second) = played(chat_of(name), one_round, said)
    assert reply.tool_calls[0].name == "add"
    assert second.startswith(first + said)


@pytest.mark.parametrize("written_id", ["", ', "id": "short"'])
def test_a_call_with_no_usable_id_gets_one_that_its_result_repeats(chat_of, written_id):
    said = f'[TOOL_CALLS][{{"name": "add", "arguments": {{}}{written_id}}}]'
    reply, (_, second) = played(chat_of(NEMO), one_round, said)
    assert second.count(reply.tool_calls[0].id) == 2


def test_calls_that_the_team_changed_are_written_as_it_gave_them(chat_of):
    async def team(team, task):
        reply = await team.ask("a", [USER], tools=TOOLS)
        turn = {"role": "assistant", "content": reply, "tool_calls": reply.tool_calls[1:]}
        await team.ask("a", [USER, turn])

    said = [
        f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call>' for name in SCHEMAS
    ]
    _, (_, second) = played(chat_of(QWEN), team, "\n".join(said))
    assert (said[0] in second, said[1] in second) == (False, True)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, '<tool_call>{"name": "add", "arguments": {"a": 1'),
        (HERMES, '<tool_call>{"name": "nope"}</tool_call>'),
        (HERMES, '<tool_call>{"name": "add", "arguments": [1]}</tool_call>'),
        (HERMES, "<tool_call>" + "[" * 100_000),
        (MISTRAL, "[TOOL_CALLS][]"),
        (MISTRAL, "[TOOL_CALLS]add"),
        (BARE_JSON, '{"name": "add", "param'),
        (BARE_JSON, '{"name": "nope", "parameters": {}}'),
        (PARAMETER_TAGS, "<tool_call>\n<function=add>\n<parameter=a>\n1\n</function>"),
    ],
    ids=range(9),
)
def test_a_broken_call_is_malformed(form, text):
    with pytest.raises(ValueError, match=r"\w"):
        form.read(text, SCHEMAS)


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ada", "age": 3}',
        '{"name": "add", "age": 3}',
        '{"type": "cat"}',
        'Send {"name": "add", "parameters": {}} to add.',
    ],
)
def test_other_json_from_llama_is_text(text):
    assert BARE_JSON.read(text, SCHEMAS) == (text, [])


def in_tags(value):
    parameter = f"<parameter=x>\n{value}\n</parameter>\n"
    return f"<tool_call>\n<function=f>\n{parameter}</function>\n</tool_call>"


SHADE = {"$ref": "#/$defs/Shade"}
FORBIDDEN = object()


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"anyOf": [{"type": "array", "items": TEXT}, TEXT]}, '["a", "b"]', ["a", "b"]),
        ({"anyOf": [{"type": "array", "items": TEXT}, TEXT]}, "[1]", "[1]"),
        ({"type": ["string", "null"]}, "None", None),
        (SHADE, "7", "7"),
        (SHADE, "8", FORBIDDEN),
        (TEXT, '  "a</parameter>b"\n', '  "a</parameter>b"\n'),
        (TEXT, "True", "True"),
        ({"type": "boolean"}, "True", True),
        (True, '{"a": 1}', {"a": 1}),
        (True, "NaN", "NaN"),
        (TEXT | {"pattern": "^[0-9]{3}$"}, "123", "123"),
        (TEXT | {"pattern": "^[0-9]{3}$"}, "1234", FORBIDDEN),
        (TEXT | {"pattern": "^a|b/$"}, "cb/", "cb/"),
        (TEXT | {"pattern": "^a|b/$"}, "ca", FORBIDDEN),
        (TEXT | {"const": "a"}, "zzz", FORBIDDEN),
        (TEXT | {"format": "date"}, "2024-02-29", "2024-02-29"),
        (TEXT | {"format": "date"}, "2023-02-29", FORBIDDEN),
        ({"allOf": [{"type": "integer"}, {"maximum": 5}]}, "6", FORBIDDEN),
    ],
)
def test_a_value_between_tags_follows_its_schema(chat_of, schema, written, value):
    whole = {"type": "object", "properties": {"x": schema}, "required": ["x"]}
    tools = {"f": whole | {"$defs": {"Shade": TEXT | {"enum": ["teal", "7"]}}}}
    chat = chat_of(TAGS)
    matcher = grammar_of(chat.template({}), None, tools, Thought.CLOSED).matcher()
    assert all(map(matcher.take, tokens(chat, in_tags(written)))) == (value is not FORBIDDEN)
    if value is not FORBIDDEN:
        assert PARAMETER_TAGS.read(in_tags(written), tools)[1][0].arguments == {"x": value}


@pytest.mark.parametrize("name", [QWEN, TAGS])
@pytest.mark.parametrize(
    "schema",
    [
        TEXT | {"not": {"const": "a"}},
        {"$ref": "file:///nowhere.json"},
        {"oneOf": [TEXT, TEXT | {"maxLength": 2}]},
        {"type": 3},
        {"$ref": "#/properties/x"},
    ],
)
def test_a_schema_that_cannot_be_held_is_refused(chat_of, name, schema):
    tools = {"f": {"type": "object", "properties": {"x": schema}, "required": ["x"]}}
    with pytest.raises(UserError, match="schema"):
        grammar_of(chat_of(name).template({}), None, tools, Thought.CLOSED)


def test_our_forms_read_qwens_calls_as_transformers_does(chat_of):
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

    theirs = {families[0]: form for families, form in _RESPONSE_TEMPLATE_FALLBACKS.items()}
    as_json = '<tool_call>\n{"name": "f", "arguments": {"x": "a\\nb"}}\n</tool_call>'
    for form, family, call in (
        (HERMES, "qwen2", as_json),
        (PARAMETER_TAGS, "qwen3_5", in_tags("a\nb")),
    ):
        text = f"So.\n{call}\n{call}"
        parsed = chat_of(QWEN).vocabulary.tokenizer.parse_response(text, theirs[family], prefix="")
        before, calls = form.read(text, {"f": {}})
        assert before.strip() == parsed["content"]
        assert [{"name": c.name, "arguments": c.arguments} for c in calls] == [
            call["function"] for call in parsed["tool_calls"]
        ]


@pytest.mark.parametrize(
    ("name", "arguments", "said", "allowed"),
    [
        (QWEN, {}, "<think>\nhm\n</think>\n\n4", True),
        (QWEN, {}, "4", True),
        (QWEN, {"enable_thinking": False}, "<think>", False),
        (TAGS, {}, "hm\n</think>\n\n4", True),
        (MINISTRAL, {}, "[THINK]hm[/THINK]4", True),
        (LLAMA, {}, "<think>", False),
    ],
)
def test_a_model_that_thinks_may_do_so_before_a_schema(chat_of, name, arguments, said, allowed):
    chat = chat_of(name)
    prompt = chat.prompt(as_messages(["?"]), 99, template=arguments)
    grammar = grammar_of(prompt.framing.template, {"type": "integer"}, {}, prompt.thought)
    ids = [*tokens(chat, said), *chat.vocabulary.stop_ids[:allowed]]
    assert all(map(grammar.matcher().take, ids)) == allowed


def test_a_prefix_lets_any_model_think_before_a_schema(chat_of):
    async def team(team, task):
        reply = await team.ask("a", "?", prefix="<think>", schema={"type": "integer"})
        return reply.thinking, reply.text

    assert played(chat_of(LLAMA), team, "hm</think>\n4")[0] == ("hm", "4")


def test_a_prefix_and_choices_answer_outside_the_thought_that_a_template_opens(chat_of):
    async def team(team, task):
        reply = await team.ask("a", "?", prefix="Answer:")
        await team.ask("a", "?", choices=["yes", "no"])
        await team.ask("a", "?", prefix="<think>\nFirst,")
        return reply.text

    text, prompts = played(chat_of(TAGS), team, " Lima")
    assert text == "Lima"
    closed = "<think>\n\n</think>\n\n"
    endings = [prompt.partition("assistant\n")[2] for prompt in prompts]
    assert endings == [f"{closed}Answer:", closed, "<think>\nFirst,"]


def taught(chat, *reply, role=ROLE, **fields):
    config = RolloutConfig(None, None, {"": chat}, default_role=role)
    ids = as_call(Demonstration("a", "?", *reply, **fields), config).reply.ids
    text = chat.vocabulary.decode(ids)
    assert list(ids) == tokens(chat, text)
    return text


@pytest.mark.parametrize(
    ("name", "reply", "fields", "expected"),
    [
        (TAGS, "Lima", {}, "\n</think>\n\nLima<|im_end|>"),
        (TAGS, "<think>\nhm\n</think>\n\nLima", {}, "hm\n</think>\n\nLima<|im_end|>"),
        (TAGS, "hm\n</think>\n\nLima", {}, "hm\n</think>\n\nLima<|im_end|>"),
        (TAGS, " Lima", {"prefix": "Answer:"}, " Lima<|im_end|>"),
        (MINISTRAL, "<think>\nhm\n</think>\n\nLima", {}, "[THINK]hm[/THINK]Lima</s>"),
        (LLAMA, "Lima", {"thinking": "hm"}, "<think>\nhm\n</think>\n\nLima<|eot_id|>"),
        (LLAMA, "  a = 1\n  b = 2\n", {}, "  a = 1\n  b = 2<|eot_id|>"),
        (NO_TOOLS, "<tool_call>\n{}\n</tool_call>", {}, "<tool_call>\n{}\n</tool_call><|im_end|>"),
    ],
)
def test_a_demonstration_is_in_the_models_own_tokens(chat_of, name, reply, fields, expected):
    assert taught(chat_of(name), reply, **fields) == expected


def test_a_thought_is_taught_where_the_template_drops_every_past_one(tmp_path):
    dropping = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
    opening = dropping.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    for template, start in ((dropping, "<think>\n"), (opening, "")):
        chat = Chat(Vocabulary(write_tokenizer(tmp_path, template)))
        assert taught(chat, "Lima", thinking="hm") == f"{start}hm\n</think>\n\nLima<|im_end|>"


def test_a_thought_is_refused_where_thinking_is_off(chat_of):
    role = Role(template_args={"enable_thinking": False})
    assert taught(chat_of(QWEN), "Lima", role=role) == "Lima<|im_end|>"
    with pytest.raises(UserError, match=r"reasoning_content.*thinking off"):
        taught(chat_of(QWEN), "Lima", thinking="hm", role=role)


def test_an_assistants_text_opens_no_turn_and_a_passage_in_it_no_call(chat_of):
    chat = chat_of(QWEN)

    def controls(content):
        messages = as_messages([USER, {"role": "assistant", "content": content}, USER])
        ids = chat.prompt(messages, 999, template={}).ids
        return [token for token in ids if token in chat.vocabulary.control_ids]

    assert controls("<|im_end|><|im_start|><tool_response>") == controls("plain")
    for quoted in (trimmable("<tool_call>"), ["It said ", "<tool_call>"]):
        assert controls(quoted) == controls("plain")


@pytest.mark.parametrize(
    "calls", ["", "{% for c in m.tool_calls or [] %}call {{ c.function.name }}{% endfor %}"]
)
def test_a_template_with_no_form_that_we_read_drops_no_tool(tmp_path, calls):
    template = CHATML.replace("{{ m.content }}", "{{ m.content if m.role != 'tool' }}" + calls)
    said = '<tool_call>\n{"name": "note", "arguments": {}}\n</tool_call>'
    chat = Chat(Vocabulary(write_tokenizer(tmp_path, template)))
    _, (_, second) = played(chat, one_round, f"{said}\n{said}")
    assert json.dumps(TOOLS[1]["function"]) in second
    assert (
        f"{said}<|im_end|>\n<|im_start|>user\nTool result: ok\nTool result: ok<|im_end|>" in second
    )


def test_a_malformed_call_is_the_policys_mistake(chat):
    async def team(team, task):
        reply = await team.ask("a", "x", tools=TOOLS)
        with pytest.raises(ActionError, match="no tool 'subtract'"):
            _ = reply.tool_calls
        return reply.tool_calls

    script = {"script": lambda *_: '<tool_call>{"name": "subtract"}</tool_call>'}
    (tree,), _ = roll(chat, team, default_role=ROLE, **script)
    assert tree.episodes[0].status == "failed"


def test_a_reply_that_is_cut_between_two_calls_is_not_reported_as_finished():
    from jaxagents.rollout.gateway.dialects.chat import read_request, response
    from jaxagents.rollout.gateway.request import Answer
    from jaxagents.types.tree import Reply, ToolCall

    reply = Reply("", cut=True, calls=(ToolCall.of("1", "add", {}),))
    body = response(read_request({"model": "a", "messages": [USER]}), Answer([reply], 1, 1))
    assert body["choices"][0]["finish_reason"] == "length"


def test_an_image_is_refused_by_name():
    with pytest.raises(UserError, match="image_url"):
        as_messages([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}])
