"""The parts that a prompt is made of."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

from jaxagents.text.thoughts import THINK, THOUGHT_FIELDS
from jaxagents.types.errors import BadParameter, UserError
from jaxagents.types.tree import Passage, Reply


@dataclass(frozen=True)
class Trimmable:
    """Holds text that may lose its end if the prompt is too long."""

    text: str
    max_tokens: int | None = None

    def at_most(self, cap: int) -> int:
        """Returns how many tokens it keeps when the prompt allows each such part `cap`."""
        return cap if self.max_tokens is None else min(cap, self.max_tokens)


@dataclass(frozen=True)
class Fields:
    """Holds a message's thought, tool calls and name. It is the last part, and has no text."""

    as_json: str

    def read(self) -> dict[str, Any]:
        """Returns a new copy of the fields."""
        return json.loads(self.as_json)

    def __str__(self) -> str:
        return ""


@dataclass(frozen=True)
class Marked:
    """Holds text in which the tags of a thought or a tool call become the model's own tokens.

    Only the whole text of an assistant's message is of this kind. It still cannot open a turn.
    """

    text: str

    def __str__(self) -> str:
        return self.text


Part = str | Reply | Trimmable | Marked | Fields
Message = tuple[str, tuple[Part, ...]]
"""This is a speaker (system, user, assistant or tool) and what it says."""

# Each turn of a chat goes through all its messages again, so the checks on them are the quick ones.
_MAPPINGS, _NESTS = (dict, Mapping), (list, tuple)
_BETWEEN_CELLS = " | "


def trimmable(material: Any, max_tokens: int | None = None) -> list[Part]:
    """Marks text that may lose its end if the prompt is too long. The longest is cut first.

    Args:
        material: A string or a passage, or a list of them, which gives a line for each. So does
            each row of a table, and each entry of a dict. Each line is cut on its own.
        max_tokens: A cap on each line, which holds even when the prompt fits.

    Returns:
        Parts to put in a prompt, or in a message's content.

    Example:
        passages = await team.search(task.question)
        answer = await team.ask("reader", trimmable(passages), "\\n\\n", task.question)
    """
    if not _has_items(material):
        return [Trimmable(str(material), max_tokens)]
    items = material.items() if isinstance(material, Mapping) else material
    lines = [line for item in items for line in _lines(item)]
    return _joined("\n", [[Trimmable(line, max_tokens)] for line in lines])


def _has_items(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _lines(item: Any) -> list[str]:
    """Returns one line for a value or a row, and a line for each in a list of passages."""
    if not _has_items(item):
        return [str(item)]
    cells = [f"{k}: {v}" for k, v in item.items()] if isinstance(item, Mapping) else list(item)
    if all(isinstance(cell, Passage) for cell in cells):
        return list(map(str, cells))
    return [_BETWEEN_CELLS.join("" if cell is None else str(cell) for cell in cells)]


def _joined(separator: str, groups: Iterable[list[Any]]) -> list[Any]:
    return [part for group in groups for part in (separator, *group)][1:]


def chat_messages_in(prompt: Iterable[Any]) -> list[Any]:
    """Returns a prompt's chat messages as one flat list, which is empty if it is made of parts."""
    items = _flatten(prompt)
    has_messages = any(isinstance(item, _MAPPINGS) or hasattr(item, "model_dump") for item in items)
    return items if has_messages else []


def as_messages(prompt: Iterable[Any], system: str = "") -> tuple[Message, ...]:
    """Returns a prompt as messages. Parts become one user message, and chat messages stay."""
    messages = list(map(_message, chat_messages_in(prompt))) or [("user", _parts(prompt))]
    if system and messages[0][0] != "system":
        messages.insert(0, ("system", (system,)))
    return tuple(messages)


def _message(item: Any) -> Message:
    if hasattr(item, "model_dump"):  # As OpenAI's client returns it.
        item = item.model_dump()
    speaker = item.get("role") if isinstance(item, _MAPPINGS) else None
    if not (isinstance(speaker, str) and ("content" in item or "tool_calls" in item)):
        raise UserError("A prompt is either parts, or messages with a 'role' and a 'content'.")
    content = item.get("content")
    if speaker == "assistant" and _is_written_out(content):
        parts: tuple[Part, ...] = (Marked(text_of(content)),)
    else:
        parts = _parts([] if content is None else [content])
    if len(item) > 2 or "content" not in item or (isinstance(content, Reply) and content.calls):
        parts += _fields(item, parts)
    return "system" if speaker == "developer" else speaker, parts


def _is_written_out(content: Any) -> bool:
    """Says whether a message's content is one string, or a list of OpenAI's typed parts."""
    if isinstance(content, list):
        return all(isinstance(part, _MAPPINGS) for part in content)
    return isinstance(content, str)


def _fields(item: Mapping[str, Any], parts: tuple[Part, ...]) -> tuple[Fields, ...]:
    for key in filter(item.get, ("audio", "function_call")):
        raise BadParameter("messages", f"cannot hold `{key}`")
    fields = {key: str(item[key]) for key in ("name", "tool_call_id") if item.get(key)}
    for thought in (item.get(key) for key in THOUGHT_FIELDS):
        if thought and isinstance(thought, str):
            fields.setdefault("reasoning_content", thought)
    sampled = [call for part in parts if isinstance(part, Reply) for call in part.calls]
    calls = item.get("tool_calls") or (sampled if item["role"] == "assistant" else ())
    try:
        tool_calls = {"tool_calls": list(map(tool_call, calls))} if calls else {}
        return (Fields(json.dumps(fields | tool_calls)),) if fields or calls else ()
    except (TypeError, KeyError, AttributeError, ValueError):
        problem = "has a tool call without a function's name and a JSON object of arguments"
        raise BadParameter("messages", problem) from None


def tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a call with its arguments as an object, as templates take them, and not as text."""
    name, given = call["function"]["name"], call["function"].get("arguments") or {}
    arguments = {**(json.loads(given) if isinstance(given, str) else given)}
    function = {"name": str(name), "arguments": arguments}
    return {
        **({"id": str(call["id"])} if call.get("id") else {}),
        "type": "function",
        "function": function,
    }


def short_id(text: str) -> str:
    """Returns an id for a tool call, of the nine letters or digits that Mistral demands."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


def is_short_id(value: Any) -> bool:
    """Says whether every template takes this as the id of a tool call."""
    return isinstance(value, str) and bool(re.fullmatch("[A-Za-z0-9]{9}", value))


def _flatten(items: Iterable[Any]) -> list[Any]:
    flat = []
    for item in items:
        if not isinstance(item, _NESTS):
            flat.append(item)
        elif _is_table(item):
            flat += _joined("\n", (_joined(_BETWEEN_CELLS, map(_cell, row)) for row in item))
        else:
            flat += _flatten(item)
    return flat


def _is_table(rows: list | tuple) -> bool:
    """Says whether these are rows of values. Rows with spacing, as `["\\n- ", name]`, are parts."""
    return (
        bool(rows)
        and isinstance(rows[0], _NESTS)
        and all(isinstance(row, _NESTS) and len(row) > 1 for row in rows)
        and all(isinstance(cell, str | Number | Reply | None) for row in rows for cell in row)
        and not all(any(isinstance(c, str) and c != c.strip() for c in row) for row in rows)
    )


def _cell(value: Any) -> list[Part]:
    return [] if value is None else [value if isinstance(value, Reply) else str(value)]


def _parts(items: Iterable[Any]) -> tuple[Part, ...]:
    return tuple([part if isinstance(part, Part) else _text(part) for part in _flatten(items)])


def text_of(content: Any) -> str:
    """Returns the text of a message's content in OpenAI's form."""
    return "".join(map(str, _parts([] if content is None else [content])))


def _text(value: Any) -> str:
    if isinstance(value, _MAPPINGS) and "type" in value:
        if value["type"] == "text" and isinstance(value.get("text"), str):
            return value["text"]
        if value["type"] == "thinking" and "thinking" in value:  # As Mistral and Anthropic send it.
            return THINK.around(text_of(value["thinking"]))
        raise BadParameter(
            "messages", f"can hold only text, and has a part of type {value['type']!r}"
        )
    if not isinstance(value, Passage | int | float):
        raise UserError(
            f"A prompt cannot hold a {type(value).__name__}. "
            "Use text, numbers, replies, passages, trimmable(...) or lists of them."
        )
    return str(value)
