"""Chat files for a warm start, in the layouts that people publish."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from jaxagents import UserError
from jaxagents.data.conversations import read_conversations

ASKED, ANSWERED = {"role": "user", "content": "Peru?"}, {"role": "assistant", "content": "Lima"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ATLAS = {"name": "atlas", "parameters": CITY}
CALL = {"name": "atlas", "arguments": {"city": "Lima"}}
AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}


@pytest.fixture
def read(tmp_path):
    def one_row(row):
        (tmp_path / "chats.jsonl").write_text(json.dumps(row))
        (conversation,) = read_conversations(str(tmp_path / "chats.jsonl"))
        return conversation

    return one_row


def shared(*pairs):
    return [{"from": speaker, "value": text} for speaker, text in pairs]


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [
                ASKED,
                {"role": "assistant", "tool_calls": [{"type": "function", "function": AS_TEXT}]},
                {"role": "tool", "content": "Yes"},
                ANSWERED,
            ],
            "tools": [{"type": "function", "function": ATLAS}],
        },
        {
            "messages": [
                ASKED,
                {"role": "assistant", "content": None, "function_call": AS_TEXT},
                {"role": "function", "content": "Yes"},
                ANSWERED,
            ],
            "functions": [ATLAS],
        },
        {
            "prompt": [ASKED, {"role": "assistant", "content": "", "tool_calls": [CALL]}],
            "completion": [
                {"role": "tool", "content": [{"type": "text", "value": "Yes"}]},
                ANSWERED,
            ],
            "tools": [json.dumps({"type": "function", **ATLAS})],
        },
        {
            "conversations": shared(
                ("human", "Peru?"),
                ("function_call", json.dumps(CALL)),
                ("observation", "Yes"),
                ("gpt", "Lima"),
            ),
            "tools": json.dumps([ATLAS]),
        },
    ],
)
def test_a_tool_loop_reads_alike_in_every_layout(read, row):
    conversation = read(row)
    asked, calling, result, answered = conversation.messages
    (call,) = calling["tool_calls"]
    assert (asked, answered, calling["content"], call["function"]) == (ASKED, ANSWERED, "", CALL)
    assert result == {"role": "tool", "content": "Yes", "tool_call_id": call["id"]}
    assert conversation.tools == [{"type": "function", "function": ATLAS}]
    assert conversation.taught == [1, 3]


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "Andes"},
        {"thinking": "Andes"},
        {"content": [{"type": "thinking", "thinking": "Andes"}, {"type": "text", "text": "Lima"}]},
        {"content": [{"type": "reasoning", "text": "Andes"}, "Li", {"text": "ma", "image": None}]},
    ],
)
def test_a_thought_is_kept(read, fields):
    messages = read({"messages": [ASKED, ANSWERED | fields]}).messages
    assert messages[1] == ANSWERED | {"reasoning_content": "Andes"}


def test_a_system_column_opens_the_chat_and_indentation_stays(read):
    row = {"conversations": shared(("human", "f?"), ("gpt", "  a\n  b")), "system": "Be terse."}
    assert [m["content"] for m in read(row).messages] == ["Be terse.", "f?", "  a\n  b"]


@pytest.mark.parametrize(
    ("first", "row", "taught"),
    [
        ({"weight": 0}, {}, [3]),
        ({"weight": 1.0}, {}, [1, 3]),
        ({"training": False}, {}, [3]),
        ({}, {"label": False}, []),
        ({}, {"label": "FALSE"}, []),
        ({}, {"label": True}, [1, 3]),
        ({}, {"label": "geography"}, [1, 3]),
    ],
)
def test_turns_that_are_marked_as_bad_are_not_taught(read, first, row, taught):
    assert read({"messages": [ASKED, ANSWERED | first, ASKED, ANSWERED], **row}).taught == taught


@pytest.mark.parametrize(
    ("turn", "row", "cause"),
    [
        ({}, {"chosen": [ASKED], "rejected": [ASKED]}, "'rejected' holds a preference"),
        ({}, {"label": 0}, "'label' is 0"),
        ({}, {"images": ["a.png"]}, "'images'"),
        ({}, {"chat_template_kwargs": {"enable_thinking": False}}, "role.template_args"),
        ({}, {"tools": [{"type": "code_interpreter"}]}, "'tools' is not a list of tools"),
        ({"weight": 0.5}, {}, "'weight' must be 0 or 1"),
        ({"role": "narrator"}, {}, "'narrator'"),
        ({"content": [{"type": "image_url", "image_url": {}}]}, {}, "'image_url'"),
        ({"tool_calls": [{"arguments": {}}]}, {}, "no `name`"),
        ({"tool_calls": [CALL | {"arguments": "city=Lima"}]}, {}, "not a JSON object"),
        ({"tool_calls": [CALL | {"arguments": {"n": float("nan")}}]}, {}, "NaN"),
    ],
)
def test_what_cannot_be_taught_is_refused_by_name(read, turn, row, cause):
    with pytest.raises(UserError, match=f"line 1.*{cause}"):
        read({"messages": [ASKED, ANSWERED | turn], **row})


def calling(name, schema, arguments):
    turn = ANSWERED | {"tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    parameters = {"type": "object", "properties": schema}
    return {"messages": [ASKED, turn], "tools": [{"name": name, "parameters": parameters}]}


def test_parquets_padding_is_not_taught_and_a_null_in_json_is(read, tmp_path):
    rows = [
        calling("a", {"n": {"type": "integer"}}, {"n": 4}),
        calling("b", {"n": {"type": "number", "default": 1}, "m": {"type": "string"}}, {"n": 0.5}),
        calling("c", {"m": {"type": "string"}}, {"m": "x"}),
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "chats.parquet")
    for row, padded in zip(rows, read_conversations(str(tmp_path / "chats.parquet")), strict=True):
        assert json.dumps(padded[1:], sort_keys=True) == json.dumps(read(row)[1:], sort_keys=True)
    plain = read(calling("a", {"n": {"default": None}}, {"n": None}))
    assert plain.messages[1]["tool_calls"][0]["function"]["arguments"] == {"n": None}
    assert plain.tools[0]["function"]["parameters"]["properties"] == {"n": {"default": None}}
