"""Reads a row of a chat file as a conversation that a warm start can teach.

It knows the layouts of OpenAI, TRL and ShareGPT. A field that would change what is taught is either
used, or refused by name.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxagents.data.formats.record import Record
from jaxagents.data.formats.sources import read_records
from jaxagents.text.prompts import short_id
from jaxagents.text.thoughts import THOUGHT_FIELDS

_CHATS = ("messages", "conversations", "conversation")
_SPEAKER, _CONTENT = ("role", "from"), ("content", "value", "text", "refusal")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
}
_TURN_SWITCHES = ("weight", "loss", "train", "training")
_ROW_SWITCHES = ("label", "kto_tag")
_PREFERENCES = (
    "holds a preference, and a warm start only imitates. Put the chosen chat in `messages`"
)
_NOT_TEXT = "holds something other than text"
_REFUSED_IN_A_ROW = {
    **dict.fromkeys(("rejected", "rejected_response", "non_preferred_output"), _PREFERENCES),
    **dict.fromkeys(("image", "images", "audio", "audios", "video", "videos"), _NOT_TEXT),
    "chat_template_kwargs": "is for the template. Remove it, and set role.template_args",
    "documents": "is for the template. Put the documents in a message",
}
_REFUSED_IN_A_TURN = {
    **dict.fromkeys(("audio", "images"), _NOT_TEXT),
    **dict.fromkeys(("train_detail", "training_detail"), "teaches part of a turn, which we cannot"),
    "loss_scale": "weighs a turn. Use a `weight` of 0 or 1",
}


class Conversation(NamedTuple):
    """Holds one chat, with its messages and tools in OpenAI's form."""

    where: str
    role: str
    """This is the team's role that the chat is for, or nothing."""
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    taught: list[int]
    """These are the indices of the assistant's turns that carry loss."""


def read_conversations(source: str) -> Iterator[Conversation]:
    """Returns the chats of a file or a hub set."""
    return map(_conversation, read_records(source, (*_CHATS, "completion")))


def _conversation(record: Record) -> Conversation:
    _refuse(record, _REFUSED_IN_A_ROW)
    field, turns = _turns(record)
    # Parquet gives each message and each call every key that any other has, with a null in it.
    padded = any(_role(turn) == "user" and turn.has("tool_calls") for turn in turns)
    tools = _tools(record, padded)
    messages: list[dict[str, Any]] = []
    untaught = set()
    for turn in turns:
        message = _message(turn, tools if padded else None)
        if _role(turn) == "call" and messages and messages[-1]["role"] == "assistant":
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
        if not all(_is_on(turn, name) for name in turn.present(_TURN_SWITCHES)):
            untaught.add(len(messages) - 1)
    _pair_results_with_calls(messages)
    replies = [n for n, message in enumerate(messages) if n and message["role"] == "assistant"]
    if not replies:
        raise record.error(field, "has no assistant turn after a prompt")
    taught = [index for index in replies if index not in untaught] if _is_wanted(record) else []
    return Conversation(record.where, record.text(record.first(["role"])), messages, tools, taught)


def _turns(record: Record) -> tuple[str, list[Record]]:
    """Returns the field that holds a row's chat, and its turns, with a `system` column's first."""
    if field := record.first(_CHATS):
        turns = _listed(record, field)
        if record.first(["completion"]) and not (turns and _role(turns[-1]) == "assistant"):
            turns += _listed(record, "completion", "assistant")
    elif record.has(field := "completion"):
        turns = _listed(record, "prompt", "user") + _listed(record, field, "assistant")
    else:
        raise record.missing(_CHATS[0])
    if column := record.first(("system", "system_prompt")):
        system = record.text(column)
        if not (turns and _role(turns[0]) == "system"):
            turns.insert(0, Record(record.where, {"role": "system", "content": system}))
        elif _content(turns[0])[0].strip() != system.strip():
            raise record.error(column, "differs from the chat's own system message. Keep one")
    return field, turns


def _listed(record: Record, field: str, speaker_of_text: str = "") -> list[Record]:
    """Returns a field's messages. Plain text there is one message, if a speaker is given for it."""
    if (value := record.get(field)) is None:
        raise record.missing(field)
    if speaker_of_text and not isinstance(value, list):
        value = [{"role": speaker_of_text, "content": value}]
    elif not isinstance(value := record.structure(field), list):
        raise record.error(field, "is not a list of messages")
    if not all(isinstance(message, dict) for message in value):
        raise record.error(field, "is not a list of messages")
    return [Record(f"{record.where}, in {field!r}", message) for message in value]


def _role(turn: Record) -> str:
    field = turn.first(_SPEAKER) or "role"
    if not (name := turn.text(field).strip().lower()):
        raise turn.missing(field)
    if name not in _ROLES:
        raise turn.error(field, f"names {name[:40]!r}, and not system, user, assistant or tool")
    return _ROLES[name]


def _message(turn: Record, padded_tools: list[dict[str, Any]] | None) -> dict[str, Any]:
    """Returns one turn in OpenAI's form. `padded_tools` are given if its nulls are padding."""
    _refuse(turn, _REFUSED_IN_A_TURN)
    role = _role(turn)
    if role == "call":  # ShareGPT gives the calls a turn of their own, as JSON.
        calls = _calls(turn, turn.first(_CONTENT) or "value", padded_tools)
        return {"role": "assistant", "content": "", "tool_calls": calls}
    content, thought = _content(turn)
    message: dict[str, Any] = {"role": role, "content": content}
    message |= {key: turn.text(key) for key in ("name", "tool_call_id") if turn.first([key])}
    if thought := thought or turn.text(turn.first(THOUGHT_FIELDS)):
        message["reasoning_content"] = thought
    field = turn.first(("tool_calls", "function_call"))
    if field and (calls := _calls(turn, field, padded_tools)):
        message["tool_calls"] = calls
    elif not (content or thought or turn.present(_CONTENT)):
        raise turn.missing("content")
    return message


def _content(turn: Record) -> tuple[str, str]:
    """Returns a turn's text, and the thought among its typed parts."""
    field = turn.first(_CONTENT) or "content"
    value = turn.get(field)
    if not isinstance(value, list | dict):
        return turn.text(field), ""
    texts: dict[str, list[str]] = {"text": [], "thinking": []}
    for given in value if isinstance(value, list) else [value]:
        part = Record(turn.where, given if isinstance(given, dict) else {"text": given})
        kind = part.text("type").removeprefix("input_").removeprefix("output_") or "text"
        kind = "thinking" if kind == "reasoning" else kind
        if kind not in texts:
            raise turn.error(field, f"holds a part of type {kind[:40]!r}, and not text")
        if not part.present((*_CONTENT, "thinking")):
            raise turn.error(field, f"holds {repr(given)[:60]}, and not text")
        inner = part.get("thinking") if kind == "thinking" else None
        texts[kind].append(_content(Record(turn.where, {"text": inner}) if inner else part)[0])
    # A template that takes parts joins them with nothing between.
    return "".join(texts["text"]), "".join(texts["thinking"])


def _calls(turn: Record, field: str, padded_tools: list[dict[str, Any]] | None) -> list[dict]:
    value = turn.structure(field)
    calls = []
    for given in value if isinstance(value, list) else [value]:
        if not isinstance(given, dict):
            raise turn.error(field, "is not a tool call, with a `name` and `arguments`")
        call = Record(f"{turn.where}, in {field!r}", given)
        function = Record(call.where, given.get("function") or given)
        if not isinstance(function.values, dict) or not (name := function.text("name")):
            raise turn.error(field, "has a tool call with no `name`")
        key = function.first(("arguments", "parameters", "args", "input")) or "arguments"
        arguments = function.structure(key) or {}
        if not isinstance(arguments, dict):
            raise function.error(key, "is not a JSON object")
        if padded_tools is not None and not isinstance(function.get(key), str):
            arguments = _unpadded_arguments(arguments, name, padded_tools)
        try:
            json.dumps(arguments, allow_nan=False)
        except (TypeError, ValueError):
            raise function.error(key, "holds a value that JSON cannot, such as NaN") from None
        function_call = {"name": name, "arguments": arguments}
        calls.append({"id": call.text("id"), "type": "function", "function": function_call})
    return calls


def _unpadded_arguments(arguments: dict, name: str, tools: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns arguments as they were before Parquet gave all calls the same keys and types."""
    functions = (tool["function"] for tool in tools)
    schema: dict = next((f.get("parameters", {}) for f in functions if f["name"] == name), {})
    kept = {}
    for key, value in arguments.items():
        declared = schema.get("properties", {}).get(key)
        if isinstance(value, float) and isinstance(declared, dict):
            value = int(value) if declared.get("type") == "integer" else value
        if value is not None or key in schema.get("required", ()):
            kept[key] = _without_nulls(value)
    return kept


def _tools(record: Record, padded: bool) -> list[dict[str, Any]]:
    if not (field := record.first(("tools", "functions"))):
        return []
    listed = record.structure(field)
    tools = []
    for given in listed if isinstance(listed, list) else [listed]:
        tool = Record(record.where, {field: given}).structure(field)  # Each may be JSON text.
        function = tool.get("function") or tool if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise record.error(field, "is not a list of tools, each with a `name`")
        # A schema has no use for a null, except as a value that it states.
        function = _without_nulls(function, () if padded else ("default", "const"))
        if function.get("type") == "function":
            del function["type"]
        if "parameters" in function:
            function["parameters"] = Record(record.where, function).structure("parameters")
        tools.append({"type": "function", "function": function})
    return tools


def _without_nulls(value: Any, except_under: tuple[str, ...] = ()) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item, except_under) for item in value]
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if value[key] is not None or key in except_under)
    return {key: _without_nulls(value[key], except_under) for key in kept}


def _pair_results_with_calls(messages: list[dict[str, Any]]) -> None:
    """Gives each call an id, and each result that has none the id of the next open call."""
    waiting: list[str] = []
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            for number, call in enumerate(calls):
                call["id"] = call["id"] or short_id(repr((index, number, call["function"])))
            waiting = [call["id"] for call in calls]
        elif message["role"] == "tool" and waiting:
            answered = message.setdefault("tool_call_id", waiting[0])
            waiting = [call_id for call_id in waiting if call_id != answered]


def _is_wanted(record: Record) -> bool:
    """Says whether a row is a good example, by its `weight` and by a label as KTO has them."""
    for name in record.present(_ROW_SWITCHES):
        label = str(record.get(name)).strip().lower()
        if label in ("0", "0.0"):
            raise record.error(name, "is 0. Write false to leave the chat out, or drop the field")
        if label == "false":
            return False
    return _is_on(record, "weight")


def _is_on(record: Record, name: str) -> bool:
    value = str(record.get(name)).strip().lower().removesuffix(".0")
    if value not in ("none", "0", "1", "true", "false"):
        raise record.error(name, f"must be 0 or 1, and is {value[:40]}")
    return value not in ("0", "false")


def _refuse(record: Record, reasons: dict[str, str]) -> None:
    for name in record.present(reasons):
        if record.structure(name):
            raise record.error(name, reasons[name])
