"""Reads a question that comes as chat messages, in the layouts of verl, TRL and ShareGPT."""

import re
from typing import Any, NamedTuple

from jaxagents.data.formats.record import Record

CHATS = ("messages", "conversations", "conversation")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
}
_SPEAKER = ("role", "from")
_CONTENT = ("content", "value", "text")


class Chat(NamedTuple):
    """Holds the messages that ask a task's question, and the reply that may be its gold."""

    messages: list[dict[str, str]]
    """These end at the user's last message. What follows would give the answer away."""
    reply: Any
    """This is what the assistant's closing message holds, or None if there is no such message."""

    @property
    def question(self) -> str:
        """Returns the user's message, or a transcript if there are several turns."""
        turns = [message for message in self.messages if message["role"] != "system"]
        if len(turns) == 1:
            return turns[0]["content"]
        return "\n\n".join(f"{turn['role'].capitalize()}: {turn['content']}" for turn in turns)


def makes_calls(message: Record) -> bool:
    """Returns whether a message calls tools, so that its text is not all that it says."""
    return bool(message.get("tool_calls") or message.get("function_call"))


def _role_of(value: Any) -> str | None:
    """Returns the usual name of a message's role, or None if the value is no message."""
    if not isinstance(value, dict):
        return None
    message = Record("", value)
    return _ROLES.get(str(message.get(message.first(_SPEAKER) or "role")).strip().lower())


def read_chat(record: Record, field: str) -> Chat | None:
    """Returns the chat in a field, or None if the field holds no messages."""
    value = record.get(field)
    if isinstance(value, str) and re.match(r"""\s*\[[\s\[]*\{\s*["']\w+["']\s*:""", value):
        value = record.structure(field) if value.rstrip().endswith("]") else value
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]  # BFCL keeps a list of messages for each turn.
    if not isinstance(value, list) or not any(roles := list(map(_role_of, value))):
        return None
    if None in roles:
        raise record.error(field, f"holds {repr(value[roles.index(None)])[:60]}, not a message")
    if "user" not in roles:
        raise record.error(field, "holds no message from the user")
    turns = [Record(f"{record.where}, in {field!r}", message) for message in value]
    asked = len(roles) - roles[::-1].index("user")
    messages = [{"role": str(roles[i]), "content": _content(turns[i])} for i in range(asked)]
    if roles[-1] != "assistant":
        return Chat(messages, None)
    if makes_calls(turns[-1]):
        return Chat(messages, value[-1])
    gold = turns[-1].get("ground_truth")
    return Chat(messages, _content(turns[-1]) if gold is None else gold)


def _content(message: Record) -> str:
    field = message.first(_CONTENT) or "content"
    parts = message.get(field)
    if not isinstance(parts, list):
        return message.text(field).strip()
    for part in parts:
        if isinstance(part, dict) and part.get("text") is None:
            raise message.error(field, f"holds a part of type {part.get('type')!r}, and not text")
    texts = (part["text"] if isinstance(part, dict) else part for part in parts)
    return "\n".join(message.as_text(field, text) for text in texts).strip()
