"""The parts that a prompt is made of."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage, Reply


@dataclass(frozen=True)
class Trimmable:
    text: str
    max_tokens: int | None = None

    def at_most(self, cap: int) -> int:
        return cap if self.max_tokens is None else min(cap, self.max_tokens)


Part = str | Reply | Trimmable
Message = tuple[str, tuple[Part, ...]]
"""A speaker (system, user, assistant or tool) and what it says."""

# Each turn of a chat goes through all its messages again, so the checks on them are the quick ones.
_MAPPINGS, _NESTS = (dict, Mapping), (list, tuple)


def trimmable(material: Any, max_tokens: int | None = None) -> list[Part]:
    """Marks text that may lose its end if the prompt is too long. The longest is cut first.

    `material` is a string or a passage, or a list of them, which gives a line each.
    `max_tokens` caps each one even when the prompt fits.
    """
    if isinstance(material, str | Passage | Reply) or not isinstance(material, Iterable):
        return [Trimmable(str(material), max_tokens)]
    lines = [trimmable(item, max_tokens) for item in material]
    return [part for line in lines for part in ("\n", *line)][1:]


def as_messages(prompt: Iterable[Any], system: str = "") -> tuple[Message, ...]:
    """Parts become one user message. Chat messages stay as they are."""
    items = _flatten(prompt)
    if any(isinstance(item, Mapping) for item in items):
        messages = list(map(_message, items))
    else:
        messages = [("user", _parts(items))]
    if system and messages[0][0] != "system":
        messages.insert(0, ("system", (system,)))
    return tuple(messages)


def _message(item: Any) -> Message:
    if isinstance(item, _MAPPINGS) and isinstance(item.get("role"), str) and "content" in item:
        return item["role"], _parts([item["content"]])
    raise UserError("A prompt is either parts, or messages with a 'role' and a 'content'.")


def _flatten(items: Iterable[Any]) -> list[Any]:
    flat = []
    for item in items:
        if isinstance(item, _NESTS):
            flat += _flatten(item)
        else:
            flat.append(item)
    return flat


def _parts(items: Iterable[Any]) -> tuple[Part, ...]:
    return tuple([part if isinstance(part, Part) else _text(part) for part in _flatten(items)])


def _text(value: Any) -> str:
    if not isinstance(value, Passage | int | float):
        raise UserError(
            f"A prompt cannot hold a {type(value).__name__}. "
            "Use text, numbers, replies, passages, trimmable(...) or lists of them."
        )
    return str(value)
